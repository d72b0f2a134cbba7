# Any of these can be typed as key=value. `auto` is settled once and written to the run's config.yaml.
defaults:
  - _self_
  - data: pictures
  - model: auto
  - optional finetune: auto
  - optimizer: adamw
  - scheduler: cosine
  - trainer: default
  - callbacks: none
  - logger: tensorboard
  - experiment: null
  - debug: null

name: null # of the run folder; null names it after the data
run_dir: null # null is runs/<time>_<name>
ckpt_path: null # last, best, a file or a run folder
allow_data_change: false # go on although the data is not what the run began with
tags: null # labels of your own, kept in config.yaml
test: true # score the test split at the end, with the best checkpoint
budget: null # wall time for the whole command, such as 90s, 10m or 2h; see docs/budget.md
end_step: null # finish at this step, with the schedule of the whole run; a budget may set it
seed: 0
threads: auto # torch's CPU threads in each process
cuda_graph: false # replay the network's passes as CUDA graphs; see docs/gpu-step.md

checkpoint:
  # A new best score and the end of the run are always saved. null turns a rule off.
  every_n_steps: null
  every_n_epochs: 1
  every_n_minutes: 2
  keep_last: 2 # never fewer than 2; -1 keeps all
  keep_best: 2
  monitor: auto # val/acc, val/map or val/mae for pictures, else the module's validation loss
  mode: auto # from the name: min for a loss or an error rate, max for an accuracy
  mirror: null # an fsspec URL that this run is copied to
  sharded: false # under FSDP, each rank writes its own part and a checkpoint is a folder

guard:
  enabled: true # stop at the first non-finite loss, gradient or weight
  every_n_steps: auto # how often the host looks: 1 on a CPU, else 50; always before a save
  preflight: true # the doctor's cheap checks, at every launch

amp:
  force: false # use the asked precision even where the hardware would only emulate it
  tf32: true # let CUDA round the inputs of float32 matrix products to 10 bits
  # The loss scaler of 16-mixed.
  init_scale: 65536
  growth_factor: 2.0
  backoff_factor: 0.5
  growth_interval: 2000 # steps without an overflow before the scale grows
  min_scale: 1
  max_scale: 16777216

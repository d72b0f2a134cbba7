# Type any of these as key=value. An `auto` is resolved once, and written to the run's config.yaml.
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

name: null # the end of the run folder's name; null names it after the data
run_dir: null # the run folder; null is runs/<time>_<name>
ckpt_path: null # what to continue from: last, best, a .ckpt file or a run folder
allow_data_change: false # true continues a run although its data has changed
tags: null # labels of your own, which are kept in config.yaml
test: true # score the test split at the end, with the best checkpoint
budget: null # wall time for the whole command, such as 90s, 10m or 2h
end_step: null # stop for good at this step, keeping the whole run's schedule; a budget may set it
recall: null # as in defect:0.95: sets the threshold that finds this share of a class in new images
teacher: null # a run or a checkpoint that this model learns from, on that run's split
seed: 0 # decides every random number
threads: auto # torch's CPU threads in each process
cuda_graph: false # true replays the network's forward and backward pass as CUDA graphs

checkpoint:
  # A new best score and the end of the run are always saved. null turns a rule off.
  every_n_steps: null # save after this many optimizer steps
  every_n_epochs: 1 # save after this many epochs
  every_n_minutes: 2 # save once this many minutes have passed since the last save
  keep_last: 2 # how many of the newest checkpoints stay; never fewer than 2, and -1 keeps all
  keep_best: 2 # how many of the best checkpoints stay; -1 keeps all
  monitor: auto # the metric that chooses the best; auto suits the data, or is your validation loss
  mode: auto # whether its min or its max is best; auto goes by its name
  mirror: null # a folder or an fsspec URL that the run is copied to
  sharded: false # under FSDP, true lets each rank write its own part, and a checkpoint is a folder

guard:
  enabled: true # stop at the first loss, gradient or weight that is not finite
  every_n_steps: auto # steps between two checks: 1 on a CPU, else 50; there is one before each save
  preflight: true # run the doctor's quick checks at every launch

amp:
  force: false # true uses trainer.precision even where the hardware only emulates it
  tf32: true # let CUDA round the inputs of float32 matrix products to 10 bits
  init_scale: 65536 # the factor by which 16-mixed first multiplies the loss
  growth_factor: 2.0 # multiplies that scale after growth_interval steps without an overflow
  backoff_factor: 0.5 # multiplies that scale after an overflow
  growth_interval: 2000 # steps without an overflow before the scale grows
  min_scale: 1 # the lowest that the scale may fall
  max_scale: 16777216 # the highest that the scale may grow

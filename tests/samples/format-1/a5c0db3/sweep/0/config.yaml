name: null
run_dir: sweep/0
ckpt_path: null
allow_data_change: false
tags: null
test: true
budget: null
end_step: null
seed: 0
threads: 1
cuda_graph: false
checkpoint:
  every_n_steps: 1
  every_n_epochs: 1
  every_n_minutes: 2
  keep_last: 2
  keep_best: 1
  monitor: val/loss
  mode: min
  mirror: null
  sharded: false
guard:
  enabled: true
  every_n_steps: auto
  preflight: true
amp:
  force: false
  tf32: true
  init_scale: 65536
  growth_factor: 2.0
  backoff_factor: 0.5
  growth_interval: 2000
  min_scale: 1
  max_scale: 16777216
data:
  _target_: own.Data
  batch_size: 8
model:
  _target_: own.Net
  rate: 0.1
  note: null
optimizer:
  _target_: torch.optim.AdamW
  lr: null
  weight_decay: 0.05
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
scheduler:
  _target_: onward.engine.recipe.schedule.Cosine
  warmup: 0.05
  floor: 0.0
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  deterministic: warn
  max_epochs: 1
  max_steps: -1
  max_time: null
  accumulate_grad_batches: 2
  gradient_clip_val: null
  gradient_clip_algorithm: norm
  check_val_every_n_epoch: 1
  val_check_interval: 2
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_progress_bar: true
  enable_model_summary: false
callbacks:
  witness:
    _target_: own.Witness
logger: {}
program: null
id: bba669c605384f01b3936986ebbedc0f
resolved:
- checkpoint.mode
- checkpoint.monitor
- trainer.devices
- trainer.num_nodes
- trainer.precision
interpolated: []
run_paths: null
finetune:
  strategy: auto
  recipe: 2
  blocks: auto
  probe_epochs: 1
  unfreeze_every: 1
  lora_rank: 8
  lora_alpha: 16
  backbone_lr: auto
  layer_decay: auto
  freeze_batchnorm: auto
  fit_head: auto
  validate_first: auto
  cache: auto
  views: auto
  cache_by: picture
  cache_batch_size: auto
  cache_precision: auto
  cache_gb: 10

name: null
run_dir: dividing
ckpt_path: null
allow_data_change: false
seed: 0
threads: 1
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
  _target_: own.DividingData
  batch_size: 16
model:
  _target_: own.Net
  rate: 0.1
  note: null
finetune:
  strategy: auto
  blocks: auto
  probe_epochs: 1
  unfreeze_every: 1
  lora_rank: 8
  lora_alpha: 16
  backbone_lr: auto
  layer_decay: auto
  freeze_batchnorm: auto
  fit_head: auto
  cache: auto
  views: auto
  cache_gb: 10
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
  devices: 2
  num_nodes: 1
  strategy: ddp
  precision: 32-true
  deterministic: warn
  max_epochs: 2
  max_steps: -1
  max_time: null
  accumulate_grad_batches: 1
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
id: 64f44d47ca9c4582a92a32c595b1287c
resolved:
- checkpoint.mode
- checkpoint.monitor
- trainer.num_nodes
- trainer.precision

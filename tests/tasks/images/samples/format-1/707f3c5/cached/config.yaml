name: null
run_dir: cached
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
  monitor: val/acc
  mode: max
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
  root: /tmp/onward/707f3c5/photos
  labels: null
  dataset: null
  columns:
    file: null
    label: null
    split: null
    group: null
  max_skipped: 0.25
  val_fraction: 0.2
  split_seed: 0
  folds: null
  fold: 0
  batch_size: 8
  image_size: 8
  num_workers: 0
  cache_gb: 20
  augment: standard
  augment_on: cpu
  transform: null
  balanced: false
  grow_epochs: 0
model:
  _target_: onward.tasks.images.model.classifier.ImageClassifier
  name: small_cnn
  pretrained: false
  weights: /tmp/onward/707f3c5/finished
  carry_over: false
  crop: 1.0
  taps: 0
  dropout: 0.0
  label_smoothing: 0.0
  mixup: 0.0
  cutmix: 0.0
  class_weights: null
  top_k: 5
  activation_checkpointing: false
  compile: false
finetune:
  strategy: partial
  blocks: 1
  probe_epochs: 1
  unfreeze_every: 1
  lora_rank: 8
  lora_alpha: 16
  backbone_lr: 1.0
  layer_decay: 0.9
  freeze_batchnorm: false
  fit_head: false
  cache: true
  views: 2
  cache_gb: 10
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.001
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
  max_epochs: 3
  max_steps: -1
  max_time: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: norm
  check_val_every_n_epoch: 1
  val_check_interval: 1.0
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_progress_bar: true
  enable_model_summary: false
callbacks:
  witness:
    _target_: own.Witness
logger: {}
id: 3326b1cee1624ceda764ae45e22d7f75
resolved:
- checkpoint.mode
- checkpoint.monitor
- data.augment_on
- data.split_seed
- finetune.backbone_lr
- finetune.blocks
- finetune.cache
- finetune.fit_head
- finetune.freeze_batchnorm
- finetune.layer_decay
- model.compile
- model.crop
- model.name
- model.pretrained
- model.taps
- optimizer.lr
- trainer.devices
- trainer.num_nodes
- trainer.precision

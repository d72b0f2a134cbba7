# Every `auto` here is chosen in src/onward/tasks/images/defaults.py.
strategy: auto

blocks: auto # partial: the last N blocks, or a list of names; gradual: how many at a time
probe_epochs: 1 # probe_then_full, gradual: epochs in which only the head trains
unfreeze_every: 1 # gradual: epochs between two unfreezes
lora_rank: 8
lora_alpha: 16

backbone_lr: auto # the last block's rate, as a share of optimizer.lr
layer_decay: auto # each earlier block's rate, as a share of the next one's
freeze_batchnorm: auto # also in layers that train
fit_head: auto # start a new head from a closed-form fit to the backbone's features
validate_first: auto # score the starting model too, so that it may be the best checkpoint

cache: auto # keep the output of the frozen layers instead of running them again
views: auto # cached versions of each training picture: the plain one, then augmented ones
cache_batch_size: auto # of the pass that fills the cache
cache_precision: auto # of that pass: int8 for training pictures, 32-true, or on a GPU the run's own
cache_gb: 10 # the bound on cached features on disk, for all runs together

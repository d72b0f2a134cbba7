strategy: auto # which layers train, and when; finetune=NAME sets it

blocks: auto # for partial, how many of the last blocks, or their names; for gradual, how many at once
probe_epochs: 1 # for probe_then_full and gradual, the epochs in which only the head trains
unfreeze_every: 1 # for gradual, the epochs between two unfreezes
lora_rank: 8 # the rank of each LoRA adapter
lora_alpha: 16 # an adapter's output is multiplied by lora_alpha / lora_rank

backbone_lr: auto # the last block's learning rate, as a share of optimizer.lr
layer_decay: auto # each earlier block's rate, as a share of the next block's
freeze_batchnorm: auto # keep BatchNorm fixed, also in layers that train
fit_head: auto # start a new head from a ridge regression on the backbone's features
validate_first: auto # also score the model before training, so that it may be the best checkpoint

cache: auto # keep the output of the frozen layers, instead of running them in every epoch
views: auto # how many versions of each training image are cached: the plain one, then augmented ones
cache_batch_size: auto # images in each batch of the pass that fills the cache
cache_precision: auto # of that pass: int8 for training images, 32-true, or on a GPU the run's own
cache_gb: 10 # the most gigabytes of cached features on disk, for all runs together

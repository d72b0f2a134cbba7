# @package _global_
# The same batch over and over. A sound model drives its loss towards zero.
run_dir: runs/debug/${now:%Y-%m-%d_%H-%M-%S}_overfit
trainer:
  overfit_batches: 1
  max_epochs: 100
  check_val_every_n_epoch: 20
checkpoint:
  every_n_epochs: null

# @package _global_
# One batch each of training, validation and test, with a checkpoint and a report.
run_dir: runs/debug/${now:%Y-%m-%d_%H-%M-%S}_one_batch
trainer:
  fast_dev_run: 1

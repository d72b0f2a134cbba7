# @package _global_
# From scratch on a CPU. data.root may name a folder that holds the data set's four .gz files.
defaults:
  - override /scheduler: onecycle

name: fashion_mnist
data:
  dataset: FashionMNIST
  val_fraction: 0.02
  batch_size: 96
  augment: none # five epochs leave little time to overfit
model:
  name: lean_cnn
  label_smoothing: 0.1
  dropout: 0.1
optimizer:
  lr: 0.004
  weight_decay: 0.1
trainer:
  max_epochs: 5
  log_every_n_steps: 50
checkpoint:
  monitor: val/loss # steadier than accuracy on so few images

# @package _global_
defaults:
  - override /data: tabular
  - override /model: tabular

name: tabular
optimizer:
  lr: 0.01

# @package _global_
# 4 steps an epoch, the last one filled up, and 12 steps in all.
defaults:
  - override /data: null
  - override /model: null
  - override /logger: csv

name: noisy
threads: 1
data: {_target_: tests.noisy_task.NoisyData, batch_size: 12, num_workers: 0}
model: {_target_: tests.noisy_task.NoisyModel, width: 400}
optimizer: {lr: 0.003}
trainer: {max_epochs: 3, log_every_n_steps: 1}
checkpoint: {every_n_steps: 1}
callbacks:
  nudge: {_target_: tests.noisy_task.Nudge}
  saboteur: {_target_: tests.noisy_task.Saboteur}

# `onward data` takes every key of train.yaml, and this one.
defaults:
  - train
  - _self_

output: null # a CSV file for the table of path, label, split and group

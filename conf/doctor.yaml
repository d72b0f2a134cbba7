# `onward doctor` takes every key of train.yaml, and these.
defaults:
  - train
  - _self_

output: null # a JSON file for the findings
replay: null # a step that the non-finite guard kept, to run again instead of the checks

doctor:
  samples: 5000 # read at most this many of each split
  steps: 100 # in which one small batch must be fitted

# `onward doctor` takes every key of train.yaml, and these.
defaults:
  - train
  - _self_

output: null # a JSON file for the findings
replay: null # a step that the non-finite guard kept, to run again instead of the checks

doctor:
  samples: 5000 # the most samples that are read of each split
  steps: 100 # the steps in which the model must overfit one small batch

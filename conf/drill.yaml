defaults:
  - train
  - _self_

drill:
  steps: 12 # of each of the two runs
  kills: 3

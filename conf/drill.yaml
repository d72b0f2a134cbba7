defaults:
  - train
  - _self_

drill:
  epochs: auto # how many epochs to reach; auto is all of the run's, as far as 20 seconds of training go
  steps: auto # how long each of the two runs is; auto is 2 steps an epoch, and at least 12
  kills: 3 # how often one of the runs is killed

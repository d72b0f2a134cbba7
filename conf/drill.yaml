defaults:
  - train
  - _self_

drill:
  epochs: auto # to reach; auto is all of the run's, as far as 20 seconds of training go
  steps: auto # of each of the two runs; auto is 2 an epoch, and at least 12
  kills: 3

_target_: torch.optim.SGD
lr: null # the peak learning rate; null is the task's default, and auto runs a range test
weight_decay: 5.0e-4 # how strongly weights are pulled towards zero
momentum: 0.9 # the share of the last update that is kept
nesterov: true # use Nesterov's momentum

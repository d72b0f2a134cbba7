_target_: torch.optim.SGD
lr: null # null is the task's default; auto runs a range test
weight_decay: 5.0e-4
momentum: 0.9
nesterov: true

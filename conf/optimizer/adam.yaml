_target_: torch.optim.Adam
lr: null # the peak learning rate; null is the task's default, and auto runs a range test
weight_decay: 0.0 # how strongly weights are pulled towards zero
betas: [0.9, 0.999] # the decay of the two moving averages
eps: 1.0e-8 # added to the denominator of a step

_target_: torch.optim.AdamW
lr: null # null is the task's default; auto runs a range test
weight_decay: 0.05
betas: [0.9, 0.999]
eps: 1.0e-8

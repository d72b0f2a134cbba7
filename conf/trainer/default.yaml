# Arguments of Lightning's Trainer. You can also type those that are not listed here.
accelerator: auto # auto is cuda, else mps, else cpu
devices: auto # how many GPUs or CPU processes on each node, or a list of GPUs
num_nodes: auto # how many machines; auto follows torchrun or srun
strategy: auto # auto is ddp with several processes; fsdp shards the model
precision: auto # 32-true, 16-mixed, bf16-mixed, 16-true, bf16-true or 64-true
deterministic: warn # warn prefers deterministic kernels; true refuses any other

max_epochs: auto # how many passes over the training data
max_steps: -1 # how many optimizer steps; -1 leaves the length to max_epochs
max_time: null # pause each launch after this long, such as 90s, 10m, 2h or DD:HH:MM:SS

accumulate_grad_batches: 1 # micro-batches in an optimizer step; auto finds the fewest that fit
split_batches: false # true divides your own loader's batch among processes and micro-batches
gradient_clip_val: null # the largest gradient that is applied; null does not clip
gradient_clip_algorithm: norm # clip the gradient's whole norm, or each value

check_val_every_n_epoch: 1 # epochs between two validations
val_check_interval: 1.0 # validate after this share of an epoch, or this number of micro-batches
num_sanity_val_steps: 0 # validation batches to run before training
log_every_n_steps: 5 # optimizer steps between two rows of metrics.csv
enable_progress_bar: true # show progress between validations
enable_model_summary: false # print Lightning's table of layers

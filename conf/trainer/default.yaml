# Lightning's Trainer arguments. Those that are not listed here can be typed too.
accelerator: auto # cuda, else mps, else cpu
devices: auto
num_nodes: auto
strategy: auto # ddp with several processes; or fsdp
precision: auto # 32-true, 16-mixed, bf16-mixed, 16-true, bf16-true or 64-true
deterministic: warn

max_epochs: auto
max_steps: -1
max_time: null # 90s, 10m, 2h or DD:HH:MM:SS, for each launch; the run then stops and can be continued

accumulate_grad_batches: 1 # micro-batches in an optimizer step; auto finds the fewest that fit
split_batches: false # true divides your own loader's batch among processes and micro-batches
gradient_clip_val: null
gradient_clip_algorithm: norm

check_val_every_n_epoch: 1
val_check_interval: 1.0 # a share of an epoch, or a number of micro-batches
num_sanity_val_steps: 0
log_every_n_steps: 5
enable_progress_bar: true
enable_model_summary: false

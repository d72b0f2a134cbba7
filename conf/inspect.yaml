ckpt_path: last # last, best, a checkpoint, a run folder or an export
run_dir: null # where last and best are looked for; null is the newest run
tensors: false # list every tensor
format: table # or json
output: null # a JSON file

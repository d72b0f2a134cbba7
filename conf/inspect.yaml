ckpt_path: last # last, best, a checkpoint, a run folder or an export
run_dir: null # where last and best are looked for; null is the newest run
tensors: false # true lists every tensor
format: table # table or json
output: null # a JSON file for the same facts

# A task of your own predicts what its predict_dataloader gives. It takes no input or top_k, and
# keeps the run's data.* and trainer.accelerator unless you type others, as eval does.
ckpt_path: best # best, last, a checkpoint, a run folder or an export
run_dir: null # where best and last are looked for; null is the newest run
recall: null # as in defect:0.95, in the place of the model's own; false sets no such threshold
input: null # the file or the folder to predict
output: null # a CSV file, or for your own task also .pt or .jsonl; null prints the rows
top_k: 1 # how many classes to give for each file
reject: null # adds the column known; the share of familiar images that may be rejected, say 0.05
explain: null # a folder for heat maps
sort: null # a folder for copies of the files, with a subfolder for each label
threads: auto # CPU threads in each process

data:
  batch_size: 32 # files in each batch of each process

trainer:
  accelerator: auto # auto is cuda, else mps, else cpu
  devices: 1 # processes that share the batches; auto is one for each GPU

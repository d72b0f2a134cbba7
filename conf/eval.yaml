# Any key of train, typed or set here, goes on top of the settings in the checkpoint.
ckpt_path: best # best, last, a checkpoint, a run folder or an export
run_dir: null # where best and last are looked for; null is the newest run. Or an export's run
output: null # a JSON file
report: null # an HTML file with the confusion matrix and the mistakes
predictions: null # a CSV file with a row for each picture
data:
  root: null # null is the data of the run
  labels: null

# Any key of train, typed or set here, goes on top of the settings in the checkpoint.
ckpt_path: best # best, last, a checkpoint, a run folder or an export
run_dir: null # where best and last are looked for, or an export's run; null is the newest run
recall: null # as in defect:0.95, in the place of the model's own; false sets no such threshold
output: null # a JSON file for the scores
report: null # an HTML file with the confusion matrix and the mistakes
predictions: null # a CSV file with a row for each image
by: null # a column of the label table, or several with commas; each of its values is scored
data:
  root: null # other data to score on; null is the run's own
  labels: null # a table of labels for that data

# Any data.* key of train, typed or set here, goes on top of the settings of b's run.
a: null # the first model: a run folder, a checkpoint or an export; the first bare word
b: null # the second, usually the newer one; the second bare word
run_dir: null # the run of an export, if that is not found by itself
output: null # a JSON file for the counts and the p-value
report: compare.html # an HTML file with the images that were fixed and broken
data:
  root: null # the data to compare on; null is that of b's run, or else of a's
  labels: null # a table of labels for that data

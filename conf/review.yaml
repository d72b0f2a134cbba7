# Any data.* key of train, typed or set here, goes on top of the settings in the checkpoint.
ckpt_path: best # best, last, a checkpoint or a run folder
run_dir: null # where best and last are looked for; null is the newest run
output: review # the folder for the page and the tables

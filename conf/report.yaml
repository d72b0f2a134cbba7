run_dir: null # the run; null is the newest
pictures: true # false leaves out all that needs the model and the data

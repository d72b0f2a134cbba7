run_dir: null # null is the newest run
pictures: true # false leaves out all that needs the model and the data

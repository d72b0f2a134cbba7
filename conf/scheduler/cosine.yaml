_target_: onward.engine.recipe.schedule.Cosine
warmup: 0.05 # a share of the run
floor: 0.0 # the last rate, as a share of the highest

_target_: onward.engine.recipe.schedule.Cosine
warmup: 0.05 # the share of the run in which the rate rises
floor: 0.0 # the last rate, as a share of the highest

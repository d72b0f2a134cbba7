_target_: onward.engine.recipe.schedule.Cosine
warmup: auto # the share of the run in which the rate rises; auto is 0.05, or 0.25 to fine-tune BatchNorm
floor: 0.0 # the last rate, as a share of the highest

_target_: onward.engine.recipe.schedule.Schedule
warmup: 0.0 # the share of the run in which the rate rises

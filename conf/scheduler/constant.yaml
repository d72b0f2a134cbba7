_target_: onward.engine.recipe.schedule.Schedule
warmup: 0.0

_target_: onward.engine.recipe.schedule.Step
every_n_epochs: 10
gamma: 0.1
warmup: 0.0

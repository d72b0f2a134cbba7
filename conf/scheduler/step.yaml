_target_: onward.engine.recipe.schedule.Step
every_n_epochs: 10 # epochs between two falls of the rate
gamma: 0.1 # what the rate is then multiplied by
warmup: 0.0 # the share of the run in which the rate rises

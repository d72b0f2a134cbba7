_target_: onward.engine.recipe.schedule.Plateau
monitor: auto # checkpoint.monitor
mode: auto
patience: 2 # validations
gamma: 0.3
warmup: 0.0

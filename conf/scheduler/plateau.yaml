_target_: onward.engine.recipe.schedule.Plateau
monitor: auto # the metric to watch; auto is checkpoint.monitor
mode: auto # whether its min or its max is best
patience: 2 # validations without a gain before the rate falls
gamma: 0.3 # what the rate is then multiplied by
warmup: 0.0 # the share of the run in which the rate rises

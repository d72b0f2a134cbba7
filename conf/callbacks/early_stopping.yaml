early_stopping:
  _target_: onward.engine.recipe.early_stopping.EarlyStopping
  monitor: auto # the metric to watch; auto is checkpoint.monitor
  mode: auto # whether its min or its max is best
  patience: 5 # validations without a gain before training stops
  min_delta: 0.0 # the smallest change that counts as a gain
  check_on_train_epoch_end: false # false checks after each validation

early_stopping:
  _target_: onward.engine.recipe.early_stopping.EarlyStopping
  monitor: auto # checkpoint.monitor
  mode: auto
  patience: 5 # validations
  min_delta: 0.0
  check_on_train_epoch_end: false

tensorboard:
  _target_: onward.engine.loggers.tensorboard.TensorBoard

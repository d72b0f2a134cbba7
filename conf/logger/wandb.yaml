# Any other argument of wandb.init can be added, such as +logger.wandb.tags=[baseline].
wandb:
  _target_: onward.engine.loggers.wandb.Wandb
  project: onward # the project that holds the run
  entity: null # the user or team; null is your default
  mode: null # online or offline; null is $WANDB_MODE, else online

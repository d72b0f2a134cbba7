# Any other argument of wandb.init can be added, such as +logger.wandb.tags=[baseline].
wandb:
  _target_: onward.engine.loggers.wandb.Wandb
  project: onward
  entity: null
  mode: null # online or offline; null is $WANDB_MODE, else online

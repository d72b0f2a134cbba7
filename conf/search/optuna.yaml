# Looks for the best checkpoint.monitor. Needs the optuna extra.
trials: 20
seed: 0
sampler:
  _target_: optuna.samplers.TPESampler
  n_startup_trials: 5 # drawn at random

# Looks for the best checkpoint.monitor. Needs the optuna extra.
trials: 20
seed: 0
parallel: auto # trials that may run at once; auto follows launcher.jobs when the search begins
sampler:
  _target_: optuna.samplers.TPESampler
  n_startup_trials: 5 # drawn at random

# Looks for the best checkpoint.monitor. Needs the optuna extra.
trials: 20 # how many runs the search makes
seed: 0 # decides the sampler's draws
parallel: auto # trials that may run at once; auto follows launcher.jobs when the search begins
sampler:
  _target_: optuna.samplers.TPESampler
  n_startup_trials: 5 # how many trials are drawn at random first

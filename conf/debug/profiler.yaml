# @package _global_
# A few steps, then a table of where the time went.
run_dir: runs/debug/${now:%Y-%m-%d_%H-%M-%S}_profiler
trainer:
  max_steps: 30
  profiler:
    _target_: onward.engine.diagnose.presets.ShortProfile
    lines: 15

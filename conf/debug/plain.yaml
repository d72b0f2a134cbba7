# @package _global_
# Nothing between you and the error: one CPU process, no workers, no AMP, no compile.
run_dir: runs/debug/${now:%Y-%m-%d_%H-%M-%S}_plain
trainer:
  accelerator: cpu
  devices: 1
  strategy: auto
  precision: 32-true
data:
  num_workers: 0
callbacks:
  no_compile:
    _target_: onward.engine.diagnose.presets.NoCompile

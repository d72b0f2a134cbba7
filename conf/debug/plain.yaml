# @package _global_
# Nothing between you and the error: one CPU process, no workers, no AMP, no compile.
run_dir: runs/debug/${now:%Y-%m-%d_%H-%M-%S}_plain
trainer:
  accelerator: cpu
  devices: 1
  strategy: auto
  precision: 32-true
callbacks:
  no_compile:
    _target_: onward.engine.diagnose.presets.NoCompile
  no_workers:
    _target_: onward.engine.diagnose.presets.NoWorkers

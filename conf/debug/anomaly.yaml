# @package _global_
# Autograd names the operation behind a bad gradient, and run.log its line. Slow.
run_dir: runs/debug/${now:%Y-%m-%d_%H-%M-%S}_anomaly
trainer:
  detect_anomaly: true

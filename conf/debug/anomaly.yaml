# @package _global_
# Stop at the operation that first gives a NaN gradient.
trainer:
  detect_anomaly: true

# @package _global_
# Write where each stage's time goes to the run folder.
trainer:
  profiler: simple

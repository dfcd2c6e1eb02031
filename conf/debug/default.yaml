# @package _global_
# One round of each stage, with no report: does the study run at all?
trainer:
  fast_dev_run: true
report: false

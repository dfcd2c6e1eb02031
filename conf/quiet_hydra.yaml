# @package _global_
# Hydra itself writes nothing but a sweep's own folder, and leaves the working directory and logging alone.
defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S_%f}

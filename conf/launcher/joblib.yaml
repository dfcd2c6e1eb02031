# @package _global_
# Jobs side by side on this machine: one for each core, or hydra.launcher.n_jobs. With trainer=gpu, trainer.jobs_per_gpu
# for each GPU.
defaults:
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  launcher:
    batch_size: 1

trainer:
  progress_bar: false

defaults:
  - cpu

accelerator: gpu
jobs_per_gpu: 1         # how many jobs of a sweep share one GPU

defaults:
  - cpu

accelerator: gpu

# @package _global_
# One Slurm array, through submitit. `--cfg hydra -p hydra.launcher` lists the other keys, such as the partition.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    cpus_per_task: 1
    mem_gb: 8
    timeout_min: 60
    max_num_timeout: 3  # a job that runs out of time is queued again, and resumes from its checkpoint
    gpus_per_node: ${slurm_gpus.${trainer.accelerator}}

slurm_gpus: {cpu: null, gpu: 1}

trainer:
  progress_bar: false

# A search that W&B steers: `wandb sweep conf/wandb_sweep.yaml`, then `wandb agent ID`. Add your study's keys to `command`.
program: fedcm-train
method: bayes
metric: {name: holdout/loss, goal: minimize}
parameters:
  federation.lr: {distribution: log_uniform_values, min: 0.005, max: 0.1}
  federation.local_steps: {values: [2, 5, 10]}
  latents.lr: {distribution: log_uniform_values, min: 0.01, max: 0.1}
command: ["${env}", "${program}", logger=wandb, holdout=0.2, "${args_no_hyphens}"]

# @package _global_
# The paper's method: critics only, for the proxies too.
objective:
  name: wgan
  likelihood: 0.0
  observational: 1.0
  interventional: 5.0

federation:
  rounds: 100
  lr: 0.004

critics:
  steps: 500
  generator_lr: 0.0025

intervals:
  replicas: 4

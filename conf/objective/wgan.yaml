# @package _global_
# The paper's method: critics only, for the proxies too.
objective:
  name: wgan
  likelihood: 0.0
  observational: 1.0
  interventional: 5.0

federation:
  rounds: 200
  lr: 0.005

critics:
  steps: 1000
  generator_lr: 0.003

intervals:
  replicas: 4

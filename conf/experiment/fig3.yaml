# @package _global_
# FeDCM, figure 3: the front door, five sites of 1,000 rows, and a mediator with ever more levels.
defaults:
  - override /graph: frontdoor
  - override /dataset: discrete

hydra:
  sweeper:
    params:
      seed: range(5)
      dataset.levels.X: 20,128,256
      objective: wgan,hybrid
      federation.share: "[X],[]"

report: false
dataset:
  levels: {X: 20}
federation:
  share: [X]
intervals:
  replicas: 0

figure:
  title: "Figure 3: P(X | Z), by the levels of X"
  metric: truth/tvd/X
  label: total variation distance
  axis: dataset.levels.X
  floor: counting/tvd/X
  paper: {"20": 0.08, "128": 0.19, "256": 0.22}

# @package _global_
# FeDCM, figure 5: the front door, and five sites with ever more rows.
defaults:
  - override /graph: frontdoor
  - override /dataset: discrete

hydra:
  sweeper:
    params:
      seed: range(5)
      dataset.rows: 500,1000,1500,2000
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
  title: "Figure 5: P(Z, X, Y), by the rows of a site"
  metric: truth/tvd
  label: total variation distance
  axis: dataset.rows
  floor: counting/tvd
  paper: {"500": 0.13, "1000": 0.118, "1500": 0.105, "2000": 0.094}

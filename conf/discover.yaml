# Discover the graph from the sites' tables. docs/discovery.md explains the `anchored` group.
defaults:
  - _self_
  - dataset: csv
  - graph: discovered
  - anchored: score
  - quiet_hydra

out: null         # the graph, as edge text
plot: null        # the graph beside the grid of error variances: .png, .svg or .pdf
overwrite: false  # replace those files if they exist
seed: 0

dataset:
  noise_variance: null  # of Gaussian noise that was added; the same as anchored.variance

# @package _global_
# The embedded example with an image: symptoms X, a scan I drawn in code, and a diagnosis Y.
defaults:
  - override /graph: fig1c

dataset:
  name: scans
  sites: 3
  rows: 1500  # per site
  types: {I: image}
  path: null  # must stay unset: your own tables need dataset=csv
  question: {treatment: X, outcome: Y}

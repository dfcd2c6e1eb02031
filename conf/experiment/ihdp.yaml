# @package _global_
# FeDCM, section 5.1: the effect on IHDP's first replicate. Each seed draws other rows. It needs dataset.path.
defaults:
  - override /graph: ihdp
  - override /dataset: ihdp

hydra:
  sweeper:
    params:
      seed: range(5)
      split: "[3,50],[12,50],[3,200]"
      objective: wgan,hybrid
      federation.share: all,[]

report: false
split: [3, 50]  # sites, and rows of each
dataset:
  sites: ${split[0]}
  rows: ${split[1]}
intervals:
  replicas: 0

figure:
  title: "IHDP: the average effect, by [sites, rows of each]"
  metric: truth/site_error
  label: mean error of a site's estimate
  axis: split
  paper: {"[3,50]": 0.418, "[12,50]": 0.351, "[3,200]": 0.271}

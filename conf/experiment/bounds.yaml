# @package _global_
# FeDCM, appendix A.5: three sites bound an effect that is not identifiable. Each seed draws another model.
defaults:
  - override /graph: appendix_a5
  - override /dataset: discrete

hydra:
  sweeper:
    params:
      seed: range(5)
      objective: wgan,hybrid
      federation.share: "[I],[]"

report: false
dataset:
  sites: 3
query:
  treatment: Z
  outcome: Y
federation:
  share: [I]

figure:
  title: "Appendix A.5: bounds on the effect of Z on Y. The paper's hold the truth at all 3 sites of its one model."
  metric: truth/sites_within_bounds
  label: share of sites whose bounds hold the truth

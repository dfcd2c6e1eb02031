# Run the coordinator's server, which the sites dial. See docs/deployment.md.
defaults:
  - _self_
  - quiet_hydra

kit: .    # the coordinator's kit

# At one site: make the key that all sites use for secure aggregation. See docs/privacy.md.
defaults:
  - _self_
  - quiet_hydra

out: sites.key    # a new file, outside the kit

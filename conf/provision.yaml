# Make the kits of a consortium: one for the coordinator and one for each site. See docs/deployment.md.
defaults:
  - _self_
  - quiet_hydra

sites: ???    # their names: [north, south]
host: ???     # the name or address at which the sites reach the coordinator
port: 8002
out: kits     # a new or empty folder

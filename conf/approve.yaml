# At a site: see each request that waits, and decide it. See docs/deployment.md.
defaults:
  - _self_
  - quiet_hydra

kit: .            # this site's kit
state: null       # as for fedcm-site
"yes": false      # approve all that wait, without asking
rehearse: false   # first run each waiting study on this machine alone, and show what it would send

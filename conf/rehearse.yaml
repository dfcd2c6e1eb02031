# At a site: run a study on this machine alone, and show what it would send. It takes the settings of launch.yaml.
defaults:
  - train
  - override dataset: csv
  - override graph: file
  - _self_

kit: .        # this site's kit
state: null   # as for fedcm-site

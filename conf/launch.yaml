# Run a study on the sites of a consortium, with the settings of train.yaml. See docs/deployment.md.
defaults:
  - train
  - override dataset: csv
  - override graph: file
  - _self_

federation:
  engine: flare

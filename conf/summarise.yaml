# Turn a sweep's folder into tables and a plot. See docs/sweeps.md.
defaults:
  - _self_
  - quiet_hydra

sweep: ???        # the sweep's output_dir, or its folder under multirun/
metric: null      # a result in metrics.csv, or seconds; by default the experiment's own, or else the held-out loss
out: null         # a folder; by default summary/ in the sweep's
overwrite: false  # replace the files of an earlier summary

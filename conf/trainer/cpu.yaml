accelerator: cpu
device: 0               # which GPU
progress_bar: true
checkpoint_seconds: 5   # the most work that a kill can lose

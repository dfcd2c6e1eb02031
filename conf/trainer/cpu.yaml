accelerator: cpu
device: 0               # which GPU
precision: 32-true      # or bf16-mixed
progress_bar: true
checkpoint_seconds: 5   # the most work that a kill can lose

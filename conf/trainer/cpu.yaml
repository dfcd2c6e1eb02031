accelerator: cpu        # or gpu, or auto
device: 0               # which GPU
precision: 32-true      # or bf16-mixed, or 16-mixed
progress_bar: true
checkpoint_seconds: 5   # the most work that a kill can lose

# The arguments of Lightning's Trainer. null is its default. docs/lightning.md says what each means here.
devices: null
num_nodes: null
strategy: null
max_epochs: null
max_steps: null
min_epochs: null
min_steps: null
max_time: null
fast_dev_run: null
gradient_clip_val: null
gradient_clip_algorithm: null
accumulate_grad_batches: null
check_val_every_n_epoch: null
log_every_n_steps: null
enable_checkpointing: null
enable_progress_bar: null
enable_model_summary: null
deterministic: null
benchmark: null
inference_mode: null
profiler: null
detect_anomaly: null

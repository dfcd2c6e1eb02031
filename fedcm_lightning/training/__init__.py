"""A training run: its stages, their logs and checkpoints, and the run folder."""

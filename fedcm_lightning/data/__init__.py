"""Where a study's tables come from: the files that a config names, or a simulated causal model."""

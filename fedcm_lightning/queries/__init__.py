"""Asking a trained model causal questions, and saying how far each answer can be trusted."""

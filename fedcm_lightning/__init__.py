"""Federated deep causal models."""

"""The Python interface: `fit` and `load`."""

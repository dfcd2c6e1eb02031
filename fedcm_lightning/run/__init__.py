"""A finished run as users hold it, and how it is recorded."""

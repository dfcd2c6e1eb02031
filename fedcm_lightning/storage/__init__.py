"""The run folder: its format, and the care that keeps one from being lost."""

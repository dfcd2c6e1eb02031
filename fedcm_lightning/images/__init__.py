"""Variables that are images."""

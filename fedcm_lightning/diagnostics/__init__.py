"""How far a fit and its answers can be trusted. docs/warnings.md describes the checks."""

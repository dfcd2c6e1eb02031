# Proxies by likelihood; the causal model by likelihood and both critics.
name: hybrid
likelihood: 1.0
observational: 0.02
interventional: 0.1

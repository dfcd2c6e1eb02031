# No critics: the fastest.
name: likelihood
likelihood: 1.0
observational: 0.0
interventional: 0.0

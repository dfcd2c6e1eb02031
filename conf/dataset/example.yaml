# The embedded front-door example, with a known effect of Z on Y.
name: example
sites: 5
rows: 1000        # per site
types: null
question: {treatment: Z, outcome: Y}

# The embedded front-door example, with a known effect of Z on Y.
name: example
sites: 5
rows: 1000        # per site
types: null
path: null  # must stay unset: your own tables need dataset=csv
question: {treatment: Z, outcome: Y}

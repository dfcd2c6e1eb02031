# A random linear Gaussian model on the chosen graph, with exact effects. The seed draws the model and its rows.
name: linear
sites: 5
rows: 1000    # per site
binary: []    # the variables that are cut into 0 and 1
types: null
path: null  # must stay unset: your own tables need dataset=csv

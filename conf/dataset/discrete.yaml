# A random discrete model on the chosen graph, with exact effects. The seed draws the model and its rows.
name: discrete
sites: 5
rows: 1000          # per site
levels: null        # {X: 20}; the other variables are binary
latent_levels: 3
concentration: 0.5  # of the Dirichlet tables
types: null
path: null  # must stay unset: your own tables need dataset=csv

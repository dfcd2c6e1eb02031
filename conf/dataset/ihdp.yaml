# The Infant Health and Development Program (Hill, 2011), for graph=ihdp. The data aren't shipped: each replicate is a
# table with the header treatment, y_factual, y_cfactual, mu0, mu1, x1, ..., x25.
name: ihdp
path: ???       # one replicate, or the folder that holds ihdp_npci_1.csv and so on
replicate: 1
sites: 3
rows: null      # per site, drawn at random; by default all 747 are shared out
types: null
question: {treatment: treatment, outcome: y_factual}

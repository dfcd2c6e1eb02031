# The embedded example with an image, for graph=fig1c: symptoms X, a scan I drawn in code, and a diagnosis Y.
name: scans
sites: 3
rows: 1500        # per site
types: {I: image}
path: null  # must stay unset: your own tables need dataset=csv
question: {treatment: X, outcome: Y}

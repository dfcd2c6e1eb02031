# Discover the graph from the sites' summaries, as the `anchored` group says.
discover: true
columns: null   # the columns to use; by default all

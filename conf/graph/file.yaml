# Your own graph, as edge text, dagitty, DOT or GML.
edges: null
path: ???

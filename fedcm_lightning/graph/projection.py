"""Replace the unobserved nodes of a graph by the edges that they imply among the observed ones."""

from collections.abc import Set
from itertools import combinations, product

import networkx as nx

from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph.sketch import Sketch, topological_order


def project(sketch: Sketch, hidden: Set[str]) -> Sketch:
    """The latent projection: a path through hidden nodes becomes `->`, and a hidden common cause `<->`."""
    if not hidden:
        return sketch
    causes = nx.DiGraph(sorted(sketch.directed))
    causes.add_nodes_from(sketch.nodes)
    reach: dict[str, set[str]] = {}  # the first observed nodes on the directed paths from each node
    for node in reversed(topological_order(causes)):
        reach[node] = set().union(*(reach[child] for child in causes[node])) if node in hidden else {node}

    observed = Sketch(sketch.nodes - hidden)
    for a, b in sorted(sketch.undirected):
        if a in hidden or b in hidden:
            raise GraphError(f'The edge "{a} -- {b}" touches an unobserved variable. Give it a direction.')
        observed.add_edge(a, "--", b)
    for node in observed.nodes.copy():
        for effect in set().union(*(reach[child] for child in causes[node])):
            observed.add_edge(node, "->", effect)
    confounded = [combinations(effects, 2) for effects in {frozenset(reach[node]) for node in hidden}]
    for pairs in (*confounded, *(product(reach[a], reach[b]) for a, b in sketch.bidirected)):
        for a, b in pairs:
            if a != b:
                observed.add_edge(a, "<->", b)
    return observed

"""Negative controls, as nodes."""

from collections.abc import Sequence

from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph.admg import ADMG
from fedcm_lightning.graph.partial import PartialGraph

MOST_CONTROLS = 200


def with_controls(partial: PartialGraph, controls: Sequence[str]) -> PartialGraph:
    """Each may follow from all that has effects, so that its effect is estimated as an outcome's is, not assumed."""
    graph = partial.known
    if partial.undirected_edges or not len(controls) == len({*controls}) <= MOST_CONTROLS:
        raise GraphError(
            f"dataset.negative_controls takes up to {MOST_CONTROLS} names, each once, and a direction for every edge."
        )
    for name in (each for each in controls if each in graph.all_columns):
        if graph.children(node := graph.node_of(name)) or node != name:
            raise GraphError(f'The negative control "{name}" must be an outcome: a node of its own, with no effects.')
    sketch = graph.to_sketch()
    for cause in (node for node in graph.nodes if graph.children(node)):
        for name in controls:
            sketch.add_edge(cause, "->", name)
    return PartialGraph(ADMG.from_sketch(sketch))

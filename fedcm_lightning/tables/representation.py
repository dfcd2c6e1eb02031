"""The agreement with each wide column replaced by its scores, which form one node of the graph.

A picture that is drawn keeps its node, which stands for its kind. Its scores lie between that and its children.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fedcm_lightning.graph import ADMG, PartialGraph
from fedcm_lightning.graph.sketch import Sketch
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.schema import Schema
from fedcm_lightning.tables.types.scores import Score


def with_scores(agreement: Agreement, name: str, scores: Sequence[Score]) -> Agreement:
    graph, names = agreement.graph, [each.name for each in scores]
    sketch, node = graph.to_sketch(), graph.node_of(name)
    if name in agreement.schema.images:
        _add_after(sketch, node, graph.columns(node), name, names)
    else:
        own = (each for column in graph.columns(node) for each in (names if column == name else [column]))
        sketch.groups[node] = tuple(own)
    columns, graph = {**agreement.schema, **dict(zip(names, scores, strict=True))}, ADMG.from_sketch(sketch)
    schema = Schema(columns[each] for each in graph.all_columns)
    sites = {
        site: replace(own, observed={each: own.observed[name if each in names else each] for each in schema})
        for site, own in agreement.sites.items()
    }
    shared = frozenset(each for each in schema if (name if each in names else each) in agreement.shared)
    return replace(agreement, partial=PartialGraph(graph), schema=schema, sites=sites, shared=shared)


def _add_after(sketch: Sketch, node: str, columns: Sequence[str], picture: str, scores: Sequence[str]) -> None:
    """The scores have the picture's causes, hidden ones too, and its effects."""
    if columns[1:]:
        sketch.groups[node] = (*columns, *scores)
        return
    sketch.add_group(added := _node_of_scores(picture), scores)
    for edges, arrow in ((sketch.directed, "->"), (sketch.bidirected, "<->")):
        if touching := [edge for edge in edges if node in edge]:
            for left, right in [(node, added), *([added if end == node else end for end in each] for each in touching)]:
                sketch.add_edge(left, arrow, right)


def _node_of_scores(picture: str) -> str:
    return f"scores of {picture}"


def without_scores(agreement: Agreement) -> PartialGraph:
    """The graph as it was stated."""
    if not agreement.schema.scores:
        return agreement.partial
    sketch = agreement.graph.to_sketch()
    added = {*map(_node_of_scores, agreement.schema.images)} & sketch.groups.keys()
    sketch.nodes -= added
    sketch.groups = {node: columns for node, columns in sketch.groups.items() if node not in added}
    sketch.directed, sketch.bidirected = (
        {edge for edge in edges if added.isdisjoint(edge)} for edges in (sketch.directed, sketch.bidirected)
    )
    for node, columns in [*sketch.groups.items()]:
        sketch.groups[node] = tuple(sources(agreement.schema, columns))
        if sketch.groups[node] == (node,):
            del sketch.groups[node]
    return PartialGraph(ADMG.from_sketch(sketch))


def sources(schema: Schema, columns: Iterable[str]) -> list[str]:
    """With a wide column in the place of its scores."""
    return [*dict.fromkeys(schema[name].source if isinstance(schema[name], Score) else name for name in columns)]

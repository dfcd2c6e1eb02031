"""The agreement with each wide column replaced by its scores, which form one node of the graph."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fedcm_lightning.graph import ADMG, PartialGraph
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.schema import Schema
from fedcm_lightning.tables.types.scores import Score


def with_scores(agreement: Agreement, name: str, scores: Sequence[Score]) -> Agreement:
    graph, names = agreement.graph, [each.name for each in scores]
    sketch, node = graph.to_sketch(), graph.node_of(name)
    sketch.groups[node] = tuple(
        each for column in graph.columns(node) for each in (names if column == name else [column])
    )
    columns, graph = {**agreement.schema, **dict(zip(names, scores, strict=True))}, ADMG.from_sketch(sketch)
    schema = Schema(columns[each] for each in graph.all_columns)
    sites = {
        site: replace(own, observed={each: own.observed[name if each in names else each] for each in schema})
        for site, own in agreement.sites.items()
    }
    shared = frozenset(each for each in schema if (name if each in names else each) in agreement.shared)
    return replace(agreement, partial=PartialGraph(graph), schema=schema, sites=sites, shared=shared)


def without_scores(agreement: Agreement) -> PartialGraph:
    """The graph as it was stated."""
    if not agreement.schema.scores:
        return agreement.partial
    sketch = agreement.graph.to_sketch()
    for node, columns in [*sketch.groups.items()]:
        sketch.groups[node] = tuple(sources(agreement.schema, columns))
        if sketch.groups[node] == (node,):
            del sketch.groups[node]
    return PartialGraph(ADMG.from_sketch(sketch))


def sources(schema: Schema, columns: Iterable[str]) -> list[str]:
    """With a wide column in the place of its scores."""
    return [*dict.fromkeys(schema[name].source if isinstance(schema[name], Score) else name for name in columns)]

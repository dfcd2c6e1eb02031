"""The graph of a long table, in which `L[-1]` is `L` in the period before, and `L[past]` in all earlier ones."""

import re

from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph.admg import ADMG
from fedcm_lightning.graph.partial import PartialGraph
from fedcm_lightning.graph.sketch import Sketch

MOST_LAGS = 24
_LAG = re.compile(r"(.+?)\s*\[\s*t?\s*[-\u2010-\u2015\u2212]\s*([1-9]\d*)\s*\]")
_HISTORY = re.compile(r"(.+?)\s*\[\s*past\s*\]", re.IGNORECASE)


def lagged(name: str, periods: int) -> str:
    return f"{name}[-{periods}]"


def history_of(name: str) -> str:
    return f"{name}[past]"


def split(name: str) -> tuple[str, int]:
    """A name, and the periods by which it lags, at the least.

    >>> split("dose [t-2]"), split("dose[past]"), split("dose")
    (('dose', 2), ('dose', 1), ('dose', 0))
    """
    if found := _HISTORY.fullmatch(name):
        return found[1], 1
    return (found[1], int(found[2])) if (found := _LAG.fullmatch(name)) else (name, 0)


def lags_in(stated: PartialGraph) -> dict[str, int]:
    """The furthest lag of each column that has any."""
    graph, found = stated.known, dict[str, int]()
    for source, periods in (split(name) for name in graph.all_columns if split(name)[1]):
        for name in graph.columns(source) if source in graph.nodes else [source]:
            found[name] = max(periods, found.get(name, 0))
    return found


def names_a_history(stated: PartialGraph) -> bool:
    return any(map(_HISTORY.fullmatch, stated.all_columns))


def confounded_in(stated: PartialGraph) -> frozenset[str]:
    """The columns that have a hidden cause in common with another, in whichever period."""
    graph = stated.known
    names = (split(name)[0] for node in filter(graph.siblings, graph.nodes) for name in graph.columns(node))
    return frozenset(each for name in names for each in (graph.columns(name) if name in graph.nodes else [name]))


def reading_the_past(stated: PartialGraph) -> frozenset[str]:
    """The columns that have a lag among their causes."""
    graph = stated.known
    lags = (node for node in graph.nodes if any(split(name)[1] for name in graph.columns(node)))
    return frozenset(name for node in lags for child in graph.children(node) for name in graph.columns(child))


def within_period(stated: PartialGraph, time: str) -> PartialGraph:
    """Without the lags, the hidden causes, and the `time`, on which everything may depend anyway."""
    graph, found = stated.known, Sketch()
    if stated.undirected_edges:
        raise GraphError("The graph of a long table takes no undirected edge. Direct each with ->.")
    if max(lags_in(stated).values(), default=0) > MOST_LAGS:
        raise GraphError(f"A lag may go back at most {MOST_LAGS} periods.")
    own = {node: [name for name in graph.columns(node) if not split(name)[1] and name != time] for node in graph.nodes}
    for node in graph.nodes:
        if not own[node] and graph.parents(node):
            raise GraphError(f'"{node}" can\'t have a cause. State each edge for the present period, as in L[-1] -> L.')
        if own[node]:
            found.add_group(node, own[node])
            found.directed.update((parent, node) for parent in graph.parents(node) if own[parent])
    for name in lags_in(stated).keys() - {name for each in own.values() for name in each}:
        found.add_node(name)
    return PartialGraph(ADMG.from_sketch(found))

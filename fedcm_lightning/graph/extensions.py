"""The ways to direct a graph's undirected edges, searched without listing them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import pairwise

from anchored.equivalence import extension_ranks
from fedcm_lightning.graph.admg import ADMG
from fedcm_lightning.graph.sketch import Edge


class Extensions:
    """The extensions of a graph that agree with the arcs fixed so far. There is always at least one.

    An extension adds no cycle and no v-structure. Where the graph has no such extension, `equivalent` is false and
    only cycles are ruled out.
    """

    def __init__(self, known: ADMG, undirected: Iterable[Edge]) -> None:
        self._known = known
        self._neighbours: dict[str, set[str]] = {node: set() for node in known.nodes}
        for a, b in undirected:
            self._neighbours[a].add(b)
            self._neighbours[b].add(a)
        self._adjacent = {
            node: {node, *others, *known.parents(node), *known.children(node), *known.siblings(node)}
            for node, others in self._neighbours.items()
        }
        self._fixed: frozenset[Edge] = frozenset()
        self.equivalent = True
        order = self._find_order(self._fixed)
        self.equivalent = order is not None
        self._rank = order or {node: rank for rank, node in enumerate(known.nodes)}

    def example(self) -> ADMG:
        """One of the extensions."""
        sketch = self._known.to_sketch()
        sketch.directed |= {(a, b) for a in self._rank for b in self._neighbours[a] if self._rank[a] < self._rank[b]}
        return ADMG.from_sketch(sketch)

    def fixing(self, *arcs: Edge) -> Extensions | None:
        """The extensions that also have these arcs; None if there are none."""
        narrowed = copy(self)
        narrowed._fixed = self._fixed.union(arcs)
        if any(self._rank[a] > self._rank[b] for a, b in arcs):
            if (rank := self._find_order(narrowed._fixed)) is None:
                return None
            narrowed._rank = rank
        return narrowed

    def split(self, a: str, b: str) -> list[tuple[Edge, Extensions]]:
        """Each possible direction of an edge, with the extensions that have it."""
        return [(arc, narrowed) for arc in ((a, b), (b, a)) if (narrowed := self.fixing(arc))]

    def is_open(self, a: str, b: str) -> bool:
        """Whether the edge is undirected and has not been fixed."""
        return b in self._neighbours[a] and (a, b) not in self._fixed and (b, a) not in self._fixed

    def open_edges(self, node: str) -> Iterator[Edge]:
        return ((node, other) for other in sorted(self._neighbours[node]) if self.is_open(node, other))

    def routes_to(self, targets: Iterable[str], avoiding: frozenset[str] = frozenset()) -> dict[str, list[str]]:
        """For each node that has one, nearest first, a shortest path to a target that goes against no arrow."""
        routes = {node: [node] for node in self._known.ordered(targets)}
        queue = list(routes)
        for node in queue:
            possible = (other for other in sorted(self._neighbours[node]) if (node, other) not in self._fixed)
            for parent in (*self._known.parents(node), *possible):
                if parent not in routes and parent not in avoiding:
                    routes[parent] = [parent, *routes[node]]
                    queue.append(parent)
        return routes

    def can_cause(self, source: str, targets: frozenset[str], avoiding: frozenset[str]) -> bool:
        """Whether some extension has a directed path from `source` to a target."""
        pending = [self]
        while pending:
            state = pending.pop()
            if route := state.routes_to(targets, avoiding).get(source):
                arcs = [arc for arc in pairwise(route) if state.is_open(*arc)]
                if state.fixing(*arcs):
                    return True
                obstacle = next((arc for arc in arcs if not state.fixing(arc)), arcs[0])
                pending += [narrowed for _, narrowed in state.split(*obstacle)]
        return False

    def _find_order(self, fixed: frozenset[Edge]) -> dict[str, int] | None:
        """The rank of each node in one extension; None if there is none."""
        children = {node: set(self._known.children(node)) for node in self._neighbours}
        for a, b in fixed:
            children[a].add(b)
        parents = {node: set(self._known.parents(node)) for node in children}
        adjacent = self._adjacent if self.equivalent else dict.fromkeys(children, set(children))  # noqa: RUF024
        rank, consistent = extension_ranks(children, parents, self._neighbours, adjacent)
        return rank if consistent else None

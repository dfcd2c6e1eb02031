"""Graphs with undirected edges, as discovery returns them, and the orientations that a question depends on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph.admg import ADMG, Names
from fedcm_lightning.graph.edge_text import write_edge_text
from fedcm_lightning.graph.extensions import Extensions
from fedcm_lightning.graph.formats import parse_sketch, read_file, read_source
from fedcm_lightning.graph.identification import columns_of
from fedcm_lightning.graph.sketch import Edge, Sketch, sorted_pair

Candidates = Callable[[Extensions], Iterable[Edge]]

_EDGES_NAMED = 5


@dataclass(frozen=True)
class Orientation:
    """A graph that stands for all extensions with these deciding `edges`, each given as (cause, effect)."""

    graph: ADMG
    edges: tuple[Edge, ...]


@dataclass(frozen=True)
class PartialGraph:
    """A graph in which `A -- B` is a direct cause of unknown direction.

    Attributes:
        known: The graph without the undirected edges.
        undirected_edges: The pairs whose direction is unknown.

    Examples:
        >>> graph = PartialGraph.parse("A -- X -- Y -- B")
        >>> len(graph.orientations(limit=10))
        4
        >>> [each.edges for each in graph.orientations_for("X", "Y", limit=10)]
        [(('X', 'Y'),), (('Y', 'X'),)]
    """

    known: ADMG
    undirected_edges: tuple[Edge, ...] = ()

    def __post_init__(self) -> None:
        for a, b in self.undirected_edges:
            if a in self.known.parents(b) or b in self.known.parents(a):
                raise GraphError(f'The edge "{a} -- {b}" is also given with a direction. Keep one of the two.')

    @classmethod
    def parse(cls, text: str) -> PartialGraph:
        """Read edge text, dagitty, DOT or GML.

        Args:
            text: The graph itself, not the path of its file.
        """
        return cls._from_sketch(parse_sketch(text))

    @classmethod
    def _from_sketch(cls, sketch: Sketch) -> PartialGraph:
        return cls(ADMG.from_sketch(replace(sketch, undirected=set())), tuple(sorted(sketch.undirected)))

    def to_text(self) -> str:
        """Edge text that `parse` reads back as this graph."""
        sketch = replace(self.known.to_sketch(), undirected=set(self.undirected_edges))
        return write_edge_text(sketch, self.known.nodes)

    @property
    def all_columns(self) -> tuple[str, ...]:
        return self.known.all_columns

    def extension(self) -> ADMG:
        """One of `orientations`, always the same."""
        return self._extensions.example()

    def orientations(self, limit: int) -> tuple[ADMG, ...]:
        """Every way to direct the edges without a new cycle or v-structure; where none exists, without a cycle.

        Args:
            limit: The most graphs to return. With more, the error names edges to direct.
        """
        classes = self._classes(lambda state: (edge for edge in self.undirected_edges if state.is_open(*edge)), limit)
        return tuple(each.graph for each in classes)

    def orientations_for(self, treatments: Names, outcome: Names | None, limit: int) -> tuple[Orientation, ...]:
        """One graph for each class of orientations that can give its own P(outcome | do(treatments)).

        Args:
            treatments: The variables that are set.
            outcome: For a conditional effect, list the conditions too. None stands for all other variables.
            limit: The most graphs to return. With more, the error names edges to direct.
        """
        return self._classes(self._candidates(treatments, outcome), limit)

    def edges_that_matter(self, treatments: Names, outcome: Names | None = None) -> tuple[Edge, ...]:
        """The undirected edges that P(outcome | do(treatments)) can depend on.

        Args:
            treatments: The variables that are set.
            outcome: None stands for all other variables, as in a whole sample.
        """
        return tuple(self._unsettled(self._candidates(treatments, outcome)))

    @cached_property
    def _extensions(self) -> Extensions:
        return Extensions(self.known, self.undirected_edges)

    def _candidates(self, treatments: Names, outcome: Names | None) -> Candidates:
        sources = frozenset(map(self.known.node_of, columns_of(self.known, treatments)))
        asked = columns_of(self.known, self.known.nodes if outcome is None else outcome)
        targets = frozenset(map(self.known.node_of, asked)) - sources
        return lambda state: chain(
            _first_steps(state, sources, targets), self._outside_equivalence(state, sources, targets)
        )

    def _outside_equivalence(
        self, state: Extensions, sources: frozenset[str], targets: frozenset[str]
    ) -> Iterator[Edge]:
        """Open edges upstream of the targets whose two directions need not fit the same distributions.

        These are the edges at a confounded node, or all of them where the graph has no consistent extension.
        """
        upstream = state.routes_to(targets)
        exposed = [n for n in upstream if not state.equivalent or upstream.keys() & self.known.siblings(n)]
        if exposed and any(state.can_cause(source, targets, sources - {source}) for source in sources):
            yield from chain.from_iterable(map(state.open_edges, exposed))

    def _unsettled(self, candidates: Candidates) -> Iterator[Edge]:
        seen = set()
        for edge in (sorted_pair(*arc) for arc in candidates(self._extensions)):
            if edge not in seen and len(self._extensions.split(*edge)) == 2:
                yield edge
            seen.add(edge)

    def _classes(self, candidates: Candidates, limit: int) -> tuple[Orientation, ...]:
        """Split the extensions on one candidate edge after another, until none is left."""
        found: list[Orientation] = []
        pending: list[tuple[Extensions, tuple[Edge, ...]]] = [(self._extensions, ())]
        while pending:
            if len(found) + len(pending) > limit:
                raise self._too_many(candidates, limit)
            state, deciding = pending.pop(0)  # breadth first, which meets the limit soonest
            if edge := next(iter(candidates(state)), None):
                ways = state.split(*edge)
                pending += [(narrowed, (*deciding, arc) if len(ways) == 2 else deciding) for arc, narrowed in ways]
            else:
                found.append(Orientation(state.example(), deciding))
        return tuple(found)

    def _too_many(self, candidates: Candidates, limit: int) -> GraphError:
        edges = ", ".join(f"{a} -- {b}" for a, b in islice(self._unsettled(candidates), _EDGES_NAMED))
        advice = f"Give a direction to {edges}, or raise the limit." if edges else "The limit must be at least 1."
        return GraphError(f"The graph has more than the limit of {limit} orientations to consider. {advice}")


def read_partial_graph(path: str | Path) -> PartialGraph:
    """Read a graph file that may hold undirected edges."""
    return read_file(path, PartialGraph._from_sketch)


def as_partial_graph(source: Any) -> PartialGraph:
    """The graph that a user gave, in any form.

    Args:
        source: Edge text, dagitty, DOT or GML; the path of such a file; a list of edges; a graph of networkx, pgmpy
            or y0; the result of `anchored.discover`; an `ADMG` or a `PartialGraph`.

    Returns:
        The graph over the observed variables, each named by `str(node)`.

    >>> as_partial_graph([("Z", "X"), ("X", "--", "Y")]).to_text()
    'Z -> X\\nX -- Y\\n'
    """
    return source if isinstance(source, PartialGraph) else read_source(source, PartialGraph._from_sketch)


def _first_steps(state: Extensions, sources: frozenset[str], targets: frozenset[str]) -> Iterator[Edge]:
    """Open edges that can start a causal path from a source to a target, shortest path first.

    Once there are none, equivalent extensions agree on the effect (Guo and Perkovic's minimal enumeration).
    """
    for node in state.routes_to(targets, avoiding=sources):
        for source in sorted(source for source in sources if state.is_open(source, node)):
            if (outward := state.fixing((source, node))) and outward.can_cause(node, targets, sources):
                yield source, node

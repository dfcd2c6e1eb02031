"""The acyclic directed mixed graph (FeDCM, definition 3.2)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import networkx as nx

from fedcm_lightning.errors import GraphError, closest
from fedcm_lightning.graph.edge_text import write_edge_text
from fedcm_lightning.graph.formats import parse_sketch, read_source
from fedcm_lightning.graph.sketch import MAX_EDGES, Edge, Sketch, sorted_pair, topological_order

Names = str | int | Iterable[str | int]


class ADMG:
    """An immutable causal graph: `A -> B` is a direct cause, and `A <-> B` a hidden common cause.

    Args:
        nodes: Nodes that need not have an edge.
        directed: Pairs of a cause and its effect.
        bidirected: Pairs that share a hidden cause.
        groups: The columns of each node that stands for several.

    Examples:
        >>> graph = ADMG.parse("Z -> X -> Y; Z <-> Y")
        >>> graph.c_components
        (('Z', 'Y'), ('X',))
        >>> graph.pillow("Y")
        ('Z', 'X')
    """

    def __init__(
        self,
        nodes: Iterable[str] = (),
        directed: Iterable[Edge] = (),
        bidirected: Iterable[Edge] = (),
        groups: Mapping[str, Iterable[str]] | None = None,
    ) -> None:
        self._groups = {node: tuple(columns) for node, columns in (groups or {}).items()}
        causes, confounded = nx.DiGraph(list(directed)), nx.Graph(list(bidirected))
        causes.add_nodes_from([*nodes, *confounded, *self._groups])
        confounded.add_nodes_from(causes)
        self._causes, self._confounded = nx.freeze(causes), nx.freeze(confounded)
        self._rank = {node: index for index, node in enumerate(topological_order(causes))}
        self._owners = _column_owners(self.nodes, self._groups)

    @classmethod
    @lru_cache(16)  # each statistic of a question reads its graph
    def parse(cls, text: str) -> ADMG:
        """Read edge text, dagitty, DOT or GML.

        Args:
            text: The graph itself, not the path of its file.
        """
        return cls.from_sketch(parse_sketch(text))

    @classmethod
    def from_sketch(cls, sketch: Sketch) -> ADMG:
        """The graph of a sketch whose every edge has a direction."""
        if sketch.undirected:
            a, b = min(sketch.undirected)
            others = f" (and {len(sketch.undirected) - 1} more)" if len(sketch.undirected) > 1 else ""
            raise GraphError(
                f'The edge "{a} -- {b}"{others} has no direction. Write {a} -> {b}, {b} -> {a} or {a} <-> {b}.'
            )
        return cls(sketch.nodes, sketch.directed, sketch.bidirected, sketch.groups)

    def to_sketch(self) -> Sketch:
        """A copy that can be edited."""
        bidirected = {sorted_pair(*edge) for edge in self._confounded.edges}
        return Sketch(set(self._rank), set(self._causes.edges), bidirected, set(), dict(self._groups))

    def to_text(self) -> str:
        """Edge text that `parse` reads back as this graph. Equal graphs give equal text."""
        return write_edge_text(self.to_sketch(), self.nodes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ADMG) and self.to_sketch() == other.to_sketch()

    def __hash__(self) -> int:
        return hash((self.nodes, self.directed_edges))

    def __repr__(self) -> str:
        return f"ADMG.parse({self.to_text()!r})"

    @property
    def nodes(self) -> tuple[str, ...]:
        """The alphabetically first topological order, on which all sites agree however they wrote the graph."""
        return tuple(self._rank)

    def ordered(self, nodes: Iterable[str]) -> tuple[str, ...]:
        """`nodes`, in the order of the graph."""
        return tuple(sorted(nodes, key=self._rank.__getitem__))

    def columns(self, node: str) -> tuple[str, ...]:
        """The table columns of a node. A plain node is its own column."""
        return self._groups.get(self._known(node), (node,))

    @property
    def all_columns(self) -> tuple[str, ...]:
        return tuple(self._owners)

    def node_of(self, name: str) -> str:
        """The node that has this name, or that holds this column."""
        if name in self._rank:
            return name
        if name in self._owners:
            return self._owners[name]
        raise GraphError(f'The graph has no variable "{name}"{closest(name, [*self._rank, *self._owners])}.')

    @property
    def directed_edges(self) -> tuple[Edge, ...]:
        return tuple((node, child) for node in self._rank for child in self.children(node))

    @property
    def bidirected_edges(self) -> tuple[Edge, ...]:
        return tuple((a, b) for a in self._rank for b in self.siblings(a) if self._rank[a] < self._rank[b])

    def parents(self, node: str) -> tuple[str, ...]:
        return self._parents[self._known(node)]

    def children(self, node: str) -> tuple[str, ...]:
        return self._children[self._known(node)]

    def siblings(self, node: str) -> tuple[str, ...]:
        """The nodes that share a bidirected edge with `node`."""
        return self._siblings[self._known(node)]

    def ancestors(self, nodes: Names, within: frozenset[str] | None = None) -> frozenset[str]:
        """`nodes` and their ancestors, along paths that stay `within` a set if one is given."""
        return _closure(self._parents, self._all_known(nodes), within)

    def descendants(self, nodes: Names) -> frozenset[str]:
        """`nodes` and their descendants."""
        return _closure(self._children, self._all_known(nodes), None)

    def c_component(self, node: str, within: frozenset[str] | None = None) -> frozenset[str]:
        """The nodes that bidirected paths join to `node`, along paths that stay `within` a set if one is given."""
        return _closure(self._siblings, self._all_known(node), within)

    @cached_property
    def c_components(self) -> tuple[tuple[str, ...], ...]:
        return self._ordered_sets(nx.connected_components(self._confounded))

    @cached_property
    def latents(self) -> tuple[tuple[str, ...], ...]:
        """The children of each latent variable: the maximal cliques of the bidirected edges."""
        cliques = list(islice((c for c in nx.find_cliques(self._confounded) if len(c) > 1), MAX_EDGES + 1))
        if len(cliques) > MAX_EDGES:
            raise GraphError(
                f"The bidirected edges need more than the limit of {MAX_EDGES:,} latent variables. "
                "Put columns that are confounded with each other into one node: baseline = age, sex, race"
            )
        return self._ordered_sets(cliques)

    def pillow(self, node: str) -> tuple[str, ...]:
        """The predecessors on which `node` depends, given all predecessors: the inputs of its proxy (equation 9).

        They are the node's c-component among its predecessors, and that component's parents.
        """
        district = self.c_component(node, within=frozenset(islice(self._rank, self._rank[self._known(node)])))
        return self.ordered(district.union(*map(self.parents, district)) - {node})

    def without_incoming(self, nodes: Names) -> ADMG:
        """The graph after do(`nodes`): no arrowhead points at them."""
        cut = self._all_known(nodes)
        directed = [edge for edge in self._causes.edges if edge[1] not in cut]
        return ADMG(self._rank, directed, filter(cut.isdisjoint, self._confounded.edges), self._groups)

    def subgraph(self, nodes: Names) -> ADMG:
        """`nodes` and the edges among them."""
        kept = self._all_known(nodes)
        groups = {node: columns for node, columns in self._groups.items() if node in kept}
        directed, bidirected = (filter(kept.issuperset, part.edges) for part in (self._causes, self._confounded))
        return ADMG(kept, directed, bidirected, groups)

    @cached_property
    def _parents(self) -> dict[str, tuple[str, ...]]:
        return {node: self.ordered(others) for node, others in self._causes.pred.items()}

    @cached_property
    def _children(self) -> dict[str, tuple[str, ...]]:
        return {node: self.ordered(others) for node, others in self._causes.succ.items()}

    @cached_property
    def _siblings(self) -> dict[str, tuple[str, ...]]:
        return {node: self.ordered(others) for node, others in self._confounded.adj.items()}

    def _ordered_sets(self, sets: Iterable[Iterable[str]]) -> tuple[tuple[str, ...], ...]:
        return tuple(sorted(map(self.ordered, sets), key=lambda nodes: [self._rank[node] for node in nodes]))

    def _known(self, node: str) -> str:
        if node not in self._rank:
            raise GraphError(f'"{node}" is a column of the node "{self.node_of(node)}". Name the node.')
        return node

    def _all_known(self, nodes: Names) -> frozenset[str]:
        return frozenset(map(self._known, as_names(nodes)))


def as_graph(source: Any) -> ADMG:
    """The graph that a user gave in any form that `as_partial_graph` takes. Every edge needs a direction."""
    return source if isinstance(source, ADMG) else read_source(source, ADMG.from_sketch)


def as_names(names: Names) -> tuple[str, ...]:
    """One name or several, as text and without repeats."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        return (str(names),)
    return tuple(dict.fromkeys(map(str, names)))


def _closure(
    steps: Mapping[str, Iterable[str]], start: frozenset[str], within: frozenset[str] | None
) -> frozenset[str]:
    seen, pending = set(start), list(start)
    while pending:
        for node in steps[pending.pop()]:
            if node not in seen and (within is None or node in within):
                seen.add(node)
                pending.append(node)
    return frozenset(seen)


def _column_owners(nodes: tuple[str, ...], groups: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    owners: dict[str, str] = {}
    names = set(nodes)
    for node in nodes:
        for column in groups.get(node, (node,)):
            if node in groups and column in names:
                raise GraphError(
                    f'"{column}" is both a node and a column of the node "{node}". '
                    "Draw edges to the whole group under a name of its own, or take the column out of it."
                )
            if owners.setdefault(column, node) != node:
                raise GraphError(f'The column "{column}" is in both "{owners[column]}" and "{node}". Keep it in one.')
    return owners

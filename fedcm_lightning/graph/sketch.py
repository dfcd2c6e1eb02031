"""A graph as it was written down, in any format, before it is checked."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import networkx as nx

from fedcm_lightning.errors import GraphError

Edge = tuple[str, str]

MAX_NODES = 1_000
MAX_EDGES = 20_000


def sorted_pair(a: str, b: str) -> Edge:
    """The one spelling of an edge that has no direction."""
    return (a, b) if a <= b else (b, a)


def quoted(names: Iterable[str]) -> str:
    """Names as they appear in a message."""
    return ", ".join(f'"{name}"' for name in names)


def topological_order(causes: nx.DiGraph) -> list[str]:
    """The alphabetically first order with causes before effects. A cycle is named edge by edge."""
    try:
        return list(nx.lexicographical_topological_sort(causes))
    except nx.NetworkXUnfeasible:
        cycle = ", ".join(f"{a} -> {b}" for a, b in nx.find_cycle(nx.DiGraph(sorted(causes.edges))))
        raise GraphError(
            f"The graph has a cycle: {cycle}. Remove or reverse one of these edges; a hidden common cause is A <-> B."
        ) from None


@dataclass
class Sketch:
    """Nodes, edges and groups of columns. Every reader fills one, so the limits hold for all of them."""

    nodes: set[str] = field(default_factory=set)
    directed: set[Edge] = field(default_factory=set)
    bidirected: set[Edge] = field(default_factory=set)
    undirected: set[Edge] = field(default_factory=set)
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def add_node(self, name: str) -> None:
        if not name:
            raise GraphError("A node has an empty name. Give it the name of its column.")
        self.nodes.add(name)
        if len(self.nodes) > MAX_NODES:
            raise GraphError(
                f"The graph has more than the limit of {MAX_NODES:,} nodes. "
                "Put columns that play the same role into one node: baseline = age, sex, race"
            )

    def add_edge(self, left: str, arrow: str, right: str) -> None:
        """Add `left arrow right`, where the arrow is one of `->`, `<-`, `<->` and `--`."""
        if left == right:
            raise GraphError(f'"{left} {arrow} {right}" joins a node to itself. Remove the edge.')
        self.add_node(left)
        self.add_node(right)
        if arrow in ("->", "<-"):
            self.directed.add((left, right) if arrow == "->" else (right, left))
        else:
            (self.bidirected if arrow == "<->" else self.undirected).add(sorted_pair(left, right))
        if len(self.directed) + len(self.bidirected) + len(self.undirected) > MAX_EDGES:
            raise GraphError(
                f"The graph has more than the limit of {MAX_EDGES:,} edges. "
                "Put columns that depend on each other freely into one node: baseline = age, sex, race"
            )

    def add_group(self, name: str, columns: Iterable[str]) -> None:
        columns = tuple(dict.fromkeys(columns))
        if not columns or not all(columns):
            raise GraphError(f'The node "{name}" has an empty column name. List its columns: {name} = a, b')
        if self.groups.get(name, columns) != columns:
            raise GraphError(f'The columns of "{name}" are listed twice, differently. List them all on one line.')
        self.add_node(name)
        if columns != (name,):
            self.groups[name] = columns

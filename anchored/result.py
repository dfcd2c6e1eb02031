"""What discovery returns."""

import json
import re
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import networkx as nx
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLAIN_WORDS = re.compile(r"(?!.*\bo-o\b)\w+([ .-]\w+)*")  # "o-o" is an edge mark in other tools


@dataclass(frozen=True, eq=False)
class Graph:
    """A class of equivalent graphs, with the measurement error that goes with it.

    Attributes:
        cpdag: The graph over the column names. An undirected edge is both arcs.
        confounded: The pairs with a hidden confounder, declared or found. They are no arcs of `cpdag`.
        error_variance: The variance eta of the measurement error.
        noise_variance: For each column, eta plus the variance of any `Additive` noise.
        pag: With `hidden`, the partial ancestral graph's edges: (a, "->", b), or with "<->", "o->" or "o-o".
        possibly_confounded: With `hidden`, the pairs for which the data don't rule out a hidden confounder.
    """

    cpdag: nx.DiGraph
    confounded: tuple[tuple[Hashable, Hashable], ...]
    error_variance: float
    noise_variance: dict[Hashable, float]
    _: KW_ONLY
    pag: tuple[tuple[Hashable, str, Hashable], ...] | None = None
    possibly_confounded: tuple[tuple[Hashable, Hashable], ...] = ()

    @property
    def directed(self) -> list[tuple[Hashable, Hashable]]:
        """The edges with a known direction, as (cause, effect)."""
        return [(a, b) for a, b in self.cpdag.edges if not self.cpdag.has_edge(b, a)]

    @property
    def undirected(self) -> list[tuple[Hashable, Hashable]]:
        """The edges that the data leave open, each once."""
        return [(a, b) for a, b in self.cpdag.edges if self.cpdag.has_edge(b, a) and str(a) < str(b)]

    def to_text(self) -> str:
        """Edge text: one `A -> B`, `A -- B`, `A <-> B` or lone node a line. Unusual names are JSON strings.

        With `hidden`, each pair that may be confounded has a `<->`, so that the graph claims nothing that isn't known.
        """
        confounded = dict.fromkeys((*self.confounded, *self.possibly_confounded))
        kinds = {"->": self.directed, "--": self.undirected, "<->": list(confounded)}
        lines = [f"{_written(a)} {arrow} {_written(b)}" for arrow, edges in kinds.items() for a, b in edges]
        paired = {node for pair in confounded for node in pair}
        lines += [_written(node) for node in nx.isolates(self.cpdag) if node not in paired]
        return "\n".join(lines) + "\n"


@dataclass(frozen=True, eq=False)
class Result(Graph):
    """A discovered `Graph`, and how sure it is.

    Attributes:
        grid: The `edges` and the `score` (lower is better) at each `error_variance` that was tried.
        stability: For each pair, the share of resamples that join it, and how; None without resamples.
        warnings: Reasons to doubt the graph.
        model: The model that the graph was found under: "linear", "copula" or "additive".
        rows: The rows that it rests on.
    """

    grid: pd.DataFrame
    stability: pd.DataFrame | None
    warnings: tuple[str, ...]
    model: str
    rows: int
    _find_rivals: Callable[[], tuple[Graph, ...]] = field(repr=False)

    @cached_property
    def rivals(self) -> tuple[Graph, ...]:
        """The graphs and error variances that fit about as well. They are searched for on first use."""
        return self._find_rivals()

    def plot(self) -> "Figure":
        """The graph, beside the edge count and the score along the grid."""
        from anchored.plot import figure_of  # matplotlib is slow to import

        edges = {"->": self.directed, "--": self.undirected, "<->": self.confounded}
        return figure_of(self.cpdag, edges, self.grid, self.error_variance)


def _written(node: Hashable) -> str:
    name = str(node)
    return name if _PLAIN_WORDS.fullmatch(name) else json.dumps(name, ensure_ascii=not name.isprintable())

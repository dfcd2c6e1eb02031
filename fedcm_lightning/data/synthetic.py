"""Structural causal models whose true effects are known exactly."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError, QueryError
from fedcm_lightning.graph import ADMG

Edge = tuple[str, str]

_MAX_CELLS = 2**26
_MAX_AXES = 52  # numpy's einsum has one letter for each


@dataclass(frozen=True, eq=False)
class DiscreteSCM:
    """Probability tables over integer codes, with one latent variable for each bidirected edge.

    `priors` has a distribution for each of `graph.bidirected_edges`. The axes of `tables[node]` are the node's
    parents, then its bidirected edges, both in the graph's order, then its own levels.
    """

    graph: ADMG
    tables: Mapping[str, np.ndarray]
    priors: Mapping[Edge, np.ndarray]

    def __post_init__(self) -> None:
        _require_plain_nodes(self.graph)
        if set(self.tables) != set(self.graph.nodes) or set(self.priors) != set(self.graph.bidirected_edges):
            raise ConfigError(
                f"Give a table for each of {self.graph.nodes} and a prior for each of {self.graph.bidirected_edges}."
            )
        factors = self._factors({})
        sizes = {axes[-1]: table.shape[-1] for table, axes in factors}
        for table, axes in factors:
            shape = tuple(sizes[axis] for axis in axes)
            if table.shape != shape or (table < 0).any() or not np.allclose(table.sum(-1), 1):
                raise ConfigError(f"The table of {axes[-1]} needs the shape {shape}, and probabilities that sum to 1.")

    @classmethod
    def random(
        cls,
        graph: ADMG,
        levels: Mapping[str, int] | None = None,
        seed: int = 0,
        latent_levels: int = 3,
        concentration: float = 0.5,
    ) -> DiscreteSCM:
        """Dirichlet tables, as in FeDCM's appendix A.5. A node that `levels` doesn't name is binary."""
        sizes: dict[str | Edge, int] = dict.fromkeys(graph.nodes, 2)
        sizes.update({graph.node_of(name): count for name, count in (levels or {}).items()})
        sizes.update(dict.fromkeys(graph.bidirected_edges, latent_levels))
        if min(sizes.values()) < 1 or concentration <= 0:
            raise ConfigError("The numbers of levels and the concentration must be positive.")
        rng = np.random.default_rng(seed)

        def table(*axes: str | Edge) -> np.ndarray:
            shape = [sizes[axis] for axis in axes]
            if np.prod(shape, dtype=float) > _MAX_CELLS:
                raise ConfigError(
                    f'The table of "{axes[-1]}" passes {_MAX_CELLS:,} cells. Use fewer levels or parents.'
                )
            return rng.dirichlet(np.full(shape[-1], concentration), size=shape[:-1])

        priors = {edge: table(edge) for edge in graph.bidirected_edges}
        return cls(graph, {node: table(*_inputs(graph, node), node) for node in graph.nodes}, priors)

    def sample(self, rows: int, seed: int = 0, do: Mapping[str, int] | None = None) -> pd.DataFrame:
        """Rows of integer codes, with a column for each node."""
        rng = np.random.default_rng(seed)
        codes: dict[str | Edge, np.ndarray] = {}
        for table, axes in self._factors(do or {}):
            thresholds = table.cumsum(-1)[..., :-1][tuple(codes[axis] for axis in axes[:-1])]
            codes[axes[-1]] = (rng.random((rows, 1)) >= thresholds).sum(-1)
        return pd.DataFrame({node: codes[node] for node in self.graph.nodes})

    def joint(self, do: Mapping[str, int] | None = None) -> np.ndarray:
        """The exact distribution, with one axis for each of `graph.nodes`."""
        return self.marginal(self.graph.nodes, do)

    def marginal(self, nodes: Sequence[str], do: Mapping[str, int] | None = None) -> np.ndarray:
        """The exact distribution of `nodes`, with one axis for each."""
        needed = self.graph.ancestors(nodes)
        factors = [
            (table, axes)
            for table, axes in self._factors(do or {})
            if axes[-1] in needed or (axes[-1] in self.priors and not needed.isdisjoint(axes[-1]))
        ]
        label = {axes[-1]: index for index, (_, axes) in enumerate(factors)}
        cells = np.prod([self.tables[node].shape[-1] for node in nodes], dtype=float)
        if len(label) > _MAX_AXES or cells > _MAX_CELLS:
            raise QueryError(f"An exact distribution is limited to {_MAX_AXES} variables and {_MAX_CELLS:,} cells.")
        operands: list = [part for table, axes in factors for part in (table, [label[axis] for axis in axes])]
        return np.einsum(*operands, [label[node] for node in nodes], optimize=("greedy", _MAX_CELLS))

    def effect(self, treatment: str, outcome: str, values: tuple[int, int] = (0, 1)) -> float:
        """E[outcome | do(treatment = values[1])] - E[outcome | do(treatment = values[0])]."""
        before, after = (_mean_code(self.marginal([outcome], {treatment: value})) for value in values)
        return after - before

    def association(self, treatment: str, outcome: str, values: tuple[int, int] = (0, 1)) -> float:
        """The naive contrast, E[outcome | treatment = values[1]] - E[outcome | treatment = values[0]]."""
        pair = self.marginal([treatment, outcome])
        before, after = (_mean_code(self._point_mass(treatment, value) @ pair) for value in values)
        return after - before

    def _factors(self, do: Mapping[str, int]) -> list[tuple[np.ndarray, tuple[str | Edge, ...]]]:
        """Each table with the names of its axes, inputs before the tables that read them."""
        fixed = {node: self._point_mass(node, value) for node, value in do.items()}
        return [(self.priors[edge], (edge,)) for edge in self.graph.bidirected_edges] + [
            (fixed[node], (node,)) if node in fixed else (self.tables[node], (*_inputs(self.graph, node), node))
            for node in self.graph.nodes
        ]

    def _point_mass(self, node: str, value: int) -> np.ndarray:
        levels = self.tables[self.graph.node_of(node)].shape[-1]
        if value not in range(levels):
            raise QueryError(f'"{node}" has no level {value!r}. Its levels are 0 to {levels - 1}.')
        return (np.arange(levels) == value).astype(float)


@dataclass(frozen=True, eq=False)
class LinearSCM:
    """Each node is a weighted sum of its parents and latents, plus noise. Latents and noise are standard normal.

    `weights` has a number for each directed edge, and `loadings` a pair for each of `graph.bidirected_edges`: the
    latent's weight at either end. A node in `binary` is 1 where its sum is positive, and 0 elsewhere.
    """

    graph: ADMG
    weights: Mapping[Edge, float]
    loadings: Mapping[Edge, tuple[float, float]]
    binary: Collection[str] = ()

    def __post_init__(self) -> None:
        _require_plain_nodes(self.graph)
        directed, bidirected = self.graph.directed_edges, self.graph.bidirected_edges
        if set(self.weights) != set(directed) or set(self.loadings) != set(bidirected):
            raise ConfigError(f"Give a weight for each of {directed} and two loadings for each of {bidirected}.")
        for node in self.binary:
            self.graph.node_of(node)

    @classmethod
    def random(cls, graph: ADMG, seed: int = 0, binary: Collection[str] = ()) -> LinearSCM:
        """Weights and loadings of either sign, between 0.5 and 1.5 in size."""
        rng = np.random.default_rng(seed)

        def draw() -> float:
            return float(rng.uniform(0.5, 1.5) * rng.choice([-1, 1]))

        weights = {edge: draw() for edge in graph.directed_edges}
        return cls(graph, weights, {edge: (draw(), draw()) for edge in graph.bidirected_edges}, binary)

    def sample(self, rows: int, seed: int = 0, do: Mapping[str, float] | None = None) -> pd.DataFrame:
        """Rows with a column for each node."""
        fixed = {self.graph.node_of(name): value for name, value in (do or {}).items()}
        rng = np.random.default_rng(seed)
        columns = {node: rng.standard_normal(rows) for node in self.graph.nodes}
        for edge in self.graph.bidirected_edges:
            latent = rng.standard_normal(rows)
            for node, loading in zip(edge, self.loadings[edge], strict=True):
                columns[node] += loading * latent
        for node in self.graph.nodes:
            columns[node] += sum(self.weights[parent, node] * columns[parent] for parent in self.graph.parents(node))
            if node in fixed:
                columns[node] = np.full(rows, fixed[node])
            elif node in self.binary:
                columns[node] = (columns[node] > 0).astype(int)
        return pd.DataFrame(columns)

    def effect(self, treatment: str, outcome: str, values: tuple[float, float] = (0, 1)) -> float:
        """E[outcome | do(treatment = values[1])] - E[outcome | do(treatment = values[0])], summed over paths."""
        on_path = self.graph.descendants(treatment) & self.graph.ancestors(outcome)
        slopes = {treatment: 1.0}
        for node in self.graph.ordered(on_path - {treatment}):
            if node in self.binary:
                raise QueryError(
                    f'The effect of "{treatment}" on "{outcome}" passes through the threshold of "{node}", so it is '
                    "no sum over paths. Compare the means of samples under do instead."
                )
            slopes[node] = sum(
                self.weights[parent, node] * slopes.get(parent, 0) for parent in self.graph.parents(node)
            )
        return slopes.get(outcome, 0.0) * (values[1] - values[0])


def front_door_example() -> DiscreteSCM:
    """The embedded example: Z raises Y through the 20 levels of X, and a hidden cause masks it.

    >>> model = front_door_example()
    >>> round(model.effect("Z", "Y"), 2), round(model.association("Z", "Y"), 2)
    (0.28, -0.02)
    """
    position = np.linspace(-1, 1, 20)
    x_given_z = np.exp(np.outer([-1.3, 1.3], position))
    y_given_x_u = np.add.outer(0.25 * np.tanh(3 * position), [0.71, 0.29])
    tables = {
        "Z": np.array([[0.85, 0.15], [0.15, 0.85]]),
        "X": x_given_z / x_given_z.sum(-1, keepdims=True),
        "Y": np.stack([1 - y_given_x_u, y_given_x_u], axis=-1),
    }
    return DiscreteSCM(ADMG.parse("Z -> X -> Y; Z <-> Y"), tables, {("Z", "Y"): np.array([0.5, 0.5])})


def _inputs(graph: ADMG, node: str) -> tuple[str | Edge, ...]:
    return (*graph.parents(node), *(edge for edge in graph.bidirected_edges if node in edge))


def _mean_code(weights: np.ndarray) -> float:
    return float(np.average(np.arange(len(weights)), weights=weights))


def _require_plain_nodes(graph: ADMG) -> None:
    for node in graph.nodes:
        if graph.columns(node) != (node,):
            raise ConfigError(f'A synthetic model needs one node for each column, but "{node}" is a group of columns.')

"""Random linear Gaussian models seen through noise, and the distance between graphs."""

from dataclasses import dataclass
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
from causallearn.graph.Dag import Dag
from causallearn.graph.GeneralGraph import GeneralGraph
from causallearn.graph.GraphNode import GraphNode
from causallearn.utils.DAG2CPDAG import dag2cpdag

ERROR_VARIANCE = 0.25


@dataclass(frozen=True)
class Simulation:
    """A random DAG with its weights, [cause, effect], and its residual variances."""

    weights: np.ndarray
    variances: np.ndarray
    seed: tuple[int, ...]

    @classmethod
    def draw(cls, width: int, most_parents: int, seed: int) -> "Simulation":
        """Along a random order, node t takes min(t, U{1..most_parents}) parents."""
        generator = np.random.default_rng([width, most_parents, seed])
        order, weights = generator.permutation(width), np.zeros((width, width))
        for place, node in enumerate(order):
            count = min(place, generator.integers(1, most_parents + 1))
            parents = generator.choice(order[:place], count, replace=False)
            weights[parents, node] = generator.uniform(0.2, 0.8, count) * generator.choice([-1, 1], count)
        return cls(weights, generator.uniform(0.5, 2, width), (width, most_parents, seed))

    @property
    def columns(self) -> list[str]:
        return [f"x{node}" for node in range(len(self.weights))]

    @property
    def cpdag(self) -> nx.DiGraph:
        return cpdag_of(nx.from_pandas_adjacency(pd.DataFrame(self.weights, self.columns, self.columns), nx.DiGraph))

    def table(self, rows: int, error_variance: float = ERROR_VARIANCE, keep: float = 1) -> pd.DataFrame:
        """Rows with means from U(1, 3), measurement error, and then dropout."""
        generator, width = np.random.default_rng([*self.seed, rows]), len(self.weights)
        true = generator.normal(0, np.sqrt(self.variances), (rows, width)) @ np.linalg.inv(np.eye(width) - self.weights)
        measured = true + generator.normal(generator.uniform(1, 3, width), np.sqrt(error_variance), true.shape)
        return pd.DataFrame(measured * (generator.random(true.shape) < keep), columns=self.columns)


def cpdag_of(dag: nx.DiGraph) -> nx.DiGraph:
    """The DAG's equivalence class according to causal-learn."""
    nodes = {name: GraphNode(name) for name in dag}
    peer = Dag(list(nodes.values()))
    for cause, effect in dag.edges:
        peer.add_directed_edge(nodes[cause], nodes[effect])
    return from_causal_learn(dag2cpdag(peer), list(dag))


def from_causal_learn(graph: GeneralGraph, columns: list[str]) -> nx.DiGraph:
    """causal-learn's graph with an undirected edge as both arcs."""
    tails = graph.graph == -1
    arcs = tails | ((graph.graph == 1) & ~tails.T)
    return nx.from_pandas_adjacency(pd.DataFrame(arcs, columns, columns), nx.DiGraph)


def distance(first: nx.DiGraph, second: nx.DiGraph) -> int:
    """The structural Hamming distance: the pairs whose state differs."""
    return sum(
        (first.has_edge(a, b), first.has_edge(b, a)) != (second.has_edge(a, b), second.has_edge(b, a))
        for a, b in combinations(first, 2)
    )

"""Random models with hidden confounders, and their partial ancestral graphs."""

from dataclasses import dataclass
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
from causallearn.graph.GeneralGraph import GeneralGraph

import anchored
from anchored.ancestral import ARROW, CIRCLE, NONE, TAIL, completed
from benchmarks.discovery_data import Simulation

_ENDS = {"->": (TAIL, ARROW), "<->": (ARROW, ARROW), "o->": (CIRCLE, ARROW), "o-o": (CIRCLE, CIRCLE)}


@dataclass(frozen=True)
class Confounded:
    """A `Simulation` of which only the first `width` variables are seen. Each of the others causes two of those."""

    whole: Simulation
    width: int

    @classmethod
    def draw(cls, width: int, most_parents: int, seed: int, hidden: int) -> "Confounded":
        seen, generator = Simulation.draw(width, most_parents, seed), np.random.default_rng([width, seed, 2])
        weights = np.pad(seen.weights, (0, hidden))
        for row in weights[width:]:
            row[generator.choice(width, 2, replace=False)] = generator.uniform(0.5, 1, 2) * generator.choice([-1, 1], 2)
        return cls(Simulation(weights, np.append(seen.variances, np.ones(hidden)), seen.seed), width)

    def table(self, rows: int, error_variance: float = 0) -> pd.DataFrame:
        return self.whole.table(rows, error_variance).iloc[:, : self.width]

    @property
    def marks(self) -> np.ndarray:
        """The true graph's edge marks: adjacency and colliders by d-separation, and the rest by Zhang's rules."""
        dag, seen = nx.DiGraph(self.whole.weights), set(range(self.width))

        def separator(a: int, b: int) -> set[int]:
            return (nx.ancestors(dag, a) | nx.ancestors(dag, b)) & seen - {a, b}

        marks = np.zeros((self.width, self.width), dtype=int)
        for a, b in combinations(seen, 2):
            marks[a, b] = marks[b, a] = NONE if nx.is_d_separator(dag, a, b, separator(a, b)) else CIRCLE
        for middle in seen:
            for a, b in combinations(np.flatnonzero(marks[middle]).tolist(), 2):
                if not marks[a, b] and middle not in separator(a, b):
                    marks[a, middle] = marks[b, middle] = ARROW
        return completed(marks, lambda a, b, middle: middle in separator(a, b))


def our_marks(result: anchored.Result, columns: list[str]) -> np.ndarray:
    marks = pd.DataFrame(NONE, columns, columns)
    for a, edge, b in result.pag or ():
        marks.loc[b, a], marks.loc[a, b] = _ENDS[edge]
    return marks.to_numpy()


def peer_marks(graph: GeneralGraph) -> np.ndarray:
    return np.select([end == graph.graph.T for end in (-1, 1, 2)], [TAIL, ARROW, CIRCLE], NONE)


def mark_distance(first: np.ndarray, second: np.ndarray) -> int:
    """The pairs whose edge differs in either mark."""
    return int(np.triu((first != second) | (first != second).T).sum())

"""The graphs that fit about as well as the one found, by resampling (Chang, Guo and Malinsky, 2024)."""

from collections.abc import Callable, Iterator

import numpy as np

from anchored.ancestral import marks_of
from anchored.equivalence import cpdag_of
from anchored.fci import partial_ancestral_graph, suspected_graph
from anchored.result import Graph
from anchored.selection import Search

_MOST_DRAWS, _FEWEST_DRAWS = 24, 4
_EFFORT = 600  # draws times columns

Naming = Callable[[np.ndarray, float, bool], Graph]  # from edge marks, eta, and whether they allow for confounders


def rivals_of(search: Search, hidden: bool, seed: int, named: Naming) -> tuple[Graph, ...]:
    """Each once, with error variances that agree to two digits counting as one."""
    distinct = {(marks.tobytes(), f"{eta:.2g}"): (marks, eta, pag) for marks, eta, pag in _found(search, hidden, seed)}
    return tuple(named(*each) for each in distinct.values())


def _found(search: Search, hidden: bool, seed: int) -> Iterator[tuple[np.ndarray, float, bool]]:
    draws = min(max(_EFFORT // len(search.estimate.dag), _FEWEST_DRAWS), _MOST_DRAWS)
    for dag, eta in search.rivals(np.random.default_rng(seed), draws):
        yield partial_ancestral_graph(search, dag) if hidden else marks_of(cpdag_of(dag, search.knowledge)), eta, hidden
    if not hidden and (suspected := suspected_graph(search)) is not None:
        yield suspected, search.estimate.eta, True

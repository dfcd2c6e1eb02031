"""From a DAG that the order search found to a partial ancestral graph (GFCI; Ogarrio, Spirtes and Ramsey, 2016).

A DAG can only imitate a hidden confounder, with edges that close triangles. Tests take those out again, and the sets
that separate their ends direct the rest.
"""

from itertools import combinations, islice

import numpy as np

from anchored.ancestral import ARROW, CIRCLE, TAIL, bidirected, completed, put
from anchored.matrices import chained, closure
from anchored.selection import Search

_LARGEST_SET = 5
_MOST_SETS = {"linear": 500, "copula": 500, "additive": 20}  # for one pair and one size

Separators = dict[frozenset[int], set[int]]


def partial_ancestral_graph(search: Search, dag: np.ndarray) -> np.ndarray:
    """The edge marks."""
    knowledge, ancestors = search.knowledge, closure(dag)
    adjacent, separators = _thinned(search, dag)

    def separates(a: int, b: int, middle: int) -> bool:
        if (found := separators.get(frozenset((a, b)))) is not None:
            return middle in found
        return bool(ancestors[middle, a] or ancestors[middle, b])

    marks = np.where(adjacent, CIRCLE, 0)
    for cause, effect in np.argwhere(knowledge.required):
        put(marks, effect, cause, TAIL)
    for cause, effect in np.argwhere(adjacent & ~knowledge.allowed):
        put(marks, effect, cause, ARROW)
    for middle in range(len(dag)):
        for a, b in combinations(np.flatnonzero(adjacent[middle]).tolist(), 2):
            if not (adjacent[a, b] or separates(a, b, middle)):
                put(marks, a, middle, ARROW)
                put(marks, b, middle, ARROW)
    return completed(marks, separates)


def suspected_graph(search: Search) -> np.ndarray | None:
    """The marks of a graph that needs fewer edges than the DAG, thanks to an undeclared confounder; if there is one."""
    dag, declared = search.estimate.dag, search.knowledge.confounded
    if not _thinned(search, dag)[1]:
        return None
    marks = partial_ancestral_graph(search, dag)
    return marks if (bidirected(marks) & ~declared).any() else None


def _thinned(search: Search, dag: np.ndarray) -> tuple[np.ndarray, Separators]:
    """The pairs that no set of their neighbours separates, and the set that best separates each of the others."""
    knowledge = search.knowledge
    adjacent, separators = dag | dag.T | knowledge.confounded, Separators()
    kept = knowledge.required | knowledge.required.T | knowledge.confounded
    around = adjacent.copy()
    for a, b in np.argwhere(np.triu(adjacent & chained(adjacent, adjacent) & ~kept)).tolist():
        least, shared = 1.0, around[a] & around[b]
        others = [each for each in np.flatnonzero(around[a] | around[b]).tolist() if each not in (a, b)]
        others.sort(key=lambda each: not (dag[each, a] or dag[each, b]))
        for size in range(min(len(others), _LARGEST_SET) + 1):
            # The edge is needed given the DAG's own parents, so only a set without some shared neighbour can do.
            sets = (each for each in combinations(others, size) if shared[list(each)].sum() < shared.sum())
            if not (tried := list(islice(sets, _MOST_SETS[search.model]))):
                continue
            strength = search.dependence(a, b, np.array(tried, dtype=int).reshape(len(tried), size))
            if strength.min() < least:
                least, separators[frozenset((a, b))] = strength.min(), set(tried[strength.argmin()])
                adjacent[a, b] = adjacent[b, a] = False
                break
    return adjacent, separators

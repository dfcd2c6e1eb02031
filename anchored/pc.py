"""The order-independent PC algorithm (Colombo and Maathuis, 2014), with all tests of one size in one batch."""

from collections.abc import Iterator
from functools import cache
from itertools import combinations
from math import comb
from typing import NamedTuple

import numpy as np

from anchored.equivalence import extend
from anchored.independence import dependence
from anchored.knowledge import Knowledge
from anchored.matrices import chained
from anchored.problem import Problem

_MOST_SETS = 4000  # for one node and one size
_BATCH_CELLS = 200_000
_CUT_SHORT = (
    "Some columns have too many neighbours to try every conditioning set, so some of their edges may be false. "
    'The method "score" has no such limit.'
)
_CONFLICT = (
    "The independence tests contradict each other, so some directions were chosen to give a valid graph. "
    "Check them by resampling."
)

Triple = tuple[int, int, int]


class _Skeleton(NamedTuple):
    adjacent: np.ndarray
    weakest: np.ndarray  # the least dependence that each pair has shown
    separators: np.ndarray  # [i, j, k]: k is in the set that separated i and j


def pc(problem: Problem, eta: float) -> tuple[np.ndarray, tuple[str, ...]]:
    """A DAG of the class that PC finds at this error variance, and reasons to doubt it."""
    skeleton, exhaustive = _skeleton(problem, eta)
    # Forbidden pairs were tested too: the colliders between them follow from their separating sets.
    adjacent = skeleton.adjacent & (problem.knowledge.allowed | problem.knowledge.allowed.T)
    triples = _triples(adjacent, apart=~skeleton.adjacent)
    colliders = _colliders(triples, skeleton)
    dag = _orient(adjacent, colliders, problem.knowledge)
    found = {(a, middle, b) for a, middle, b in triples if dag[a, middle] and dag[b, middle]}
    return dag, (_CUT_SHORT,) * (not exhaustive) + (_CONFLICT,) * (found != set(colliders))


def _skeleton(problem: Problem, eta: float) -> tuple[_Skeleton, bool]:
    knowledge, width = problem.knowledge, problem.width
    kept = knowledge.required | knowledge.required.T | knowledge.confounded
    skeleton = _Skeleton(
        ~np.eye(width, dtype=bool), np.full((width, width), np.inf), np.zeros((width,) * 3, dtype=bool)
    )
    exhaustive = True
    for size in range(width - 1):
        most = skeleton.adjacent.sum(axis=1).max()
        if most <= size:
            break
        complete = comb(most, size) <= _MOST_SETS
        exhaustive &= complete
        if not _thin(problem, eta, size, skeleton, kept) and not complete:
            break
    return skeleton, exhaustive


def _thin(problem: Problem, eta: float, size: int, skeleton: _Skeleton, kept: np.ndarray) -> bool:
    """Remove the edges that a set of this size separates, and say whether there were any."""
    least, critical = np.full(skeleton.adjacent.shape, np.inf), problem.critical(size)
    for nodes, given, others, untested in _batches(skeleton, size):
        strength = np.where(untested, np.inf, dependence(problem, eta, nodes, given, others))
        np.minimum.at(least.reshape(-1), (nodes[:, None] * problem.width + others).ravel(), strength.ravel())
        np.minimum(least, least.T, out=least)
        test, at = np.nonzero(strength <= np.minimum(least[nodes[:, None], others], critical))
        if size:
            first, second = np.sort([nodes[test], others[test, at]], axis=0)
            skeleton.separators[first, second] = False
            skeleton.separators[first[:, None], second[:, None], given[test]] = True
    np.minimum(skeleton.weakest, least, out=skeleton.weakest)
    removed = (least <= critical) & ~kept
    skeleton.adjacent[removed] = False
    return bool(removed.any())


def _batches(skeleton: _Skeleton, size: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Each node with each set of its neighbours, all its neighbours (padded), and which of these are no test."""
    degrees = skeleton.adjacent.sum(axis=1)
    strongest_first = np.argsort(np.where(skeleton.adjacent, -skeleton.weakest, 1), axis=1, kind="stable")
    tested = np.flatnonzero(degrees > size)
    subsets = [_subsets(degree, size) for degree in degrees[tested].tolist()]
    every_node, every_subset = np.repeat(tested, [len(each) for each in subsets]), np.concatenate(subsets)
    step = max(_BATCH_CELLS // ((size + 1) * degrees.max()), 1)
    for start in range(0, len(every_node), step):
        nodes, places = every_node[start : start + step], every_subset[start : start + step]
        others = strongest_first[nodes, : degrees[nodes].max()]
        untested = np.arange(others.shape[1]) >= degrees[nodes, None]
        np.put_along_axis(untested, places, True, axis=1)
        yield nodes, np.take_along_axis(others, places, axis=1), others, untested


@cache
def _subsets(degree: int, size: int) -> np.ndarray:
    """The subsets of this size among a node's neighbours; past the limit, among its strongest neighbours."""
    while comb(degree, size) > _MOST_SETS:
        degree -= 1
    return np.array(list(combinations(range(degree), size)), dtype=np.int32)


def _triples(adjacent: np.ndarray, apart: np.ndarray) -> list[Triple]:
    """All a - middle - b with a < b apart."""
    first, second = np.nonzero(np.triu(chained(adjacent, adjacent) & apart, k=1))
    pair, middle = np.nonzero(adjacent[first] & adjacent[second])
    return list(zip(first[pair].tolist(), middle.tolist(), second[pair].tolist(), strict=True))


def _colliders(triples: list[Triple], skeleton: _Skeleton) -> list[Triple]:
    """The colliders that the tests show, those with the clearest separation first."""
    colliders = [(a, middle, b) for a, middle, b in triples if not skeleton.separators[a, b, middle]]
    return sorted(colliders, key=lambda triple: skeleton.weakest[triple[0], triple[2]])


def _orient(adjacent: np.ndarray, colliders: list[Triple], knowledge: Knowledge) -> np.ndarray:
    """Follow the knowledge, then each collider that contradicts nothing so far."""
    reach = knowledge.before | np.eye(len(adjacent), dtype=bool)
    arrows = knowledge.before.copy()

    def direct(causes: list[int], effect: int) -> None:
        for cause in causes:
            arrows[cause, effect] = True
            if not reach[cause, effect]:
                reach[reach[:, cause]] |= reach[effect]

    for cause, effect in np.argwhere(adjacent & ~knowledge.allowed.T):
        if not reach[effect, cause]:
            direct([cause], effect)
    for a, middle, b in colliders:
        if not (reach[middle, a] or reach[middle, b]):
            direct([a, b], middle)
    return extend(adjacent, arrows, knowledge.confounded_nodes) & knowledge.allowed

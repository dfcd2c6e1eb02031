"""The shape of a column of numbers, from the means of groups of its sorted values. No single value leaves a site."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from scipy.special import ndtr, ndtri

from fedcm_lightning.tables.people import People

SMALLEST_GROUP = 5
BOUNDARIES = ndtr(np.linspace(-3, 3, 25))  # finer in the tails
KNOT_SCORES = np.linspace(-2.5, 2.5, 11)

Groups = tuple[Sequence[float], Sequence[int]]  # their means, ascending, and their sizes


def grouped(values: np.ndarray, people: People) -> tuple[list[float], list[int], np.ndarray]:
    """The means and sizes of runs of the sorted values, and which of the values no mean rests on.

    Equal values stay together, and alone where they are many. A mean leaves out the few beside such a heap, since it
    would give them away.
    """
    order, apart = values.argsort(kind="stable"), np.zeros(len(values), bool)
    if len(values) < SMALLEST_GROUP or not people.are_enough:
        return [], [], apart
    values, people = values[order], people[order]
    distinct, counts = np.unique(values, return_counts=True)
    ends, cuts = np.append(0, counts.cumsum()), [0]

    def is_group(first: int, last: int) -> bool:
        return ends[last] - ends[first] >= SMALLEST_GROUP and people[ends[first] : ends[last]].are_enough

    heaps = np.flatnonzero(counts >= max(SMALLEST_GROUP, people.fewest, len(values) / 33))
    for cut in sorted({*ends.searchsorted(BOUNDARIES * len(values)), *heaps, *heaps + 1}):
        if is_group(cuts[-1], cut) and is_group(cut, len(distinct)):
            cuts.append(cut)
    means = []
    for first, last in pairwise([*cuts, len(distinct)]):
        run, commonest = slice(ends[first], ends[last]), first + counts[first:last].argmax()
        means.append(float(values[run].sum() / (run.stop - run.start)))
        if people[ends[commonest] : ends[commonest + 1]].count >= max(2, people.fewest):
            others = values[run] != distinct[commonest]
            if not people[run][others].are_enough:
                apart[order[run]], means[-1] = others, float(distinct[commonest])
    return means, np.diff(ends[[*cuts, len(distinct)]]).tolist(), apart


def pooled_ranks(sites: Iterable[Groups]) -> tuple[np.ndarray, np.ndarray]:
    """Every group's mean, ascending, with the share of all sites' values that lie below it."""
    known = [(np.array(means), np.array(sizes)) for means, sizes in sites if len(means)]
    points = np.unique(np.concatenate([np.zeros(0), *(means for means, _ in known)]))
    below = sum(np.interp(points, means, sizes.cumsum() - sizes / 2, 0, sizes.sum()) for means, sizes in known)
    return points, np.asarray(below) / max(1, sum(sizes.sum() for _, sizes in known))


def normal_scores(sites: Iterable[Groups], std: float) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Knots of the map from a long-tailed column to a normal one, and their scores. Other columns need none."""
    points, ranks = pooled_ranks(sites)
    if len(points) < 4:
        return (), ()
    scores = ndtri(ranks)
    lowest, low, middle, high, highest = np.interp([-1.5, -1, 0, 1, 1.5], scores, points) / std
    if high - low > 1.4 and abs(highest + lowest - 2 * middle) < 1:
        return (), ()
    chosen = np.unique(np.abs(scores[:, None] - KNOT_SCORES).argmin(0))
    chosen = chosen[np.r_[True, np.diff(points[chosen]) > 1e-6 * std]]  # float32 must tell them apart
    return (tuple(points[chosen].tolist()), tuple(scores[chosen].tolist())) if len(chosen) > 2 else ((), ())

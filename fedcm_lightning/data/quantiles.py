"""The shape of a column of numbers, from the means of groups of its sorted values. No single value leaves a site."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import ndtr, ndtri

SMALLEST_GROUP = 5
BOUNDARIES = ndtr(np.linspace(-3, 3, 25))  # finer in the tails
KNOT_SCORES = np.linspace(-2.5, 2.5, 11)

Groups = tuple[Sequence[float], Sequence[int]]  # their means, ascending, and their sizes


def grouped(values: np.ndarray, smallest: int = 1) -> tuple[list[float], list[int]]:
    """The means and sizes of runs of the sorted values. Equal values stay together, and alone where they are many."""
    smallest = max(smallest, SMALLEST_GROUP)
    if len(values) < smallest:
        return [], []
    distinct, counts = np.unique(values, return_counts=True)
    ends, sums = np.r_[0, counts.cumsum()], np.r_[0.0, (distinct * counts).cumsum()]
    heaps = np.flatnonzero(counts >= max(smallest, len(values) / 33))
    cuts = [0]
    for cut in np.unique(np.r_[np.searchsorted(ends, BOUNDARIES * len(values)), heaps, heaps + 1]):
        if min(ends[cut] - ends[cuts[-1]], len(values) - ends[cut]) >= smallest:
            cuts.append(cut)
    cuts.append(len(distinct))
    sizes = np.diff(ends[cuts])
    means = np.where(np.diff(cuts) == 1, distinct[cuts[:-1]], np.diff(sums[cuts]) / sizes)
    return means.tolist(), sizes.tolist()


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

"""Telling levels from quantities by how often each number occurs.

Every function takes a column's sorted distinct `values` and their `counts`.
"""

import numpy as np
from scipy import special

from fedcm_lightning.tables.limits import MAX_LEVELS

_FEW_WHOLE = 20
_FEW_FRACTIONAL = 8
_WIDEST_GAP = 12  # times the mean gap between values; random codes almost never leave a wider one
_WIDEST_START = 8  # likewise, below the first value
_SHAPE_P_VALUE = 1e-3
_UNEXPLAINED = 0.8  # among hundreds of codes, a faint trend is significant now and then


def has_few_levels(values: np.ndarray, counts: np.ndarray, unseen: int = 0) -> bool:
    """Whether these and some `unseen` numbers are a handful of levels: small whole ones, or ones that mostly recur."""
    whole = _are_whole(values)
    if len(values) + unseen > (_FEW_WHOLE if whole else _FEW_FRACTIONAL):
        return False
    recur = 2 * (counts == 1).sum() < len(values) and counts.mean() >= 2
    return bool(recur or (whole and np.abs(values).max() <= _FEW_WHOLE))


def may_be_codes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the numbers could be one site's draws from codes that run from 0 or 1 without a hole."""
    if not _are_whole(values) or values[0] < 0 or values[-1] > MAX_LEVELS:
        return False
    gaps = np.diff(values) if len(values) > 1 else np.ones(1)
    dense = len(values) >= min(counts.sum() / 2, values[-1] / 10)
    return bool(dense and values[0] <= _WIDEST_START * gaps.mean() and gaps.max() <= _WIDEST_GAP * gaps.mean())


def are_codes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether pooled numbers are category codes: they start near 0, fill their range, recur, and have no shape."""
    if not may_be_codes(values, counts):
        return False
    fills = len(values) >= values[-1] / 3 and values[0] <= max(3, values[-1] / 20)
    return bool(fills and counts.sum() >= 3 * len(values) and not has_shape(values, counts))


def has_tail(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the numbers run on without a hole, or with a shape, and grow rare towards their end."""
    if values.tolist() == [0, 1, 2]:  # a count of rare events falls off steeply
        return bool((counts[1:] < counts[:-1] / 2).all())
    if len(values) < 4 or not may_be_codes(values, counts) or counts[-1] >= counts.max() / 2:
        return False
    return bool((np.diff(values) == 1).all()) or has_shape(values, counts)


def has_shape(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether how often a whole number occurs depends on its size or its roundness.

    Relabelling codes changes nothing, so their counts are exchangeable. A quantity has a hump, a tail, or heaps at
    multiples of five. This is the F test of the counts' ranks on a quartic in the value and on that heaping.
    """
    grid = np.arange(values[0], values[-1] + 1)
    histogram = np.zeros(len(grid))
    histogram[(values - values[0]).astype(int)] = counts
    if any(_is_heaped(histogram, grid % step == 0) for step in (5, 10)):
        return True
    ordered = np.sort(histogram)
    ranks = (np.searchsorted(ordered, histogram, "left") + np.searchsorted(ordered, histogram, "right")) / 2
    design = np.column_stack([np.vander(np.linspace(-1, 1, len(grid)), 5), grid % 5 == 0])
    terms, spare = design.shape[1] - 1, len(grid) - design.shape[1]
    if spare < 1 or ranks.var() == 0:
        return False
    unexplained = (ranks - design @ np.linalg.lstsq(design, ranks, rcond=None)[0]).var() / ranks.var()
    return bool(unexplained < _UNEXPLAINED and special.betainc(spare / 2, terms / 2, unexplained) < _SHAPE_P_VALUE)


def _is_heaped(histogram: np.ndarray, is_round: np.ndarray) -> bool:
    """Whether more round numbers outdo every other number than a random ranking would allow."""
    places = np.arange((histogram[is_round] > histogram[~is_round].max(initial=0)).sum())
    return bool(np.prod((is_round.sum() - places) / (len(histogram) - places)) < _SHAPE_P_VALUE)


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())

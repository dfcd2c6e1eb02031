"""Heaps at a number such as -1 or 99, which may be a value or stand for a missing cell."""

import re
from collections.abc import Iterator

import numpy as np

from fedcm_lightning.tables.columns import Extents, Parts
from fedcm_lightning.tables.labels import as_level, listing

_CODE = re.compile(r"-?(9+[678]?|(7{2,}|8{2,}))(\.9+)?")
_SMALL_CODES = (7, 8, *range(-9, 0))  # of surveys: refused, doesn't know, not asked
SMALLEST_HEAP = 0.005  # of a site's values, and of all the sites'
_CLEAR_HEAP = 0.02  # of a site's values, which is enough by itself
_MOST_NEAR = 0.05  # of the other values, which may lie beside a heap in their tail
_ABRUPT = 8  # values that a smooth tail would have had one step further out; none has a chance of 1 in 3,000


def is_code(value: float) -> bool:
    return bool(_CODE.fullmatch(f"{value:.12g}"))


def sentinels(values: np.ndarray) -> list[float]:
    """The codes at which the values heap, outside the others.

    >>> sentinels(np.r_[np.arange(20.0, 95.0), [-1] * 9, [99] * 40]), sentinels(np.arange(700.0) % 7 - 3)
    ([-1.0, 99.0], [])
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3:
        return []
    coded = np.zeros(len(distinct), bool)
    coded[counts > 1] = [is_code(each) or each in _SMALL_CODES for each in distinct[counts > 1]]
    heaped = _above(distinct, counts, coded) | _above(-distinct[::-1], counts[::-1], coded[::-1])[::-1]
    return distinct[heaped | _only_negatives(distinct, counts, coded)].tolist()


def _above(distinct: np.ndarray, counts: np.ndarray, coded: np.ndarray) -> np.ndarray:
    """The codes from some value up, where the other values are few or none."""
    median = distinct[counts.cumsum().searchsorted(counts.sum() / 2)]
    for start in distinct[coded & (distinct > median)]:
        heap = coded & (distinct >= start)
        below = ~heap & (distinct < start)
        if below.sum() < 2 or not any(is_code(each) or each == 1 for each in np.abs(distinct[heap])):
            continue
        steps, size = np.diff(distinct[below][-4:]), counts[heap].mean()
        is_scale = (steps == 1).all()
        # In a thin tail, a whole number or two may be absent by chance.
        absent = _ABRUPT / counts[below][-4:].mean() if abs(start) >= 10 else 0
        step = max(1.5, absent) if is_scale else 3.5 * steps.max()
        reach = max(step, (start - median) / 5)
        beside, near = (counts[~heap & (distinct > start - each)].sum() for each in (step, reach))
        in_tail = not (is_scale and abs(start) < 10) and near <= min(size / 3 - 1, _MOST_NEAR * counts[~heap].sum())
        # Where every value recurs, as a ward's does for its patients, the last one is no heap.
        stands_out = is_scale or counts[heap].max() >= 2 * np.median(counts[below][-5:])
        if stands_out and (in_tail or not beside):
            return heap
    return np.zeros(len(distinct), bool)


def _only_negatives(distinct: np.ndarray, counts: np.ndarray, coded: np.ndarray) -> np.ndarray:
    """The negative values, where they are codes and no tail of the others."""
    negative = distinct < 0
    heap, rest = negative & coded, distinct[~negative]
    if not heap.any() or len(rest) < 2 or counts[negative & ~coded].sum() > counts[heap].sum() / 20:
        return heap & False
    if distinct.tolist() == [-1, 0, 1]:  # as a scale, its ends are about as common as each other
        return heap & (counts[0] + 2 * np.sqrt(counts[0] + counts[2]) < 0.7 * counts[1:].min())
    if rest[-1] <= -distinct[heap][0] <= 3:
        return heap & False
    if rest[0] - distinct[heap][-1] > np.diff(rest[:4]).min():
        return heap & (counts[heap].mean() >= min(4, 1 + heap.sum()))
    if rest[-1] < -distinct[heap][0] * (2 if heap.sum() == 1 else 1.5):
        return heap & False
    count = dict(zip(distinct.tolist(), counts.tolist(), strict=True))

    def ends_abruptly(value: float) -> bool:
        """A normal tail falls ever faster, by a constant factor."""
        here, inner, next_inner = (count.get(value + step, 0) + 0.5 for step in range(3))
        fall = min(1.0, here / inner) * min(1.0, here * next_inner / inner**2)
        return here * fall >= _ABRUPT + 4 * count.get(value - 1, 0)

    is_scale = heap.sum() > 1 and rest[-1] < -10 * distinct[heap][0] and (np.diff(distinct[heap]) == 1).all()
    return heap & (-1 in count and not is_scale and any(map(ends_abruptly, distinct[heap])))


def heap_ambiguities(name: str, parts: Parts, sites: Extents) -> Iterator[str]:
    """Where each site has too few such cells to tell their value, many sites must have some."""
    heaped = {site: part for site, part in parts.items() if part.heaped}
    clear = {site for site, part in heaped.items() if part.heaped >= _CLEAR_HEAP * part.observed}
    if not clear and sum(p.heaped for p in heaped.values()) < SMALLEST_HEAP * sum(p.observed for p in parts.values()):
        return  # among many sites and columns, some tail looks like a small heap by chance
    tails = [each for site, part in parts.items() if site not in heaped for each in part.means]
    told = {
        site: [code for code in part.sentinels if not any(each / code > 1 for each in tails)]
        for site, part in heaped.items()
    }
    if codes := sorted({as_level(code) for each in told.values() for code in each}):
        where = [site for site in told if told[site]]
        yield (
            f"has a heap at {listing(codes)}, outside its other values, at {listing(where)}. If that "
            f"stands for a missing cell, set dataset.missing_in={{{name}:[{','.join(map(str, codes))}]}}."
        )
    few = [
        site for site, part in heaped.items() if not part.sentinels and part.heaped >= _CLEAR_HEAP * sites[site].rows
    ]
    if not codes and len(few) >= max(3, len(parts) / 4):
        yield (
            f"has a number such as -1 or 99, outside its other values, at {listing(few)}. If that stands for a missing "
            "cell, list it in dataset.missing_in."
        )

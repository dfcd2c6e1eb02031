"""Wild values, codes for a missing cell, and repeated rows. Each site screens its own table."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedcm_lightning.tables.declared import Types, declared_type
from fedcm_lightning.tables.sentinels import SMALLEST_HEAP, is_code, sentinels

FEWEST_VALUES = 12
MOST_CODED, MOST_WILD = 0.5, 0.005  # of a column's values
FEWEST_REPEATS = 0.04  # of a site's rows; fewer narrow an interval by less than that


@dataclass(frozen=True)
class Wild:
    """What lies outside a column's other values. Of the values only the `codes` and `sentinels` may be told."""

    cells: int  # that are taken as missing
    codes: list[float] = field(default_factory=list)
    extreme: int = 0  # cells that are as far out, and are kept
    heaped: int = 0  # cells at the `sentinels`, which are kept too
    sentinels: list[float] = field(default_factory=list)


def without_wild_values(
    table: pd.DataFrame, types: Types, outcomes: Collection[str] | None = ()
) -> tuple[pd.DataFrame, dict[str, Wild]]:
    """The table with them blanked, and what was found. A column whose type is declared is taken as it stands.

    A few large values may be most of an effect, so of the `outcomes` only plain codes are blanked. None is all.
    """
    blanked, found = {}, {}
    for name, cells in table.items():
        if cells.dtype.kind not in "iuf" or (declared := declared_type(str(name), types)).discrete:
            continue
        values = cells.dropna().to_numpy(np.float64)
        if np.isinf(values).any():
            continue
        far = wild_values(values)
        others = values[~np.isin(values, far)]
        is_outcome = outcomes is None or name in outcomes
        wild = far[:0] if declared.type else _mistakes(far, values, others) if is_outcome else far
        extreme = far[:0] if declared.type else np.setdiff1d(far, wild)
        heaps = sentinels(others if declared.type else values[~np.isin(values, wild)])
        heaps = [each for each in heaps if each not in (declared.low, declared.high)]
        dropped, kept, heaped = (int(np.isin(values, each).sum()) for each in (wild, extreme, heaps))
        heaps, heaped = (heaps, heaped) if heaped >= SMALLEST_HEAP * len(values) else ([], 0)
        if dropped:
            blanked[str(name)] = cells.mask(cells.isin(wild))
        if dropped or kept or heaped:
            found[str(name)] = Wild(dropped, [*filter(is_code, wild.tolist())], kept, heaped, heaps)
    return table.assign(**blanked), found


def _mistakes(far: np.ndarray, values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Those of the `far` values that can't be real. A single 97 among stays of a few days can."""
    if np.isin(others, (0, 1)).all() or np.isin(others, (1, 2)).all():
        return far
    recurs = np.array([(values == each).sum() > 1 and each > 9 for each in far], bool)
    return far[np.array([*map(is_code, far)], bool) & (recurs | (far < 0) | (far > 900))]


def wild_values(values: np.ndarray) -> np.ndarray:
    """The distinct values that lie beyond a gap which the tail of the others doesn't explain.

    >>> wild_values(np.r_[np.arange(20.0, 80.0), 9999, -99]).tolist()
    [-99.0, 9999.0]
    """
    kept = np.sort(values)
    while len(kept) >= FEWEST_VALUES:
        above, below = _beyond_a_gap(kept), _beyond_a_gap(-kept[::-1])
        if not above and not below:
            break
        kept = kept[below : len(kept) - above]
    return np.setdiff1d(values, kept) if len(kept) < len(values) else kept[:0]


def _beyond_a_gap(ascending: np.ndarray) -> int:
    """How many of the highest values are wild."""
    size = len(ascending)
    floor = ascending[int(size * MOST_WILD) + 1]  # the other end may have wild values too
    gaps = np.diff(ascending)
    for last in np.flatnonzero((gaps > ascending[:-1] - floor) & (np.arange(size - 1) >= size * (1 - MOST_CODED) - 1)):
        bulk, beyond = ascending[: last + 1], ascending[last + 1 :]
        distinct = np.unique(bulk)
        if len(distinct) < 2:
            continue
        span = bulk[-1] - min(floor, distinct[-2])
        lower, middle, upper = np.quantile(bulk, [0.25, 0.5, 0.75])
        top = np.arcsinh((np.r_[bulk[-11:], beyond[0]] - middle) / ((upper - lower) or span))[::-1]
        jump, spacings = top[0] - top[1], -np.diff(top[1:])
        tail = np.mean(spacings * np.arange(1, len(spacings) + 1))  # Hill's estimate: what the top gap would be
        apart = 3 if len(distinct) > 9 else 10  # a rare count may well skip a few values
        if all(map(is_code, np.unique(beyond))):
            if gaps[last] > span and (len(beyond) > len(np.unique(beyond)) or jump > 3 * tail):
                return len(beyond)
        elif len(beyond) <= max(2, MOST_WILD * size) and jump > 12 * tail and gaps[last] > apart * span:
            return len(beyond)
    return 0


def repeated_rows(table: pd.DataFrame) -> int:
    """The rows that repeat another although their values are too varied to do so by chance; zero if they are few."""
    again = table.duplicated().to_numpy()
    if again.sum() < (fewest := max(3, FEWEST_REPEATS * len(table))) or (distinct := (~again).sum()) < FEWEST_VALUES:
        return 0

    def others_alike(cells: pd.Series) -> np.ndarray:
        """For a value that one row has, Good and Turing's estimate: days that tie elsewhere may tie here too."""
        codes = cells.factorize()[0] + 1
        counts = np.bincount(codes[~again], minlength=codes.max() + 1)
        lone = max(1e-3, 2 * (counts == 2).sum() / max(1, (counts == 1).sum()))
        return np.where(counts > 1, counts - 1, min(1.0, lone))[codes[again]]

    chance = distinct * np.prod([others_alike(cells) / distinct for _, cells in table.items()], axis=0)
    repeats = int((chance < 0.005).sum())
    return repeats if repeats >= fewest else 0

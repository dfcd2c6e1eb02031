"""A site's columns as numbers, and the terms that stand for each in a summary."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from math import factorial, sqrt
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.polynomial.hermite_e import hermevander
from pandas.api.types import infer_dtype
from scipy.special import ndtri

from anchored.errors import DiscoveryError, listed

MOST_TERMS = 9  # of one number: its value, its normal score, that score's square, and cosines of its rank
FEW_VALUES = 10
HERMITE_ORDERS = 8

_MOST_LEVELS = 40
_FINE = 50  # With this many values, none of them common, ties lose nothing.
_NUMERIC = {"floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"}
_LABELS = {"string", "categorical", "mixed", "mixed-integer"}
_WILD = 7  # in standard deviations of a normal distribution with the column's tail
_WILD_THROUGHOUT = 5  # the same, for the root mean square over the columns
_MOST_WILD = 0.02  # as a share of the rows; more are a heavy tail
_FEWEST_FOR_TAILS = 30


@dataclass(frozen=True, eq=False)
class SiteColumn:
    """Numbers, or places in `levels`; NaN is a missing cell. A place past the last level is a withheld label."""

    name: Hashable
    cells: np.ndarray
    levels: tuple[str, ...] | None = None
    most_terms: int = MOST_TERMS

    @cached_property
    def observed(self) -> np.ndarray:
        return ~np.isnan(self.cells)

    @cached_property
    def tally(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct values, which of them each observed cell holds, and their counts."""
        return np.unique(self.cells[self.observed], return_inverse=True, return_counts=True)

    @property
    def kind(self) -> str:
        distinct = len(self.tally[0])
        if self.levels is not None:
            return "label"
        few = distinct <= min(FEW_VALUES, self.observed.sum() // 3)
        return "continuous" if not few else "binary" if distinct <= 2 else "ordinal"

    def rows(self, kept: np.ndarray) -> "SiteColumn":
        return self if kept.all() else replace(self, cells=self.cells[kept])

    def linear_terms(self) -> np.ndarray:
        """The value, or one indicator for each level: (rows, terms)."""
        if self.levels is None:
            return self.cells[:, None]
        return np.where(self.observed[:, None], self.cells[:, None] == np.arange(len(self.levels)), np.nan)

    def terms(self, most: int) -> np.ndarray:
        """The linear terms, the normal score, and for a number its first few basis functions: (rows, terms)."""
        functions = [self._scores] if len(self.levels or ()) <= 2 else []
        if self.levels is None and len(self._scores) > 2:
            cosine = np.cos(np.pi * (self.quantiles[1:] + self.quantiles[:-1]) / 2)
            cosines = [np.ones_like(cosine), cosine]
            while len(cosines) < most - 2:
                cosines.append(2 * cosine * cosines[-1] - cosines[-2])
            functions += [self._scores**2, *cosines[1:]]
        functions = functions[: min(most, self.most_terms) - 1]
        which = np.full(len(self.cells), -1)
        which[self.observed] = self.tally[1]
        return np.vstack([self.linear_terms().T, *(np.append(each, np.nan)[which] for each in functions)]).T

    def hermite(self) -> list[float]:
        """The normal score's coefficients on the first Hermite polynomials of the Gaussian variable behind it."""
        cuts, jumps = self._cuts[1:-1], np.diff(self._scores)
        if len(cuts) > _FINE and self.tally[2].max() < len(self.cells) / _FINE:
            return [1.0] + [0.0] * (HERMITE_ORDERS - 1)
        sums = (jumps * np.exp(-(cuts**2) / 2) / np.sqrt(2 * np.pi)) @ hermevander(cuts, HERMITE_ORDERS - 1)
        return [float(each / sqrt(factorial(order))) for order, each in enumerate(sums, start=1)]

    @cached_property
    def quantiles(self) -> np.ndarray:
        """The share of the cells below each value, and then 1."""
        return np.append(0, np.cumsum(self.tally[2])) / self.observed.sum()

    @cached_property
    def _cuts(self) -> np.ndarray:
        return np.asarray(ndtri(self.quantiles))

    @cached_property
    def _scores(self) -> np.ndarray:
        """For each value, a standard normal's mean over the quantiles that it spans."""
        return -np.diff(np.exp(-(self._cuts**2) / 2)) / np.sqrt(2 * np.pi) / np.diff(self.quantiles)


def read_columns(table: pd.DataFrame, site: str) -> list[SiteColumn]:
    """Numbers stay numbers, an ordered categorical becomes its codes, and text or another categorical is labels."""
    return [_column(name, cells, site) for name, cells in table.items()]


def wild_rows(columns: list[SiteColumn], fewest: int) -> np.ndarray:
    """The rare rows that lie far beyond their columns' tails. If there are any, the `fewest` farthest count as such."""
    farthest, squares, counted = np.zeros(len(columns[0].cells)), np.zeros(len(columns[0].cells)), 0
    for column in columns:
        values, _, counts = column.tally
        if column.levels is None and counts.sum() >= _FEWEST_FOR_TAILS and len(values) > 2:
            tail = max(0.01, 3.5 / counts.sum())
            low, centre, high = values[np.searchsorted(column.quantiles[1:], [tail, 0.5, 1 - tail])]
            if spread := max(high - centre, centre - low) / -ndtri(tail):
                distance = np.nan_to_num(np.abs(column.cells - centre) / spread)
                farthest, squares, counted = np.maximum(farthest, distance), squares + distance**2, counted + 1
    farthest = np.maximum(farthest / _WILD, np.sqrt(squares / max(counted, 3)) / _WILD_THROUGHOUT)
    wild = farthest > 1
    if not 0 < wild.sum() <= max(_MOST_WILD * len(wild), 2):
        return np.zeros_like(wild)
    wild[np.argsort(-farthest, kind="stable")[:fewest]] = True
    return wild


def _column(name: Hashable, cells: pd.Series, site: str) -> SiteColumn:
    kind = infer_dtype(cells)
    if kind == "categorical" and cells.cat.ordered:
        return SiteColumn(name, np.where(cells.isna(), np.nan, cells.cat.codes))
    if cells.isna().all():
        return SiteColumn(name, np.full(len(cells), np.nan))
    if kind in _NUMERIC:
        numbers = cells.to_numpy(dtype=float, na_value=np.nan)
        if np.isinf(numbers).any():
            raise DiscoveryError(f'{site} has infinite cells in "{name}". Correct them, or mark them as missing.')
        return SiteColumn(name, numbers)
    if kind not in _LABELS:
        raise DiscoveryError(
            f'{site} has dates or other objects in "{name}". Convert them to numbers or labels, or leave them out.'
        )
    codes, values = pd.factorize(cells)
    levels, places = np.unique([_label(value) for value in values], return_inverse=True)
    if len(levels) > _MOST_LEVELS:
        raise DiscoveryError(
            f"{site} has {len(levels)} different labels in {listed([name])}, and discovery takes {_MOST_LEVELS}. "
            "If they are numbers, convert them; otherwise group them or leave the column out."
        )
    return SiteColumn(name, np.where(codes < 0, np.nan, places[codes]), tuple(levels.tolist()))


def _label(value: Any) -> str:
    """1 and 1.0 are one label, since a missing cell turns a site's whole numbers into floats."""
    return str(int(float(value))) if isinstance(value, Real) and float(value).is_integer() else str(value)

"""Rows that depend on their neighbours, as in a time series, and so are worth fewer independent ones."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import pandas as pd
from scipy.fft import irfft, next_fast_len, rfft

from anchored.columns import MOST_TERMS, SiteColumn

MATERIAL = 1.3  # With this inflation, chance gives a pair of 1,000 rows an edge about once in 1,000 tables.

_FEWEST_ROWS = 30
_CLEAR = 3.5  # standard errors of an autocorrelation
_MOST_KEYS = 3
_MOST_RESTARTS, _ROWS_PER_RESTART = 10, 50  # of a sorted column, as where sorted files were joined
_FOLLOWS, _STRAYS = 0.95, 0.7  # correlations of a column's rank with the row's place


class Autocorrelation(TypedDict):
    """How many times the neighbours inflate the variance of a correlation, at worst, and in which columns."""

    inflation: float
    columns: list[Any]


def autocorrelation_of(columns: Sequence[SiteColumn]) -> Autocorrelation | None:
    """None where the order of the rows is harmless, or is explained by the columns that they are sorted by."""
    if len(columns[0].cells) < _FEWEST_ROWS:
        return None
    keys = [*dict.fromkeys([*_sort_keys(columns), *_rough_key(columns)])]
    others = [column for column in columns if column not in keys]
    if len(others) < 2 or (inflations := _inflations(others, keys, MOST_TERMS)).max() < MATERIAL:
        return None
    named = [column.name for column, each in zip(others, inflations, strict=True) if each >= MATERIAL]
    # Curves of a sorted date take up a series' slow swings, which the search would still see.
    worst = max(inflations.max(), _inflations(others, keys, 2).max())
    return Autocorrelation(inflation=float(f"{worst:.2g}"), columns=named)


def _inflations(columns: Sequence[SiteColumn], keys: Sequence[SiteColumn], terms: int) -> np.ndarray:
    """For each column, the largest 1 + 2 sum_k r_a(k) r_b(k) with another (Bartlett, 1935), given the keys' terms."""
    blocks = [each.linear_terms() if each.levels else each.terms(2)[:, -1:] for each in columns]
    owners = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    series = np.vstack([np.nan_to_num(block - np.nanmean(block, axis=0)).T for block in blocks])  # (terms, rows)
    if keys:
        parts = [part for key in keys for part in (key.terms(terms), key.observed, ~key.observed)]
        design = np.nan_to_num(np.column_stack(parts))
        design /= np.maximum(np.abs(design).max(axis=0), 1e-300)
        series -= series @ np.linalg.pinv(design, 1e-8).T @ design.T
    lagged = np.array([_clear_autocorrelations(each) for each in series])
    pairs = 1 + 2 * (lagged @ lagged.T) * (owners[:, None] != owners)
    return np.array([pairs[owners == at].max() for at in range(len(columns))])


def _clear_autocorrelations(series: np.ndarray) -> np.ndarray:
    """From lag 1 on, with 0 for those within chance. All are 0 if they rest on a few large values."""
    lags, length = len(series) // 3, next_fast_len(4 * len(series) // 3, real=True)
    products, squares = irfft(np.abs(rfft([series, series**2], length)) ** 2, length)[:, :lags]
    lagged = products[1:] / max(products[0], 1e-6)
    clear = np.abs(lagged) > _CLEAR / np.sqrt(len(series))
    return np.asarray(lagged * clear * (products[1:] ** 2 > _CLEAR**2 * squares[1:])[clear].any())


def _sort_keys(columns: Sequence[SiteColumn]) -> list[SiteColumn]:
    """The column that the rows are sorted by, then the one that sorts its ties, and so on."""
    rows, keys = len(columns[0].cells), list[SiteColumn]()
    groups = np.zeros(rows, dtype=int)
    while len(keys) < _MOST_KEYS and groups[-1] < rows / 2:
        if not (sorting := [column for column in columns if _is_sorted(column, groups)]):
            break
        keys.append(key := min(sorting, key=lambda column: len(column.tally[0])))
        groups = groups + np.append(0, np.abs(np.diff(key.cells)) > 0).cumsum()
    return keys


def _rough_key(columns: Sequence[SiteColumn]) -> list[SiteColumn]:
    """A column that nearly sorts the rows, as age does those in order of birth. Not if others share its trend."""
    varied = [each for each in columns if each.levels is None and len(each.tally[0]) > 1]
    trends = [abs(np.corrcoef(each.quantiles[each.tally[1]], np.flatnonzero(each.observed))[0, 1]) for each in varied]
    alone = sum(trend > _STRAYS for trend in trends) == 1
    return [each for each, trend in zip(varied, trends, strict=True) if alone and trend > _FOLLOWS]


def _is_sorted(column: SiteColumn, groups: np.ndarray) -> bool:
    cells = column.cells[column.observed]
    steps = np.diff(pd.factorize(cells)[0] if column.levels else cells)[np.diff(groups[column.observed]) == 0]
    restarts, onward = sorted([(steps < 0).sum(), (steps > 0).sum()])
    # A rare value also gives few steps back, but one for each of its rows.
    uncommon = len(cells) - column.tally[2].max()
    return bool(onward and restarts <= min(_MOST_RESTARTS, uncommon // _ROWS_PER_RESTART))

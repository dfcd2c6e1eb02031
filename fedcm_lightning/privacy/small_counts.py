"""Summaries in which no label, count, flag or moment rests on fewer rows than a site's `smallest` count."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from fedcm_lightning.data import Discrete, SiteSummary, agree, summarise
from fedcm_lightning.data.declared import Types, declared_type
from fedcm_lightning.data.labels import listing
from fedcm_lightning.data.summary import ColumnSummary
from fedcm_lightning.errors import PolicyError

MOST_HIDDEN = 0.05  # of a column's cells, which may be taken as missing because their labels are rare


def guarded_summary(table: pd.DataFrame, types: Types, smallest: int) -> SiteSummary:
    """Counts are rounded to multiples of `smallest`, so that no small one can be had by subtracting the others."""
    _require(len(table) >= smallest, "the table has fewer rows than that", smallest)
    columns = {str(name): _guarded(cells.to_frame(), types, smallest) for name, cells in table.items()}
    return SiteSummary(len(table), columns)


def require_wide_covariances(table: pd.DataFrame, smallest: int) -> None:
    """Cross-products give away the few rows in which a column varies, and the four counts of two binary columns."""
    varies = table.ne(table.mode().iloc[0])
    _require(len(table) >= smallest + table.shape[1], "the table has too few rows for its covariances", smallest)
    narrow = varies.columns[_is_small(varies.sum(), smallest)]
    _require(narrow.empty, f"{listing(narrow)} varies in fewer rows than that", smallest)
    binary = varies.loc[:, table.nunique() == 2]
    sides = pd.concat([binary, ~binary], axis=1).astype(float)
    rare = sides.columns[_is_small(sides.T.to_numpy() @ sides.to_numpy(), smallest).any(axis=0)].unique()
    _require(rare.empty, f"a combination of {listing(rare)} occurs in fewer rows than that", smallest)


def _guarded(column: pd.DataFrame, types: Types, smallest: int) -> ColumnSummary:
    (name,) = column
    cells, exact = column[name].dropna(), summarise(column, types)
    if cells.empty:
        return exact.columns[name]
    if exact.columns[name].levels and isinstance(agree({"": exact}, [name], types)[name], Discrete):
        kept, usable = _in_whole_groups(cells, smallest, labels_are_public=bool(declared_type(name, types).levels))
        _require(len(kept) > 0, f'no level of "{name}" has that many rows', smallest)
        summary = summarise(kept.to_frame(), types).columns[name]
    else:
        kept, usable = _without_small_groups(cells.astype(float), smallest), len(cells)
        _require(len(kept) >= smallest, f'"{name}" has too few values', smallest)
        summary = replace(summarise(kept.to_frame(), types).columns[name], levels=[], counts=[])
    observed = max(smallest, len(column) - _round_up(len(column) - usable, smallest))
    if usable < len(column):
        observed = min(observed, len(column) - 1)  # training has to know that there are gaps
    zeros = min(summary.zeros, observed) // smallest * smallest
    return replace(summary, observed=observed, zeros=zeros, beside_zero=_round_up(summary.beside_zero, smallest))


def _in_whole_groups(cells: pd.Series, smallest: int, labels_are_public: bool) -> tuple[pd.Series, int]:
    """A multiple of `smallest` cells of each level, and how many cells have a label that the others will know."""
    groups = cells.groupby(cells.astype(object), sort=False)
    sizes = groups.transform("size")
    usable = len(cells) if labels_are_public else int((sizes >= smallest).sum())
    _require(
        len(cells) - usable <= max(smallest - 1, MOST_HIDDEN * len(cells)),
        f'too many cells of "{cells.name}" have labels that are rarer than that. Group them, or list all its levels '
        "in dataset.types",
        smallest,
    )
    kept = cells[groups.cumcount() < sizes // smallest * smallest]
    return kept.cat.remove_unused_categories() if isinstance(kept.dtype, pd.CategoricalDtype) else kept, usable


def _without_small_groups(values: pd.Series, smallest: int) -> pd.Series:
    """Leaves out the few numbers that alone would set a flag, or would alone make up the variance."""
    while len(values):
        groups = [values < 0, values > 1, values % 1 > 0, values == 0, values != values.mode().iloc[0]]
        small = next((group for group in groups if _is_small(group.sum(), smallest)), None)
        if small is None:
            break
        values = values[~small]
    return values


def _is_small(counts: np.ndarray, smallest: int) -> np.ndarray:
    return (counts > 0) & (counts < smallest)


def _round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step


def _require(holds: bool, otherwise: str, smallest: int) -> None:
    if not holds:
        raise PolicyError(f"its smallest count is {smallest}, and {otherwise}")

"""Summaries in which no label, count, flag or moment rests on fewer rows than a site's `smallest` count."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedcm_lightning.data import SiteSummary, agree, summarise
from fedcm_lightning.data.declared import Types, declared_type
from fedcm_lightning.data.summary import ColumnSummary
from fedcm_lightning.data.types.date import Date, days
from fedcm_lightning.errors import PolicyError

MOST_HIDDEN = 0.05  # of a column's cells, which may be taken as missing because their labels are rare


def guarded_summary(table: pd.DataFrame, types: Types, smallest: int) -> SiteSummary:
    """The same as `summarise` for each column that has no small group, apart from the counts of a quantity's values."""
    _require(len(table) >= smallest, "the table has fewer rows than that", smallest)
    columns = {str(name): _guarded(table[[name]], types, smallest) for name in table}
    return SiteSummary(len(table), columns)


def require_rows_for_covariances(table: pd.DataFrame, smallest: int) -> None:
    """With hardly more rows than columns, the cross-products come close to giving the rows."""
    _require(len(table) >= smallest + table.shape[1], "the table has too few rows for its covariances", smallest)


def _guarded(column: pd.DataFrame, types: Types, smallest: int) -> ColumnSummary:
    (name,), rows = column, len(column)
    cells, exact = column[name].dropna(), summarise(column, types)
    if cells.empty:
        return exact.columns[name]
    if (kind := exact.columns[name].type) in Date.declared_as:
        return replace(_guarded(days(column[name]).to_frame(), {name: "continuous"}, smallest), type=kind)
    if exact.columns[name].type:  # its `ColumnType` sends nothing about single rows
        _require(len(cells) >= smallest, f'"{name}" has too few values', smallest)
        return replace(exact.columns[name], observed=rows - _at_least(rows - len(cells), smallest))
    if exact.columns[name].levels and agree({"": exact}, [name], types)[name].levels:
        kept, usable = _in_large_groups(cells, rows, smallest, bool(declared_type(name, types).levels))
        summary = summarise(kept.to_frame(), types).columns[name]
    else:
        kept, usable = _without_small_groups(cells.astype(float), smallest), len(cells)
        _require(len(kept) >= smallest, f'"{name}" has too few values', smallest)
        summary = replace(summarise(kept.to_frame(), types).columns[name], levels=[], counts=[])
        summary = replace(summary, unit=exact.columns[name].unit)
    observed = rows - _at_least(rows - usable, smallest)  # training has to know that there are gaps, not how few
    _require(observed >= smallest, f'"{name}" has too few values', smallest)
    zeros = summary.zeros if observed - summary.zeros >= smallest else observed if summary.mean == 0 else 0
    return replace(summary, observed=observed, zeros=zeros, beside_zero=_at_least(summary.beside_zero, smallest))


def _in_large_groups(cells: pd.Series, rows: int, smallest: int, labels_are_public: bool) -> tuple[pd.Series, int]:
    """The cells to summarise, and how many have a label that the other sites will know.

    Where a count is too small to send, the others are rounded down, or it could be had by subtracting them.
    """
    groups = cells.groupby(cells.astype(object), sort=False)
    sizes = groups.transform("size")
    common = int((sizes >= smallest).sum())
    _require(common > 0, f'no level of "{cells.name}" has that many rows', smallest)
    _require(
        labels_are_public or len(cells) - common <= max(smallest - 1, MOST_HIDDEN * len(cells)),
        f'too many cells of "{cells.name}" have labels that are rarer than that. Group them, or list all its levels '
        "in dataset.types",
        smallest,
    )
    step = smallest if common < len(cells) or 0 < rows - len(cells) < smallest else 1
    kept = cells[groups.cumcount() < sizes // step * step]
    if isinstance(kept.dtype, pd.CategoricalDtype):
        kept = kept.cat.remove_unused_categories()
    return kept, len(cells) if labels_are_public else common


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


def _at_least(count: int, smallest: int) -> int:
    return count and max(count, smallest)


def _require(holds: bool, otherwise: str, smallest: int) -> None:
    if not holds:
        raise PolicyError(f"its smallest count is {smallest}, and {otherwise}")

"""Coarsening a site's columns until none of their sums and cross-products rests on a few rows.

The cross-product of two indicators is a cell of their contingency table, and that of two columns which are seldom
observed together, or seldom both away from their commonest values, is a sum over those few rows.
"""

from dataclasses import replace

import numpy as np

from anchored.columns import FEW_VALUES, SiteColumn


def without_small_groups(columns: list[SiteColumn], smallest: int) -> list[SiteColumn]:
    """The columns, some coarsened or left out, such that no two groups of rows share 1 to `smallest` - 1 rows."""
    columns = [_without_rare_values(column, smallest) for column in columns]
    while columns:
        groups = [_groups(column) for column in columns]
        owners = np.repeat(np.arange(len(columns)), [len(each) for each in groups])
        members = np.vstack(groups).astype(np.float32)
        shared = members @ members.T
        offences = ((shared > 0) & (shared < smallest)).sum(axis=1)
        if not offences.any():
            break
        # Coarsening keeps part of a column, so it comes before leaving one out; the rarest group goes first.
        coarser = {at: _coarsened(columns[at]) for at in set(owners[offences > 0].tolist())}
        sizes = np.diag(shared)
        worst = min(
            np.flatnonzero(offences), key=lambda at: (sizes[at] >= smallest, not coarser[owners[at]], sizes[at])
        )
        columns[owners[worst] : owners[worst] + 1] = coarser[owners[worst]]
    return columns


def _is_tabulated(column: SiteColumn) -> bool:
    """Whether the column's terms can single out each of its values."""
    distinct = len(column.tally[0])
    return column.levels is not None or distinct <= 2 or (distinct <= FEW_VALUES and column.most_terms > 1)


def _groups(column: SiteColumn) -> np.ndarray:
    """The sets of rows over which the summary holds a sum: (groups, rows)."""
    values, _, counts = column.tally
    if _is_tabulated(column):
        return column.cells == values[:, None]
    return np.array([column.observed & (column.cells != values[counts.argmax()])])


def _coarsened(column: SiteColumn) -> list[SiteColumn]:
    """The column with its rarest label withheld, or with only its value as a term; nothing if neither is possible."""
    values, _, counts = column.tally
    if not _is_tabulated(column) or len(values) <= 2:
        return []
    if column.levels is None:
        return [replace(column, most_terms=1)]
    rarest = values[np.where(values < len(column.levels), counts, np.inf).argmin()]
    return [_withholding(column, {rarest})]


def _without_rare_values(column: SiteColumn, smallest: int) -> SiteColumn:
    """Rare labels are withheld. Among a few distinct numbers, a rare one becomes the nearest common one."""
    values, which, counts = column.tally
    rare = counts < smallest
    if column.levels is not None:
        return _withholding(column, {*range(len(column.levels))} - {*values[~rare]})
    if len(values) > FEW_VALUES or rare.all():
        return column
    cells, common = column.cells.copy(), values[~rare]
    cells[column.observed] = common[np.abs(values[:, None] - common).argmin(axis=1)][which]
    return replace(column, cells=cells)


def _withholding(column: SiteColumn, places: set[float]) -> SiteColumn:
    levels = column.levels or ()
    kept = [at for at in range(len(levels)) if at not in places]
    recoded = np.full(len(levels) + 1, float(len(kept)))
    recoded[kept] = range(len(kept))
    cells = column.cells.copy()
    cells[column.observed] = recoded[cells[column.observed].astype(int)]
    return replace(column, cells=cells, levels=tuple(levels[at] for at in kept))

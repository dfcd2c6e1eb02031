"""`dataset.counts`: rows that stand for many people.

Folds, and the gate's counts of people, need several pieces of each row. So a site's people are shared out among a
bounded number of equal pieces, each of which weighs as much as the people whom it holds.
"""

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError
from fedcm_lightning.tables.columns import MARK, SIZE, WEIGHT

PIECES = 1500  # of a site, beside the fewest of each row


def people_in(site: str, cells: pd.Series) -> np.ndarray:
    counts = pd.to_numeric(cells, errors="coerce").to_numpy(float)
    if (bad := ~((counts >= 0) & (counts < 1e12) & (counts % 1 == 0))).any() or not counts.any():
        raise DataError(
            f'The counts in "{cells.name}" must be whole numbers from 0 up, and not all 0. At site "{site}", '
            f"{bad.sum() or len(counts):,} rows break that."
        )
    return counts


def in_pieces(table: pd.DataFrame, counts: np.ndarray, folds: int, fewest: int) -> pd.DataFrame:
    """A row's pieces are neighbours, and each fold gets as many of them."""
    wanted = np.maximum(2 * fewest, PIECES * counts / counts.sum())
    pieces = np.minimum(counts, folds * np.ceil(wanted / folds)).astype(int)
    rows = np.repeat(np.arange(len(table)), pieces)
    found, sizes = table.iloc[rows].reset_index(drop=True), counts[rows] / pieces[rows]
    found = found.assign(**{SIZE: sizes, WEIGHT: sizes * found.get(WEIGHT, 1.0)})
    return (
        found.assign(**{MARK: found[MARK] + (found.groupby(rows).cumcount().to_numpy() << 32)})
        if MARK in found
        else found
    )

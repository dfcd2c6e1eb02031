"""Sets of codes, such as a patient's diagnoses. A clean cell holds them in order, between semicolons."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError
from fedcm_lightning.tables.columns import Declared, Parts, Reading
from fedcm_lightning.tables.labels import as_level
from fedcm_lightning.tables.summary import ColumnSummary
from fedcm_lightning.tables.types.wide import Wide

_BETWEEN = re.compile(r"[;,|\n]|['\"]\s+['\"]")


class Codes(Wide):
    declared_as = {"codes": ()}  # noqa: RUF012

    @classmethod
    def declare(cls, kind: str, options: Mapping[str, Any], where: str) -> Declared:
        return Declared(kind, wide=True)

    @classmethod
    def clean(cls, cells: pd.Series, declared: Declared, reading: Reading) -> pd.Series:
        """An empty cell is the empty set. Only the user's own markers make one missing."""
        found = [
            None if reading.is_marked(each) else _joined(each) if reading.is_present(each) else "" for each in cells
        ]
        if (spaced := [each for each in found if each and " " in each]) and not any(
            ";" in (each or "") for each in found
        ):
            words = [each.split() for each in spaced]
            if len(spaced) > len(found) / 4 and all(any(map(str.isdigit, word)) for each in words for word in each):
                raise DataError(f"{reading.where} seems to have spaces between its codes. Put semicolons there.")
        return pd.Series(found, dtype=object)

    @classmethod
    def summarise(cls, cells: pd.Series, declared: Declared) -> ColumnSummary:
        return ColumnSummary(len(cells), type="codes")

    @classmethod
    def agree(cls, name: str, parts: Parts, declared: Declared) -> "Codes":
        return cls(name, "codes")


def exploded(cells: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """For each code in each cell: the cell's position, and the code."""
    sets = [each.split(";") if each else [] for each in cells]
    return np.repeat(np.arange(len(sets)), [*map(len, sets)]), np.array(
        [code for each in sets for code in each], object
    )


def in_groups(rows: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `exploded`, with each code's chapter and category: in ICD and ATC, its first character and its first three.

    >>> in_groups(np.array([7]), np.array(["C50.9"]))[1].tolist()
    ['C...', 'C50...']
    """
    groups = [f"{code[:length]}..." for length in (1, 3) for code in codes]
    return np.tile(rows, 2), np.array(groups, object)


def _joined(cell: Any) -> str:
    """Letter case doesn't tell codes apart.

    >>> _joined("['i10', 'E11']"), _joined([250.0, "I10", "I10"])
    ('E11;I10', '250;I10')
    """
    parts = (
        _BETWEEN.split(cell.strip().strip("[](){}")) if isinstance(cell, str) else cell if np.iterable(cell) else [cell]
    )
    codes = (
        each.strip(" \t\r'\"") if isinstance(each, str) else str(as_level(each)) for each in parts if pd.notna(each)
    )
    return ";".join(sorted({each.upper().replace(";", ",") for each in codes} - {""}))

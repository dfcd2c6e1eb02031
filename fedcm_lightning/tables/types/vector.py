"""Arrays of numbers, such as embeddings. A clean cell holds their bytes as float32."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.tables.columns import Declared, Parts, Reading
from fedcm_lightning.tables.labels import listing, name_key
from fedcm_lightning.tables.limits import MAX_NUMBERS, MAX_WIDTH, enforce
from fedcm_lightning.tables.summary import ColumnSummary
from fedcm_lightning.tables.types.wide import Wide


class Vector(Wide):
    declared_as = {"vector": ("columns",)}  # noqa: RUF012

    @classmethod
    def declare(cls, kind: str, options: Mapping[str, Any], where: str) -> Declared:
        columns = options.get("columns", "*")
        if not isinstance(columns, str | list) or not columns:
            raise ConfigError(f'{where}: columns must be a pattern such as "e*", or a list of names.')
        return Declared(kind, options=options, wide=True)

    @classmethod
    def clean(cls, cells: pd.Series, declared: Declared, reading: Reading) -> pd.Series:
        return packed(
            cells, reading, lambda own: [_numbers(cell, f"{reading.where}, row {row}") for row, cell in own.items()]
        )

    @classmethod
    def summarise(cls, cells: pd.Series, declared: Declared) -> ColumnSummary:
        return ColumnSummary(len(cells), side=len(cells.iloc[0]) // 4, type=declared.type)

    @classmethod
    def agree(cls, name: str, parts: Parts, declared: Declared) -> "Vector":
        named = {site: part.parts.splitlines() for site, part in parts.items() if part.parts}
        common = set.intersection(*({*map(name_key, each)} for each in named.values())) if named else set()
        if odd := {
            site: own for site, each in named.items() if (own := [n for n in each if name_key(n) not in common])
        }:
            told = "; ".join(f"{listing(own)} at {listing([site])}" for site, own in [*odd.items()][:3])
            raise DataError(
                f'The vector "{name}" gathers columns that other sites lack: {told}. '
                "Use dataset.rename, or list its columns."
            )
        widths = {part.side: site for site, part in parts.items()}
        if len(widths) > 1:
            lengths = " but ".join(f"{width:,} at {listing([site])}" for width, site in widths.items())
            raise DataError(f'The vectors of "{name}" have the length {lengths}. Make them with one model.')
        return cls(
            name,
            str(declared.options.get("shown", declared.type)),
            next(iter(widths)),
            "\n".join(next(iter(named.values()), ())),
        )


def packed(
    cells: pd.Series, reading: Reading, read: Callable[[pd.Series], Sequence[np.ndarray] | np.ndarray]
) -> pd.Series:
    """The vectors that `read` gives for the cells that aren't missing. Those that are clean already stay."""
    clean, present = (
        np.array([*map(test, cells)], bool) for test in (lambda cell: isinstance(cell, bytes), reading.is_present)
    )
    found = np.where(clean, cells.to_numpy(object), np.array(None))
    rows = np.flatnonzero(present & ~clean)
    vectors = read(cells.iloc[rows]) if len(rows) else []
    for row, vector in zip(rows, vectors, strict=True):
        where = f"{reading.where}, row {cells.index[row]}"
        if len(vector) != len(vectors[0]):
            raise DataError(
                f"{where} has {len(vector):,} numbers, and row {cells.index[rows[0]]} has {len(vectors[0]):,}."
            )
        if row == rows[0]:
            enforce(len(vector), MAX_WIDTH, "numbers", where, "Reduce them first, as with principal components.")
            enforce(len(vector) * len(rows), MAX_NUMBERS, "numbers", reading.where, "Use fewer rows or dimensions.")
        if not np.isnan(vector).all():
            if not (np.abs(vector) < 1e15).all():
                raise DataError(f"{where} has a missing or infinite number. Fill it in, or empty the whole vector.")
            found[row] = np.asarray(vector, np.float32).tobytes()
    return pd.Series(found, dtype=object)


def unpacked(cells: Sequence[bytes], width: int) -> np.ndarray:
    return np.frombuffer(b"".join(cells), np.float32).reshape(len(cells), width)


def _numbers(cell: Any, where: str) -> np.ndarray:
    """A list, an array, or either as text. Between semicolons a comma is a decimal mark."""
    if isinstance(cell, str):
        text = cell.strip().removeprefix("array(").strip("[](){} ")
        cell = re.split(r"[\s,;]+", text.replace(",", ".") if ";" in text else text)
    try:
        vector = np.asarray(cell, np.float64)
    except (TypeError, ValueError):
        raise DataError(f"{where} isn't a list of numbers. If it was cut short with ..., save it in full.") from None
    if vector.ndim != 1 or not len(vector):
        raise DataError(f"{where} has the shape {vector.shape}. A vector is one list of numbers.")
    return vector

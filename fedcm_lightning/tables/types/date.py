"""Dates and durations, which the model takes as numbers of days."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError, DataError, FedcmWarning, QueryError
from fedcm_lightning.tables.cells import Cells
from fedcm_lightning.tables.columns import ColumnType, Declared, Parts, span
from fedcm_lightning.tables.dates import spell_date
from fedcm_lightning.tables.labels import listing
from fedcm_lightning.tables.settings import TableSettings
from fedcm_lightning.tables.summary import ColumnSummary, summarise_values
from fedcm_lightning.tables.times import DTYPES, from_days, read_times
from fedcm_lightning.tables.types.numeric import Numeric

_KINDS = {"M": "date", "m": "duration"}  # by numpy's letter for the type


def days(column: pd.Series) -> pd.Series:
    """Dates as days since 1970, durations as days, and numbers as they are. A missing cell is NaN.

    Args:
        column: A column of a cleaned table, or dates in any spelling that a table may have.

    >>> days(pd.Series(["02Jan1970", None, "1970-01-03 12:00"])).tolist()
    [1.0, nan, 2.5]
    """
    if pd.api.types.is_numeric_dtype(column):
        return column.astype(np.float64)
    return _days(column, Date.recognise(column) or "date")


@dataclass(frozen=True)
class Date(Numeric):
    """A column of dates or of durations. Its `mean`, `std` and bounds are in days, and those of dates since 1970."""

    declared_as = dict.fromkeys(DTYPES, ("low", "high"))

    @classmethod
    def declare(cls, kind: str, options: Mapping[str, Any], where: str) -> Declared:
        low, high = (None if options.get(key) is None else _one(options[key], kind) for key in ("low", "high"))
        if not np.less(*span(low, high)):
            ends = "low: 2015-01-01, high: 2025-12-31" if kind == "date" else "low: 0, high: 90"
            raise ConfigError(f"{where}: give {kind}s with low below high, such as {{type: {kind}, {ends}}}.")
        return Declared(kind, None, low, high)

    @classmethod
    def recognise(cls, cells: pd.Series) -> str | None:
        return _KINDS.get(cells.dtype.kind)

    @classmethod
    def summarise(cls, cells: pd.Series, declared: Declared) -> ColumnSummary:
        kind = declared.type or _KINDS[cells.dtype.kind]
        return replace(summarise_values(_days(cells, kind), Declared("continuous")), type=kind)

    @classmethod
    def agree(cls, name: str, parts: Parts, declared: Declared) -> ColumnType:
        (kind,) = {str(part.type) for part in parts.values()}
        if len({(part.mean, part.variance) for part in parts.values()}) == 1:  # a constant needs a scale too
            parts = {site: replace(part, variance=part.variance or 1.0) for site, part in parts.items()}
        inferred = asdict(Numeric.agree(name, parts, Declared()))
        if kind == "date":  # 1970 is neither the first day nor a special one
            inferred |= {"low": None, "zero_spike": False}
        low = inferred["low"] if declared.low is None else declared.low
        whole = inferred["integer"] and all(each is None or each.is_integer() for each in (low, declared.high))
        inferred |= {"kind": kind, "low": low, "high": declared.high, "integer": whole}
        return cls(**inferred)

    def flags(self, parts: Parts, alpha: float) -> Iterator[str]:
        return super().flags(parts, alpha) if self.kind == "duration" else iter(())

    def encode(self, series: pd.Series) -> np.ndarray:
        return super().encode(_days(series, self.kind))

    def decode(self, encoded: np.ndarray) -> pd.Series:
        """To the second for dates, which is all that an encoded one holds."""
        times = from_days(super().decode(encoded).to_numpy(np.float64, na_value=np.nan), self.kind).rename(self.name)
        return times.dt.round("s") if self.kind == "date" else times

    def encode_value(self, value: Any) -> float:
        if np.isnan(number := _one(value, self.kind)):
            example = '"2020-04-30"' if self.kind == "date" else '"36 hours" or a number of days'
            raise QueryError(f'"{self.name}" takes a {self.kind}, such as {example}, not {listing([value])}.')
        if not self._is_possible(number):
            raise QueryError(f'"{self.name}" can\'t be {value}: it is a {self.describe()}.')
        return super().encode_value(number)

    def spell(self, code: float) -> str:
        return self._spelt(float(days(self.decode(np.array([code], dtype=np.float32))).iloc[0]))

    def describe(self) -> str:
        ends = {"from": self.low, "to": self.high}
        bounds = [f"{word} {self._spelt(end)}" for word, end in ends.items() if end is not None]
        return f"{self.kind} ({', '.join(['in whole days' if self.integer else 'in days', *bounds])})"

    def _spelt(self, number: float) -> str:
        return spell_date(number) if self.kind == "date" else f"{number:.6g} days"


def _days(column: pd.Series, kind: str) -> pd.Series:
    times: Any = column
    if Date.recognise(column) != kind or not isinstance(column.dtype, np.dtype):
        name = str(column.name)
        times = read_times(Cells(name, column, "The table", TableSettings(types={name: kind})))
    since_zero = times.to_numpy().astype(DTYPES[kind]).view(DTYPES["duration"])
    return pd.Series(since_zero / np.timedelta64(1, "D"), column.index, name=column.name)


def _one(value: Any, kind: str) -> float:
    """NaN where it isn't one, or not for certain."""
    try:
        with warnings.catch_warnings(action="error", category=FedcmWarning):
            return float(_days(pd.Series([value]), kind).iloc[0])
    except (DataError, FedcmWarning):
        return np.nan

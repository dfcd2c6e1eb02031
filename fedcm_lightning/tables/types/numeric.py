"""Quantities."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError, DataError, QueryError
from fedcm_lightning.tables.checks import number_flags
from fedcm_lightning.tables.columns import COLUMN_TYPES, ColumnType, Declared, Extents, Parts, span
from fedcm_lightning.tables.labels import as_level, level_key, listing
from fedcm_lightning.tables.quantiles import normal_scores
from fedcm_lightning.tables.sentinels import heap_ambiguities
from fedcm_lightning.tables.summary import ColumnSummary, summarise_values
from fedcm_lightning.tables.types.discrete import Discrete

_SPIKE_SHARE = 0.01


@dataclass(frozen=True)
class Numeric(ColumnType):
    """A column of quantities, encoded as (x - mean) / std.

    `low` and `high` bound what is possible, in the user's units; they are never an observed extreme.
    `zero_spike` says that exact zeros are a point mass. A long-tailed column has `knots`, with their normal scores.

    >>> visits = Numeric("visits", "count", 4.0, 2.0, low=0.0, high=None, integer=True, zero_spike=False)
    >>> visits.decode(np.array([-3.0, 0.4])).tolist()
    [0, 5]
    """

    declared_as = {"continuous": ()} | dict.fromkeys(("positive", "count", "bounded", "zero_inflated"), ("low", "high"))
    declared_as["count"] += ("exposure",)
    encoding = "number"
    levels = ()

    name: str
    kind: str
    mean: float
    std: float
    low: float | None
    high: float | None
    integer: bool
    zero_spike: bool
    knots: tuple[float, ...] = ()
    knot_scores: tuple[float, ...] = ()

    @classmethod
    def declare(cls, kind: str, options: Mapping[str, Any], where: str) -> Declared:
        if "exposure" in options:
            return COLUMN_TYPES["rate"].declare("rate", options, where)
        low, high = options.get("low", 0 if kind in ("positive", "count") else None), options.get("high")
        given = [bound for bound in (low, high) if bound is not None]
        numbers = all(isinstance(bound, int | float) for bound in given)
        if not numbers or (kind == "bounded" and not given) or (len(given) == 2 and not given[0] < given[1]):
            example = f"{{type: {kind}, low: 0, high: 100}}"
            raise ConfigError(f"{where}: give numbers with low below high, such as {example}.")
        return Declared(kind, None, None if low is None else float(low), None if high is None else float(high))

    @classmethod
    def summarise(cls, cells: pd.Series, declared: Declared) -> ColumnSummary:
        return summarise_values(cells, declared)

    @classmethod
    def agree(cls, name: str, parts: Parts, declared: Declared) -> ColumnType:
        return _numeric(name, parts.values(), declared)

    def flags(self, parts: Parts, alpha: float) -> Iterator[str]:
        return number_flags(parts, alpha)

    def ambiguities(self, parts: Parts, sites: Extents, alpha: float) -> Iterator[str]:
        return heap_ambiguities(self.name, parts, sites)

    def spell(self, code: float) -> str:
        """Encoding rounds a number, so this is the shortest one that has the same code."""
        value = self.decode(np.array([code], dtype=np.float32)).iloc[0]
        if self.integer:
            return str(value)
        rounded = pd.Series([round(float(value), places) + 0.0 for places in range(-20, 30)])
        return f"{next(iter(rounded[self.encode(rounded) == np.float32(code)]), value):.8g}"

    def middle(self) -> float:
        """A round value near the median, encoded."""
        value = float(np.interp(0, self.knot_scores, self.knots)) if self.knots else self.mean
        places = 1 - math.floor(math.log10(min(self.std, abs(value) or self.std) if self.knots else self.std))
        return (round(value, min(0, places) if self.integer else places) - self.mean) / self.std

    def spell_limit(self, code: float) -> str:
        return replace(self, low=None, high=None, integer=False).spell(code)

    def encode(self, series: pd.Series) -> np.ndarray:
        """Standardised values as float32, NaN where a cell is missing."""
        try:
            values = series.to_numpy(dtype=np.float64, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise DataError(f'"{self.name}" must hold numbers: {error}.') from error
        return self._standardise(values)

    def decode(self, encoded: np.ndarray) -> pd.Series:
        """Possible values in the user's units."""
        values = np.asarray(encoded, dtype=np.float64) * self.std + self.mean
        if self.zero_spike:
            zero = self._standardise(np.zeros(1))
            values[np.abs(encoded - zero) <= 2 * np.abs(np.spacing(zero))] = 0.0
        values.clip(*span(self.low, self.high), out=values)
        if not self.integer:
            return pd.Series(values, name=self.name, copy=False)
        return pd.Series(np.rint(values), name=self.name).astype("Int64" if np.isnan(values).any() else "int64")

    def encode_value(self, value: Any) -> float:
        """One value named in a query, standardised."""
        number = level_key(value)
        if isinstance(number, str) or not math.isfinite(number):
            raise QueryError(f'"{self.name}" takes a number, not {listing([value])}.')
        if not self._is_possible(number):
            raise QueryError(
                f'"{self.name}" can\'t be {value}: it is {self.describe()}. If that value is possible, '
                f"train with dataset.types={{{self.name}: continuous}}."
            )
        return float(self._standardise(np.array(number)))

    def describe(self) -> str:
        low, high = span(self.low, self.high)
        traits = {
            "whole numbers": self.integer and self.kind != "count",
            f"at least {low:g}": self.low is not None,
            f"at most {high:g}": self.high is not None,
            "spike at 0": self.zero_spike,
        }
        shown = ", ".join(trait for trait, holds in traits.items() if holds)
        return f"{self.kind} ({shown})" if shown else self.kind

    def _is_possible(self, number: float) -> bool:
        low, high = span(self.low, self.high)
        return low <= number <= high and (number.is_integer() or not self.integer)

    def _standardise(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.mean) / self.std).astype(np.float32)


def _numeric(name: str, parts: Collection[ColumnSummary], declared: Declared) -> ColumnType:
    observed = sum(part.observed for part in parts)
    mean = math.fsum(part.observed / observed * part.mean for part in parts)
    if not any(part.variance for part in parts) and len(constant := {part.mean for part in parts}) == 1:
        value = constant.pop()
        return Discrete(name, "categorical", (as_level(value),), (value,))
    std = math.sqrt(math.fsum(part.observed / observed * (part.variance + (part.mean - mean) ** 2) for part in parts))
    shape = normal_scores(((part.means, part.sizes) for part in parts), std)
    if declared.type == "continuous":
        return Numeric(name, "continuous", mean, std, None, None, False, False, *shape)
    low, high = declared.low, declared.high
    typical = [mean, *(each for part in parts for each in part.means)]
    if (low is not None and min(typical) < low - 1e-9 * std) or (high is not None and max(typical) > high + 1e-9 * std):
        raise DataError(f'Many values of "{name}" lie outside its bounds in dataset.types. Widen them.')
    if low is None and declared.type != "bounded" and not any(part.negative for part in parts):
        low = 0.0
        if declared.type is None and not any(part.above_one for part in parts):
            high = 1.0
    zeros = sum(part.zeros for part in parts)
    bounds_whole = all(bound is None or bound.is_integer() for bound in (low, high))
    integer = declared.type != "positive" and bounds_whole and all(part.whole for part in parts)
    count = declared.type == "count" or (declared.type is None and integer and low == 0 and zeros > 0)
    spike = declared.type == "zero_inflated" or _is_spike(zeros, sum(part.beside_zero for part in parts), observed)
    return Numeric(name, "count" if count else "continuous", mean, std, low, high, integer, spike, *shape)


def _is_spike(zeros: int, beside_zero: int, observed: int) -> bool:
    return zeros >= _SPIKE_SHARE * observed and zeros > 2 * beside_zero + 3 * math.sqrt(beside_zero + 1)

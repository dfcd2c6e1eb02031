"""The kinds of column, each with its encoding for the networks and its way back."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from fedcm_lightning.data.labels import Level, as_level, level_key, listing
from fedcm_lightning.errors import DataError, QueryError, closest


@dataclass(frozen=True)
class Discrete:
    """A column with a fixed set of levels, encoded as the level's index.

    `scores` are the levels' values where they are numbers, ranks for ordered labels, and None for plain labels.

    >>> Discrete("smoker", "binary", ("no", "yes"), None).encode(pd.Series(["yes", None, "No"])).tolist()
    [1.0, nan, 0.0]
    """

    name: str
    kind: Literal["binary", "categorical", "ordinal", "count", "image"]
    levels: tuple[Level, ...]
    scores: tuple[float, ...] | None

    def encode(self, series: pd.Series) -> np.ndarray:
        """Level indices as float32, NaN where a cell is missing."""
        codes, values = pd.factorize(series)
        indices = [self.index(value) for value in values]
        if None in indices:
            unknown = self._unknown(values[indices.index(None)])
            raise DataError(f"{unknown} Correct the value, or declare the column's type in dataset.types.")
        return np.array([*indices, np.nan], dtype=np.float32)[codes]

    def decode(self, encoded: np.ndarray) -> pd.Series:
        """The levels at these indices."""
        codes = np.nan_to_num(np.rint(encoded), nan=-1).astype(np.int64)
        if self.kind == "ordinal" and isinstance(self.levels[0], str):
            return pd.Series(pd.Categorical.from_codes(codes, list(self.levels), ordered=True), name=self.name)
        levels = pd.Series(self.levels, name=self.name)
        if (codes < 0).any() and levels.dtype.kind in "bi":
            levels = levels.convert_dtypes()
        return levels.reindex(codes).reset_index(drop=True)

    def encode_value(self, value: Any) -> float:
        """The index of one level named in a query."""
        index = self.index(value)
        if index is None:
            raise QueryError(self._unknown(value))
        return float(index)

    def index(self, value: Any) -> int | None:
        """The position of `value` among the levels, however it is spelt; None if it is none of them."""
        key = level_key(value)
        index = self._positions.get(as_level(value), self._positions.get(key))
        if index is not None or isinstance(key, str) or key.is_integer():
            return index
        # A fraction may have passed through float32, or been typed with fewer digits.
        fractions = ((index, level) for index, level in enumerate(self.levels) if isinstance(level, float))
        return next((index for index, level in fractions if math.isclose(level, key, rel_tol=1e-5)), None)

    def describe(self) -> str:
        """The type in a few words."""
        size = f"{len(self.levels)} levels: " if len(self.levels) > 6 else ""
        return f"{self.kind} ({size}{listing(self.levels, most=6)})"

    @cached_property
    def _positions(self) -> dict[Level, int]:
        loose: dict[Level, int] = {level_key(level): index for index, level in enumerate(self.levels)}
        return loose | {level: index for index, level in enumerate(self.levels)}

    def _unknown(self, value: Any) -> str:
        hint = closest(value, self.levels) if isinstance(value, str) else ""
        return f'"{self.name}" has no level {listing([value])}{hint}. Its levels are {listing(self.levels, most=30)}.'


@dataclass(frozen=True)
class Image(Discrete):
    """A column of pictures. Its levels are the kinds that the encoder sorts them into, in order."""

    channels: int
    side: int  # the longest of any picture, in pixels

    @classmethod
    def of(cls, name: str, kinds: int, colour: bool, side: int) -> "Image":
        levels = tuple(f"kind {number}" for number in range(1, kinds + 1))
        return cls(name, "image", levels, tuple(map(float, range(kinds))), 3 if colour else 1, side)

    def describe(self) -> str:
        return f"image ({'colour' if self.channels == 3 else 'grey'})"


@dataclass(frozen=True)
class Numeric:
    """A column of quantities, encoded as (x - mean) / std.

    `low` and `high` bound what is possible, in the user's units; they are never an observed extreme.
    `zero_spike` says that exact zeros are a point mass.

    >>> visits = Numeric("visits", "count", 4.0, 2.0, low=0.0, high=None, integer=True, zero_spike=False)
    >>> visits.decode(np.array([-3.0, 0.4])).tolist()
    [0, 5]
    """

    name: str
    kind: Literal["continuous", "count"]
    mean: float
    std: float
    low: float | None
    high: float | None
    integer: bool
    zero_spike: bool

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
        values.clip(*self._range, out=values)
        if not self.integer:
            return pd.Series(values, name=self.name, copy=False)
        return pd.Series(np.rint(values), name=self.name).astype("Int64" if np.isnan(values).any() else "int64")

    def encode_value(self, value: Any) -> float:
        """One value named in a query, standardised."""
        number = level_key(value)
        if isinstance(number, str) or not math.isfinite(number):
            raise QueryError(f'"{self.name}" takes a number, not {listing([value])}.')
        low, high = self._range
        if not low <= number <= high or (self.integer and not number.is_integer()):
            raise QueryError(
                f'"{self.name}" can\'t be {value}: it is {self.describe()}. If that value is possible, '
                f"train with dataset.types={{{self.name}: continuous}}."
            )
        return float(self._standardise(np.array(number)))

    def describe(self) -> str:
        """The type in a few words."""
        traits = {
            "whole numbers": self.integer and self.kind != "count",
            f"at least {self._range[0]:g}": self.low is not None,
            f"at most {self._range[1]:g}": self.high is not None,
            "spike at 0": self.zero_spike,
        }
        shown = ", ".join(trait for trait, holds in traits.items() if holds)
        return f"{self.kind} ({shown})" if shown else self.kind

    @property
    def _range(self) -> tuple[float, float]:
        return -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high

    def _standardise(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.mean) / self.std).astype(np.float32)


Column = Discrete | Numeric

"""Labels, and numbers that are levels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import UNNAMED, ConfigError, DataError, QueryError, closest
from fedcm_lightning.tables.checks import level_flags
from fedcm_lightning.tables.columns import ColumnType, Declared, Extents, Parts
from fedcm_lightning.tables.labels import OTHER, Level, as_level, factorized, in_order, level_key, listing
from fedcm_lightning.tables.limits import MAX_LEVELS, enforce
from fedcm_lightning.tables.sentinels import heap_ambiguities
from fedcm_lightning.tables.summary import ColumnSummary, Remainder, pooled_counts, summarise_values
from fedcm_lightning.tables.tick_boxes import tick_ambiguities


@dataclass(frozen=True)
class Discrete(ColumnType):
    """A column with a fixed set of levels, encoded as the level's index.

    `scores` are the levels' values where they are numbers, ranks for ordered labels, and None for plain labels.

    >>> Discrete("smoker", "binary", ("no", "yes"), None).encode(pd.Series(["yes", None, "No"])).tolist()
    [1.0, nan, 0.0]
    """

    declared_as = dict.fromkeys(("binary", "categorical", "ordinal"), ("levels",))
    encoding = "levels"

    name: str
    kind: str
    levels: tuple[Level, ...]
    scores: tuple[float, ...] | None
    coarse: bool = field(default=False, kw_only=True)  # whether the rows hold labels that too few people have
    rare: tuple[int, ...] = field(default=(), kw_only=True)  # the declared levels that may be among those

    @classmethod
    def declare(cls, kind: str, options: Mapping[str, Any], where: str) -> Declared:
        if (given := options.get("levels")) is None:
            return Declared(kind)
        levels = tuple(map(as_level, given)) if isinstance(given, Sequence) and not isinstance(given, str) else ()
        if len(levels) < 2 or len(set(levels)) < len(levels):
            raise ConfigError(f"{where}: list two or more levels, each once; got {given}.")
        return Declared(kind, levels)

    @classmethod
    def summarise(cls, cells: pd.Series, declared: Declared) -> ColumnSummary:
        return summarise_values(cells, declared)

    @classmethod
    def agree(cls, name: str, parts: Parts, declared: Declared) -> "Discrete":
        seen = in_order(pooled_counts(parts))
        ordered = [part.levels for part in parts.values() if part.ordered]
        kind = declared.type or ("binary" if len(seen) == 2 else "ordinal" if ordered else "categorical")
        if declared.levels:
            levels, keys = list(declared.levels), set(map(level_key, declared.levels))
            if unlisted := [level for level in seen if level_key(level) not in keys]:
                raise DataError(f'Column "{name}" holds {listing(unlisted)}, which dataset.types doesn\'t list for it.')
        elif ordered:
            levels = _merged_order(name, ordered, seen)
        elif kind == "ordinal" and any(isinstance(level_key(level), str) for level in seen):
            raise DataError(
                f'The order of "{name}" is unknown. List its labels in order in dataset.types: {listing(seen)}.'
            )
        else:
            levels = [0, 1] if kind == "binary" and seen in ([0], [1]) else seen
        if kind == "binary" and len(levels) == 1:
            levels = [str(levels[0]), OTHER]
        enforce(len(levels), MAX_LEVELS, "levels", f'Column "{name}"', "Group them, or leave the column out.")
        if kind == "binary" and len(levels) != 2:
            raise DataError(f'Column "{name}" is declared binary, but its levels are {listing(levels)}. Recode them.')
        if any(isinstance(level, str) for level in levels):
            ranks = tuple(map(float, range(len(levels)))) if kind == "ordinal" else None
            return Discrete(name, kind, tuple(map(str, levels)), ranks)
        scores = tuple(map(float, levels))
        booleans = all(isinstance(level, bool) for level in levels)
        return Discrete(name, kind, tuple(levels if booleans else map(as_level, scores)), scores)

    def flags(self, parts: Parts, alpha: float) -> Iterator[str]:
        return level_flags(self, parts, alpha)

    def ambiguities(self, parts: Parts, sites: Extents, alpha: float) -> Iterator[str]:
        yield from tick_ambiguities(self.name, parts, sites, self.coarse, alpha)
        yield from heap_ambiguities(self.name, parts, sites)

    def withholding(self, parts: Parts, rest: Remainder) -> "Discrete":
        seen = {self.index(level) for level, count in pooled_counts(parts).items() if count}
        column = replace(self, coarse=True, rare=tuple(at for at in range(len(self.levels)) if at not in seen))
        if not rest.merged or self.scores is not None or OTHER in self.levels:
            return column
        return replace(column, kind="categorical", levels=(*self.levels, OTHER))

    @property
    def loses_cells(self) -> bool:
        return self.coarse and not self._merges and not self._has_neighbours

    def admitted(self, series: pd.Series) -> pd.Series:
        codes, values = factorized(series)
        if not (hidden := [at for at, value in enumerate(values) if self.index(value) in (None, *self.rare)]):
            return series
        cells = series.to_numpy(object, copy=True)
        for at in hidden:
            cells[codes == at] = self._stand_in(values[at])
        return pd.Series(cells, series.index, object, series.name)

    @property
    def _merges(self) -> bool:
        return self.index(OTHER) not in (None, *self.rare)

    @property
    def _has_neighbours(self) -> bool:
        """Beside two numbers, a third is a mistake rather than a little more."""
        return not isinstance(self.levels[0], str) and len(self.levels) - len(self.rare) > 2

    def _stand_in(self, value: Any) -> Level:
        if not self._has_neighbours:
            return OTHER if self._merges else np.nan
        number = key if isinstance(key := level_key(value), float) else 0.0
        common = (level for at, level in enumerate(self.levels) if at not in self.rare)
        return min(common, key=lambda level: abs(float(level) - number))

    def encode(self, series: pd.Series) -> np.ndarray:
        """Level indices as float32, NaN where a cell is missing."""
        codes, values = factorized(series)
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
            raise QueryError(self._unknown(value) + UNNAMED * self.coarse)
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
        size = f"{len(self.levels)} levels: " if len(self.levels) > 6 else ""
        return f"{self.kind} ({size}{listing(self.levels, most=6)})"

    @cached_property
    def _positions(self) -> dict[Level, int]:
        loose: dict[Level, int] = {level_key(level): index for index, level in enumerate(self.levels)}
        return loose | {level: index for index, level in enumerate(self.levels)}

    def _unknown(self, value: Any) -> str:
        hint = closest(value, self.levels) if isinstance(value, str) else ""
        return f'"{self.name}" has no level {listing([value])}{hint}. Its levels are {listing(self.levels, most=30)}.'


def _merged_order(name: str, orders: Sequence[Sequence[Level]], seen: Sequence[Level]) -> list[Level]:
    """The one order that agrees with each site's ordered categorical."""
    spelling = {level_key(level): level for level in seen} | {level: level for level in seen}
    graph: dict[Level, set[Level]] = {level: set() for level in seen}
    for order in orders:
        for lower, higher in pairwise(spelling.get(level, spelling[level_key(level)]) for level in order):
            graph[higher].add(lower)
    try:
        merged = list(TopologicalSorter(graph).static_order())
    except CycleError:
        merged = []
    if not merged or any(lower not in graph[higher] for lower, higher in pairwise(merged)):
        raise DataError(
            f'The sites don\'t give "{name}" one order of {listing(seen)}. List its labels in order in dataset.types. '
            "If some sites have codes and others their labels, set dataset.value_labels=false."
        )
    return merged

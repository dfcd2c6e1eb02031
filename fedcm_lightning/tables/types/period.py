"""The time of a long table's row. It also holds what the sites agreed about the periods."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.tables.columns import TIME, UNIT, ColumnType
from fedcm_lightning.tables.types.numeric import Numeric

FIRST = "first period"  # the column that flags it
CLIP = 4.0  # standard deviations, of what a number adds to its history


@dataclass(frozen=True)
class Period(Numeric):
    declared_as = {"period": ()}  # noqa: RUF012

    start: float = 0.0
    step: float = 1.0
    count: int = 1
    lags: dict[str, list[Any]] = field(default_factory=dict, hash=False)  # by name: the column, and how far back
    histories: dict[str, list[Any]] = field(default_factory=dict, hash=False)  # the column, and each level's worth
    confounded: tuple[str, ...] = ()  # the columns that have a hidden cause in common with another
    baseline: tuple[str, ...] = ()  # the columns that are constant within each unit
    upstream: tuple[str, ...] = ()  # those of them that cause others of them
    restarted: tuple[str, ...] = ()  # numbers whose first values say nothing of how they go on from period to period
    event: str = ""

    @classmethod
    def declare(cls, kind: str, options: Any, where: str) -> Any:
        raise ConfigError(f"{where}: name a long table's time in dataset.time.")

    @property
    def edges(self) -> tuple[float, ...]:
        return tuple(self.start + self.step * each for each in range(self.count + 1))

    @property
    def past(self) -> tuple[str, ...]:
        """The columns that are known when a period starts."""
        return (self.name, FIRST, *self.baseline, *self.sources)

    @property
    def sources(self) -> dict[str, str]:
        """The column behind each lag and each history."""
        return {name: source for name, (source, _) in (self.lags | self.histories).items()}

    def divisor(self, passed: Any) -> Any:
        """A history is a sum over the periods that have `passed`, divided by this.

        That is a mean which is shrunk toward the study's, as the best guess of a lasting trait is. It also grows
        with the length of a treatment, as a total does.
        """
        return passed + math.sqrt(self.count)

    def describe(self) -> str:
        return f"time ({self.count} periods of {self.step:g}, from {self.start:g})"

    def with_past(self, table: pd.DataFrame, design: pd.DataFrame, columns: Mapping[str, ColumnType]) -> pd.DataFrame:
        """A site's table with the time and the `past`. Before the first period, a lag has one fixed value."""
        units, times = design[UNIT].to_numpy(), design[TIME].to_numpy()
        passed, added = np.rint((times - self.start) / self.step), {}
        for name, (source, back) in (each for each in self.lags.items() if each[1][0] in table):
            column = columns[source]
            usual = (each for at, each in enumerate(column.levels) if at not in getattr(column, "rare", ()))
            filler = column.mean if isinstance(column, Numeric) else next(usual)
            cells = table[source].astype(object if column.levels else float)
            added[name] = cells.groupby(units).shift(back).where(passed >= back, filler)
        for name, (source, worth) in (each for each in self.histories.items() if each[1][0] in table):
            encoded = columns[source].encode(table[source])
            parts = np.interp(encoded, range(len(worth)), worth) if worth else encoded.clip(-CLIP, CLIP)
            cells = pd.Series(np.nan_to_num(parts), table.index, float)
            added[name] = (cells.groupby(units).cumsum() - cells) / self.divisor(passed)
        return table.assign(**added, **{self.name: times, FIRST: (passed == 0).astype(int)})


def period_of(columns: Mapping[str, ColumnType]) -> Period | None:
    """Unless the study is of a long table, None."""
    return next((each for each in columns.values() if isinstance(each, Period)), None)

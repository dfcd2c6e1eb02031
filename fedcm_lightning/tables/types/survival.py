"""Times to an event, with censoring, competing causes and delayed entry."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedcm_lightning.errors import UNNAMED, ConfigError, DataError, QueryError
from fedcm_lightning.tables.columns import ColumnType, Declared, Extents, Parts
from fedcm_lightning.tables.labels import OTHER, Level, as_level, in_order, level_key, listing
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.quantiles import SMALLEST_GROUP, grouped
from fedcm_lightning.tables.summary import ColumnSummary, Remainder, pooled_counts
from fedcm_lightning.tables.survival_checks import as_indicator, coding_ambiguities, coding_flags, unit_ambiguities
from fedcm_lightning.tables.time_grid import STEPS, TIMES, edges_of, marks_of
from fedcm_lightning.tables.types.date import days

MOST_CAUSES = 7
PLACES = 1024  # a time is encoded as one of fewer steps than this
CONTINUES = (1 + MOST_CAUSES) * PLACES**2  # is added to the code of a row that isn't its person's first
_COLUMNS = ("time", "event", "start", "end", "entry")


class FollowUp(NamedTuple):
    time: float
    cause: Level | None  # None if censored
    entry: float
    continues: bool = False  # whether the person has an earlier row


@dataclass(frozen=True)
class Survival(ColumnType):
    """Follow-up on a grid of `edges`, from its start to its end. One float holds its time, entry and cause.

    With `dataset.measured_at` the follow-up is cut at each visit, and this column is one of its periods.
    """

    declared_as = {"survival": (*_COLUMNS, "censored", "causes", "until")}  # noqa: RUF012
    encoding = "survival"
    levels = ()

    name: str
    kind: str
    edges: tuple[float, ...]
    causes: tuple[Level, ...]
    censored: Level
    time: str  # the names of its two columns in a sample
    event: str
    coarse: bool = False  # whether the rows hold causes that too few people have
    rare: tuple[int, ...] = ()  # the declared causes that may be among those
    marks: tuple[float, ...] = ()  # the further times at which an answer may cut it
    has_visits: bool = False  # whether it is stated when the columns were measured
    visit: tuple[str, ...] = ()  # the columns that are measured as this period starts
    earlier: tuple[str, ...] = ()  # the last period has the user's name, and lists the others
    period_of: str = ""  # the others name it

    @property
    def source(self) -> str:
        return self.period_of or self.name

    @classmethod
    def declare(cls, kind: str, options: Mapping[str, Any], where: str) -> Declared:
        if "event" in options and options.keys() <= {"event", "censored"}:  # of a long table: see `tables.long`
            return Declared("categorical", options=options, sources=(str(options["event"]),))
        dated = "start" in options and "end" in options and "time" not in options
        if "event" not in options or not (dated or ("time" in options and {"start", "end"}.isdisjoint(options))):
            raise ConfigError(
                f"{where}: name the column of the event, and either that of the time or those of two dates: "
                "{type: survival, time: days, event: died} or {type: survival, start: came, end: left, event: died}."
            )
        until, causes = options.get("until", 1), options.get("causes", [1])
        if not isinstance(until, int | float) or not 0 < until < math.inf or not isinstance(causes, list) or not causes:
            raise ConfigError(f"{where}: until must be a time above 0, and causes a list.")
        return Declared(kind, options=options, sources=tuple(str(options[key]) for key in _COLUMNS if key in options))

    @classmethod
    def assemble(cls, parts: Mapping[str, pd.Series], declared: Declared, site: str) -> pd.Series:
        options = declared.options
        cells = {key: parts[str(options[key])] for key in _COLUMNS if key in options}

        def refuse(rows: pd.Series, key: str, fault: str) -> None:
            if rows.any():
                raise DataError(f'In {rows.sum():,} rows of site "{site}", "{options[key]}" {fault}.')

        origin = days(cells["start"]) if "start" in cells else 0.0
        in_days = "start" in cells or cells["time"].dtype.kind == "m"
        read = days if in_days else lambda column: pd.to_numeric(column, errors="coerce").astype(float)
        key = "end" if "start" in cells else "time"
        time = read(cells[key]) - origin
        refuse(~np.isfinite(time) & cells[key].notna() & pd.notna(origin), key, "is no number. Correct them")
        refuse(time < 0, key, f'is before "{options["start"]}"' if key == "end" else "is a negative time")
        entry = read(cells["entry"]) - origin if "entry" in cells else 0 * time
        refuse(entry > time, "entry" if "entry" in cells else key, "is after the end of follow-up")
        causes = causes_of(cells["event"], options)
        rows = zip(time, cells["event"], entry.clip(lower=0), strict=True)
        made = [FollowUp(t, causes[e], s) if pd.notna(t + s) and pd.notna(e) else None for t, e, s in rows]
        return pd.Series(made, time.index, object)

    @classmethod
    def summarise(cls, cells: pd.Series, declared: Declared) -> ColumnSummary:
        if cls.labels(cells).nunique() > MOST_CAUSES:
            raise DataError(f'"{declared.options["event"]}" has more causes than the limit, {MOST_CAUSES}. Group them.')
        return ColumnSummary(len(cells), type="survival")

    @classmethod
    def labels(cls, cells: pd.Series) -> pd.Series:
        return pd.Series([each.cause for each in cells], cells.index, object).dropna()

    @classmethod
    def groups(cls, cells: pd.Series, people: People) -> dict[str, Any]:
        """The times of events, the end of follow-up, and about how many rows are censored."""
        times, events = np.array([each.time for each in cells]), np.array([each.cause is not None for each in cells])
        means, sizes, _ = grouped(times[events], people[events])
        distinct, codes = np.unique(times[events], return_inverse=True)
        tied = people[events].in_groups(codes, len(distinct)) >= max(SMALLEST_GROUP, people.fewest, events.sum() / 33)
        longest = np.sort(times)[-max(people.rows_for_enough, 3) :]
        end = (
            longest[0] if longest[0] == longest[-1] else TIMES[min(len(TIMES) - 1, TIMES.searchsorted(longest.mean()))]
        )
        return {
            "means": means,
            "heaps": distinct[tied].tolist(),
            "sizes": people.rounded(np.array(sizes, int)).tolist(),
            "mean": float(end),
            "whole": not people[times != np.rint(times)].are_enough,
            "zeros": min(len(cells), int(people.rounded((~events).sum()))) * people[~events].are_enough,
        }

    @classmethod
    def agree(cls, name: str, parts: Parts, declared: Declared) -> ColumnType:
        options, seen = declared.options, [each for each, count in pooled_counts(parts).items() if count]
        causes = tuple(map(as_level, options.get("causes") or in_order(seen)))
        censored, event = as_level(options.get("censored", 0)), str(options["event"])
        counted = "until" not in options or any(part.mean for part in parts.values())  # a budget counts nothing
        if not seen and counted and not any(getattr(part, "unnamed", False) for part in parts.values()):
            raise DataError(f'"{name}" has no events. Check the coding of "{event}".')
        if unlisted := [each for each in seen if level_key(each) not in map(level_key, causes)]:
            raise DataError(f'"{event}" holds {listing(unlisted)}, a cause that isn\'t among {listing(causes)}.')
        if len(causes) > MOST_CAUSES:
            raise DataError(f'"{event}" has {len(causes):,} causes, and the limit is {MOST_CAUSES}. Group them.')
        if len(causes) > 1 and {"censored", "causes"}.isdisjoint(options) and not any(p.zeros for p in parts.values()):
            raise DataError(
                f'"{event}" is never 0, which means censored: it holds {listing(causes)}. Name the value that does '
                f'with censored: in the type of "{name}", or list them all under causes: if none does.'
            )
        edges = edges_of(parts, options.get("until"))
        if edges[-1] <= 0:
            raise DataError(f'"{name}" has no follow-up: its times are 0, or each site has too few of them.')
        time = str(options.get("time", f"{name}_days"))
        return cls(name, "survival", edges, causes or (1,), censored, time, event, marks=marks_of(parts, edges))

    def flags(self, parts: Parts, alpha: float) -> Iterator[str]:
        return coding_flags(self.event, parts, alpha)

    def ambiguities(self, parts: Parts, sites: Extents, alpha: float) -> Iterator[str]:
        yield from coding_ambiguities(self.event, parts, sites, alpha)
        yield from unit_ambiguities(self.time, parts, sites)

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.name, self.time, self.event

    def withholding(self, parts: Parts, rest: Remainder) -> "Survival":
        seen = {level_key(cause) for cause, count in pooled_counts(parts).items() if count}
        rare = tuple(at for at, cause in enumerate(self.causes) if level_key(cause) not in seen)
        merges = rest.merged > 0 and len(self.causes) < MOST_CAUSES
        return replace(self, coarse=True, rare=rare, causes=(*self.causes, *[OTHER] * merges))

    @property
    def loses_cells(self) -> bool:
        return self.coarse and OTHER not in self.causes

    def admitted(self, series: pd.Series) -> pd.Series:
        common = {level_key(cause) for at, cause in enumerate(self.causes) if at not in self.rare}
        hidden = {each for each in self.labels(series.dropna()).unique() if level_key(each) not in common}

        def admit(cell: FollowUp | None) -> FollowUp | None:
            if cell is None or cell.cause not in hidden:
                return cell
            return cell._replace(cause=OTHER) if OTHER in self.causes else None

        return pd.Series([*map(admit, series)], series.index, object) if hidden else series

    def encode(self, series: pd.Series) -> np.ndarray:
        """Follow-up beyond the grid is censored at its end. Those who left before a visit have none after it."""
        encoded, known = np.full(len(series), np.nan, np.float32), series.notna().to_numpy()
        if known.any():
            times, cause, entries, continues = zip(*series[known], strict=True)
            numbers = {level_key(each): index for index, each in enumerate(self.causes, 1)}
            causes = np.array([0 if each is None else numbers[level_key(each)] for each in cause])
            time, entry = np.array(times), np.array(entries)
            gone = (time <= self.edges[0]) & (self.edges[0] > 0)
            end = self.steps_to(time).clip(min=1) * ~gone
            start = np.minimum(np.rint(self._position(entry)) * (entry > self.edges[0]), end - ~gone)
            start = np.where(entry >= self.edges[-1], end, start)
            causes = causes * (time <= self.edges[-1]) * (start < end)
            codes = end + PLACES * (start + PLACES * causes) + CONTINUES * np.array(continues)
            encoded[known] = np.where(gone & bool(self.visit), np.nan, codes)
        return encoded

    def steps_to(self, times: np.ndarray) -> np.ndarray:
        """The step in which each time falls, counted from 1."""
        return np.ceil(self._position(times) - 1e-9)

    def _position(self, times: np.ndarray) -> np.ndarray:
        heap = int(self.edges[0] == self.edges[1])
        return np.interp(times, self.edges[heap:], STEPS * np.arange(heap, len(self.edges)))

    def decode(self, encoded: np.ndarray) -> pd.Series:
        """The times alone."""
        return pd.Series(np.interp(encoded % PLACES, STEPS * np.arange(len(self.edges)), self.edges), name=self.time)

    def decode_columns(self, encoded: np.ndarray) -> dict[str, pd.Series]:
        events = pd.Series([self.censored, *self.causes]).take((encoded // PLACES**2).astype(int))
        return {self.time: self.decode(encoded), self.event: events.reset_index(drop=True)}

    def encode_value(self, value: Any) -> float:
        raise QueryError(f'"{self.name}" is a time to an event, which can only be the outcome of a question.')

    def cause_number(self, cause: Any) -> int:
        """Its position among `causes`."""
        if level_key(cause) not in (known := [*map(level_key, self.causes)]):
            raise QueryError(
                f'"{self.name}" has no cause {listing([cause])}. It has {listing(self.causes)}.{UNNAMED * self.coarse}'
            )
        return known.index(level_key(cause))

    def describe(self) -> str:
        start = f"from {self.edges[0]:.4g} " * bool(self.edges[0])
        causes = f", causes {listing(self.causes)}" if len(self.causes) > 1 else ""
        return f"survival ({start}up to {self.edges[-1]:.4g}{causes})"


def causes_of(cells: pd.Series, options: Mapping[str, Any]) -> dict[Any, Level | None]:
    """For each value of an event's column, its cause, or None if it means that none happened."""
    events = [*cells.dropna().unique()]
    return {old: _cause(new, options) for old, new in zip(events, as_indicator(events, options), strict=True)}


def censoring(options: Mapping[str, Any]) -> list[Any]:
    """The values of the event that mean none happened."""
    return [options["censored"]] if "censored" in options else [0, "censored"]


def _cause(value: Any, options: Mapping[str, Any]) -> Level | None:
    level = as_level(value)
    level = int(level) if isinstance(level, bool) else level
    return None if level_key(level) in map(level_key, censoring(options)) else level

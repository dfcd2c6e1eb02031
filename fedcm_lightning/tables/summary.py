"""What a site tells the coordinator about its table: aggregates only."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError
from fedcm_lightning.tables.columns import COLUMN_TYPES, Declared, Parts
from fedcm_lightning.tables.declared import Types, declared_type
from fedcm_lightning.tables.histograms import are_codes, has_few_levels, may_be_codes
from fedcm_lightning.tables.labels import EXACT_INTEGERS, Level, as_level, factorized, in_order, level_key, name_key
from fedcm_lightning.tables.limits import MAX_LEVELS

UNITS, PARTS = "units", "parts"  # in a cleaned table's `attrs`: by column, and by a gathered vector's key

_IDENTIFIER_LEVELS = 20  # fewer distinct labels than this say nothing about whether they name rows
_IDENTIFIER_SHARE = 0.95


@dataclass(frozen=True)
class ColumnSummary:
    """One column at one site. `levels` and `counts` are empty unless the column may be discrete."""

    observed: int
    numeric: bool = False
    mean: float = 0.0
    variance: float = 0.0
    whole: bool = False
    negative: bool = False
    above_one: bool = False
    zeros: int = 0
    beside_zero: int = 0  # how often the values next to zero recur: what `zeros` would be without a spike
    log_mean: float = 0.0  # of log|x| where x isn't 0, to compare units
    log_variance: float = 0.0
    unit: str = ""  # printed with most of its numbers, such as "$" or "kg"
    parts: str = ""  # the columns that a vector is gathered from, a line each
    levels: list[Level] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    categorical: bool = False  # a pandas categorical
    ordered: bool = False  # `levels` are in the user's order
    colour: bool = False  # any of an image column's pictures
    side: int = 0  # and the longest side of any
    type: str | None = None  # the name of its `ColumnType`, unless it holds plain labels or numbers
    means: list[float] = field(default_factory=list)  # of groups of the sorted numbers
    sizes: list[int] = field(default_factory=list)  # of those groups
    heaps: list[float] = field(default_factory=list)  # the times at which many events are tied
    earliest: float = 0.0  # of a time to an event, over all sites: when the first people are at risk
    wild: int = 0  # cells that the site takes as missing, for lying far beyond the others
    codes: list[float] = field(default_factory=list)  # those of their values that look like 9999
    extreme: bool = False  # whether it keeps some that lie as far out, since the column may be an outcome
    heaped: int = 0  # cells at a code such as -1, outside the others but too near to be wild
    sentinels: list[float] = field(default_factory=list)  # those codes
    withheld: int = 0  # at most so many of the `observed` cells are in no count or moment; all, if this is as many
    gaps_rounded: bool = False  # whether a few missing cells are said to be more

    @property
    def nonzero(self) -> int:
        return self.observed - self.zeros


@dataclass(frozen=True)
class Remainder(ColumnSummary):
    """The cells of one column that the sites withheld from their own summaries, as far as they are many together."""

    unnamed: bool = False  # whether some labels are too rare to be named at all
    merged: int = 0  # the cells that have those, if they are of enough people
    mixed: bool = False  # whether the column varies within any of those sites


@dataclass(frozen=True)
class SiteSummary:
    """A site's row count, and a summary of each column that it has."""

    rows: int
    columns: Mapping[str, ColumnSummary]
    repeated: int = 0  # rows that repeat another, beyond chance
    sketch: list[int] = field(default_factory=list)  # of its rows, to find those that another site has too
    alike: float = 1.0  # how many of its other rows equal a row by chance
    digest: str = ""  # of all its rows in their order
    last_cluster: int = 0  # the number of that, where its clusters are numbered from the start
    cluster_sketches: dict[str, list[int]] = field(default_factory=dict)  # by column
    clock: dict[str, Any] | None = None  # of a long table: see `long.clock_of`

    def observed(self, name: str) -> int:
        """The number of cells of column `name` that hold a value; 0 if the site lacks the column."""
        return self.columns[name].observed if name in self.columns else 0

    def to_dict(self) -> dict[str, Any]:
        """The summary as plain containers, for JSON."""
        return vars(self) | {"columns": {name: {**vars(each)} for name, each in self.columns.items()}}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "SiteSummary":
        """The inverse of `to_dict`."""
        columns = {name: ColumnSummary(**column) for name, column in saved["columns"].items()}
        return cls(**{**saved, "columns": columns})


def summarise(table: pd.DataFrame, types: Types = None) -> SiteSummary:
    """The exact summary of a site's cleaned table. What may leave the site is `federation.coarsening`'s.

    >>> summarise(pd.DataFrame({"weight": [61.5, 70.5, None]})).columns["weight"].mean
    66.0
    """
    columns = {
        str(name): summarise_cells(cells.dropna(), declared_type(str(name), types)) for name, cells in table.items()
    }
    return SiteSummary(len(table), with_units(columns, table))


def with_units(columns: Mapping[str, ColumnSummary], table: pd.DataFrame) -> dict[str, ColumnSummary]:
    units, parts = (table.attrs.get(each, {}) for each in (UNITS, PARTS))
    return {
        name: replace(each, unit=units.get(name, "") * each.numeric, parts=parts.get(name_key(name), ""))
        for name, each in columns.items()
    }


def refuse_identifier(cells: pd.Series, where: str) -> None:
    """Refuse a column of levels that names rows instead of grouping them. The message holds no label."""
    distinct, observed = cells.nunique(), cells.count()
    # With many levels a small site sees most of them once, so one repeat among few rows shows a category.
    unique = distinct == observed or (distinct > 10 * _IDENTIFIER_LEVELS and distinct > _IDENTIFIER_SHARE * observed)
    if distinct > MAX_LEVELS or (unique and distinct >= _IDENTIFIER_LEVELS):
        raise DataError(
            f"{where} has {distinct:,} different values in {observed:,} rows, so it looks like an identifier, a date "
            f"or free text, not a category (the limit is {MAX_LEVELS:,} levels, and they must recur). Leave the column "
            "out of the graph (in discovery, with dataset.exclude), group its values, turn it into numbers, or list "
            "its levels in dataset.types."
        )


def summarise_cells(cells: pd.Series, declared: Declared) -> ColumnSummary:
    if cells.empty:
        return ColumnSummary(observed=0)
    recognised = (each.recognise(cells) for each in COLUMN_TYPES.values())
    kind = declared.type or next(filter(None, recognised), None)
    return COLUMN_TYPES[kind].summarise(cells, declared) if kind else summarise_values(cells, declared)


def summarise_values(cells: pd.Series, declared: Declared) -> ColumnSummary:
    """Of labels or numbers. Which of the two they are may show only when the sites' summaries meet."""
    categorical = isinstance(cells.dtype, pd.CategoricalDtype) and not declared.numeric
    ordered = categorical and bool(cells.cat.ordered)
    values = cells if cells.dtype == float else pd.Series(np.asarray(cells)).infer_objects()
    numeric = pd.api.types.is_numeric_dtype(values)
    if declared.numeric and not numeric:
        raise DataError(f'Column "{cells.name}" is declared {declared.type} in dataset.types, but it holds text.')
    summary = summarise_numbers(values.to_numpy(np.float64), cells.name) if numeric else ColumnSummary(len(values))
    if declared.discrete or categorical or not numeric:
        if declared.levels is None:
            refuse_identifier(values, f'Column "{cells.name}"')
    elif not _may_be_discrete(values.to_numpy(np.float64), declared):
        return summary
    counts = _level_counts(cells if ordered else values, ordered)
    return replace(summary, levels=list(counts), counts=list(counts.values()), categorical=categorical, ordered=ordered)


def _may_be_discrete(values: np.ndarray, declared: Declared) -> bool:
    if declared.type not in (None, "count"):
        return False
    distinct, counts = np.unique(values, return_counts=True)
    return has_few_levels(distinct, counts) or (declared.type is None and may_be_codes(distinct, counts))


def _level_counts(cells: pd.Series, ordered: bool) -> dict[Level, int]:
    counts: Counter[Level] = Counter()
    codes, values = (cells.cat.codes, cells.cat.categories) if ordered else factorized(cells)
    for value, count in zip(values, np.bincount(codes, minlength=len(values)), strict=True):
        counts[as_level(value)] += int(count)
    # Sorting hides the order in which the rows came.
    return counts if ordered else {level: counts[level] for level in in_order(counts)}


def summarise_numbers(values: np.ndarray, name: object = None) -> ColumnSummary:
    with np.errstate(over="ignore", invalid="ignore"):
        mean, variance = float(values.mean()), float(values.var())
    if not np.isfinite(variance):
        raise DataError(f'Column "{name}" holds infinite or enormous values. Rescale it, or mark them as missing.')
    whole = bool((values == np.rint(values)).all() and np.abs(values).max() < EXACT_INTEGERS)
    logs = np.log(np.abs(values[values != 0])) if values.any() else np.zeros(1)
    constant = values.min() == values.max()
    return ColumnSummary(
        observed=len(values),
        numeric=True,
        mean=float(values[0]) if constant else mean,
        variance=0.0 if constant else variance,
        whole=whole,
        negative=bool((values < 0).any()),
        above_one=bool((values > 1).any()),
        zeros=int((values == 0).sum()),
        beside_zero=_beside_zero(values, whole),
        log_mean=float(logs.mean()),
        log_variance=float(logs.var()),
    )


def _beside_zero(values: np.ndarray, whole: bool) -> int:
    if whole:
        return int(max((values == 1).sum(), (values == -1).sum()))
    distinct, counts = np.unique(values[values != 0], return_counts=True)
    return int(counts[np.argsort(np.abs(distinct))[:2]].max()) - 1


def described_parts(summaries: Mapping[str, SiteSummary], name: str) -> Parts:
    """Column `name` at the sites that describe some of its values, with `observed` as the number of those."""
    parts = {site: summary.columns[name] for site, summary in summaries.items() if summary.observed(name)}
    return {
        site: replace(part, observed=part.observed - part.withheld) if part.withheld else part
        for site, part in parts.items()
        if part.withheld < part.observed or part.levels
    }


def pooled_counts(parts: Parts) -> dict[Level, int]:
    """Counts over all sites, each level under its commonest spelling."""
    # A site that holds both "Aa" and "aa" means them to differ.
    exact = any(len(set(map(level_key, part.levels))) < len(part.levels) for part in parts.values())
    spellings: dict[Level, Counter[Level]] = {}
    for part in parts.values():
        for level, count in zip(part.levels, part.counts, strict=True):
            spellings.setdefault(level if exact else level_key(level), Counter())[level] += count
    return {max(in_order(each), key=each.__getitem__): each.total() for each in spellings.values()}


def counted_as_codes(parts: Parts) -> bool:
    """Whether a column is whole numbers everywhere, and many codes at the sites that sent counts."""
    if not all(part.whole for part in parts.values()) or not any(part.levels for part in parts.values()):
        return False
    histogram = pooled_histogram(parts)
    return are_codes(*histogram) and not has_few_levels(*histogram)


def pooled_histogram(parts: Parts) -> tuple[np.ndarray, np.ndarray]:
    values, counts = np.array(sorted(pooled_counts(parts).items()), dtype=np.float64).T
    return values, counts

"""A site's summary in which no label, count, flag or moment rests on a few people, and the cells that it withholds."""

import math
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedcm_lightning.tables.columns import COLUMN_TYPES, Declared
from fedcm_lightning.tables.labels import Level, as_level, factorized, in_order
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.quantiles import grouped
from fedcm_lightning.tables.summary import ColumnSummary, summarise_cells, summarise_numbers
from fedcm_lightning.tables.types.date import Date, days


class Column:
    """The cells of one column that hold a value, at one site. `labels` is None unless they may be levels."""

    def __init__(self, cells: pd.Series, people: People, declared: Declared) -> None:
        present = pd.notna(cells.array)
        self.rows, self.gaps = len(cells), people[~present]
        self.cells = (cells if present.all() else cells[present]).reset_index(drop=True)
        self.people, self.declared = people[present], declared
        self.exact = summarise_cells(self.cells, declared)
        kind = COLUMN_TYPES.get(self.exact.type or "")
        self.labels = kind.labels(self.cells) if kind else self.cells if self.exact.levels else None

    @property
    def numbers(self) -> np.ndarray | None:
        if not self.exact.numeric:
            return None
        cells = days(self.cells) if self.exact.type in Date.declared_as else self.cells
        return np.asarray(cells, dtype=np.float64)

    @cached_property
    def tally(self) -> "Tallies":
        assert self.labels is not None
        codes, values = factorized(self.labels)
        people = self.people[self.labels.index.to_numpy()].in_groups(codes, len(values))
        return Tallies([*map(as_level, values)], people, np.bincount(codes, minlength=len(values)), codes)


class Tallies(NamedTuple):
    """Each label's people and rows, and the label of each labelled cell."""

    levels: list[Level]
    people: np.ndarray
    rows: np.ndarray
    codes: np.ndarray


def coarsened(column: Column, is_quantity: bool, named: Collection[Level]) -> tuple[ColumnSummary, np.ndarray]:
    """The summary, and which of the cells it withholds. `named` are the labels that the study may know."""
    exact, people, withheld = column.exact, column.people, np.zeros(len(column.cells), bool)
    if not len(withheld):
        return exact, withheld
    fields: dict = {}
    if column.labels is not None and not is_quantity:
        fields, withheld[column.labels.index] = _levels(column, named)
    elif (numbers := column.numbers) is not None:
        fields, withheld = _quantity(numbers, people, column.gaps.are_few)
    if not people.are_enough:
        fields, withheld[:] = _order(column, named), True
    elif exact.type:
        fields |= COLUMN_TYPES[exact.type].groups(column.cells, people)
    # Training has to know that there are gaps, and not how few.
    gaps = people.at_least(len(column.gaps.numbers)) if column.gaps.are_few else len(column.gaps.numbers)
    observed = max(column.rows - gaps, min(column.rows - 1, people.fewest) if gaps else 0, 1)
    hidden = observed if withheld.all() else min(observed - 1, people.at_least(int(withheld.sum())))
    fields |= {"observed": observed, "withheld": hidden, "zeros": min(fields.get("zeros", 0), observed)}
    fields["counts"] = [min(column.rows, each) for each in fields.get("counts", ())]
    return ColumnSummary(**outline(exact) | fields, gaps_rounded=column.gaps.are_few), withheld


def outline(exact: ColumnSummary) -> dict:
    """The fields that say how a column was saved, and nothing of what it holds."""
    kept = ("observed", "numeric", "categorical", "ordered", "colour", "side", "type")
    return {name: getattr(exact, name) for name in kept}


def _levels(column: Column, named: Collection[Level]) -> tuple[dict, np.ndarray]:
    """Where a count is too small to send, the others are rounded, or it could be had by subtracting them.

    Rounding still narrows it down, so the few cells whose labels the study may not know count as the commonest.
    """
    assert column.labels is not None
    people, tally, rows = column.people, column.tally, column.tally.rows.copy()
    is_common = tally.people >= people.fewest
    rounds = not is_common.all() or column.gaps.are_few or column.exact.type
    unnamed = (~is_common & np.array([each not in named for each in tally.levels], bool))[tally.codes]
    if people[column.labels.index.to_numpy()[unnamed]].are_few:
        rows[tally.people.argmax()] += unnamed.sum()
    rows = people.rounded(rows) if rounds else rows
    counts = dict.fromkeys(_order(column, named).get("levels", ()), 0)
    for level, count in zip(np.array(tally.levels, object)[is_common], rows[is_common].tolist(), strict=True):
        counts[level] = counts.get(level, 0) + count
    levels = [*counts] if column.exact.ordered else in_order(counts)
    fields: dict = {"levels": levels, "counts": [counts[each] for each in levels]}
    if column.exact.numeric and is_common.any():
        fields = _moments(np.repeat(np.array(levels, float), fields["counts"]), people.fewest) | fields
    return fields, ~is_common[tally.codes]


def _order(column: Column, named: Collection[Level]) -> dict:
    """That of an ordered categorical's labels, which the table states whether or not a row has them."""
    levels = [each for each in column.exact.levels if each in named] if column.exact.ordered else []
    return {"levels": levels, "counts": [0] * len(levels)} if levels else {}


def _quantity(values: np.ndarray, people: People, few_gaps: bool) -> tuple[dict, np.ndarray]:
    """Leaves out the few numbers that alone would set a flag, make up the variance or move the mean of a heap."""
    kept = np.arange(len(values))
    while len(kept):
        own, theirs = values[kept], people[kept]
        distinct, counts = np.unique(own, return_counts=True)
        groups = [own < 0, own > 1, own % 1 > 0, own == 0, own != distinct[counts.argmax()], own == own]
        if (small := next((each for each in groups if theirs[each].are_few), None)) is None:
            means, sizes, small = grouped(own, theirs)
            if not theirs[small].are_few:
                exact = len(kept) == len(values) and not few_gaps
                shape = {"means": means, "sizes": sizes if exact else people.rounded(np.array(sizes, int)).tolist()}
                moments = _moments(own, people.fewest, theirs)
                moments |= _blurred(moments["mean"], moments["variance"]) if len(kept) < len(values) else {}
                return moments | shape, np.bincount(kept, minlength=len(values)) == 0
        kept = kept[~small]
    return {}, np.ones(len(values), bool)


def _blurred(mean: float, variance: float) -> dict:
    """Later sums take in the numbers that a summary leaves out, so exact moments would give those by subtraction."""
    if not variance:
        return {}
    step = 2.0 ** math.floor(math.log2(variance) / 2 - 1)
    return {"mean": round(mean / step) * step, "variance": 2 ** (round(4 * math.log2(variance)) / 4)}


def _moments(values: np.ndarray, fewest: int, people: People | None = None) -> dict:
    """Without `people`, the values stand for counts that have passed already."""
    found = summarise_numbers(values)
    shape = {} if people else dict(zip(("means", "sizes"), grouped(values, People.one_each(len(values))), strict=False))
    kept = ("mean", "variance", "whole", "negative", "above_one", "zeros", "log_mean", "log_variance")
    beside_zero = found.beside_zero and min(len(values), max(found.beside_zero, fewest))
    return {name: getattr(found, name) for name in kept} | shape | {"beside_zero": beside_zero}

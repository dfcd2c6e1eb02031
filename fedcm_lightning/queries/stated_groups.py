"""Subgroups that were stated in advance: each is a question of its own, and a test asks whether they differ."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import pandas as pd

from fedcm_lightning.errors import QueryError
from fedcm_lightning.estimands.pooling import pooled
from fedcm_lightning.estimands.questions import column_of
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.tables import ColumnType, Numeric
from fedcm_lightning.tables.agreement import Agreement

MOST_GROUPS = 12  # of one covariate
COLUMNS = ["covariate", "group", "estimate", "low", "high", "p_value", "p_interaction"]


def stated_groups(agreement: Agreement, by: Any, given: Any, ask: Callable[[dict[str, Any]], Effect]) -> pd.DataFrame:
    """A covariate's groups share nobody, so their estimates are compared as independent ones, by Cochran's Q."""
    stated = by if isinstance(by, Mapping) else dict.fromkeys(by if isinstance(by, list | tuple) else [by])
    groups = {name: [*_groups(column_of(agreement, str(name)), cuts)] for name, cuts in stated.items()}
    for name, own in groups.items():
        if name in (given or ()) or len(own) > MOST_GROUPS:
            raise QueryError(f'"{name}" must have at most {MOST_GROUPS} groups, and be no part of given=.')
    lines, about = [], {}
    for name, own in groups.items():
        effects = {label: ask({**(given or {}), name: condition}) for label, condition in own}
        told = [
            (each.linked[1], each.standard_error) for each in effects.values() if each.linked and each.standard_error
        ]
        test = pooled(*zip(*told, strict=True)).p_value if told[1:] else None
        for label, each in effects.items():
            lines.append([name, label, each.estimate, *(each.interval or (None, None)), each.p_value, test])
            about["scale"] = each.scale
    table = pd.DataFrame(lines, columns=COLUMNS).astype(dict.fromkeys(COLUMNS[2:], float))
    table.attrs |= about
    return table


def _groups(column: ColumnType, cuts: Any) -> Iterator[tuple[str, Any]]:
    if cuts is None and column.levels:
        yield from ((str(each), each) for each in column.levels)
        return
    cuts = cuts if isinstance(cuts, list | tuple) else [cuts]
    numbers = all(isinstance(each, int | float) for each in (*cuts, *column.levels))
    if not (cuts and numbers and (column.levels or isinstance(column, Numeric))) or [*cuts] != sorted({*cuts}):
        raise QueryError(
            f'"{column.name}" is {column.describe()}. Subgroups take a label alone, or a number with the rising values '
            "that cut it: {sex: null, age: [50, 65]}."
        )
    for low, high in pairwise([-math.inf, *cuts, math.inf]):
        ends = {"min": low, "max": high - 1e-4 * getattr(column, "std", 1.0)}
        words = (f"from {low:g}" * (low > -math.inf), f"below {high:g}" * (high < math.inf))
        yield " to ".join(filter(None, words)), {key: each for key, each in ends.items() if math.isfinite(each)}

"""Questions about a long table: a plan for the treatment in every period, and an outcome by some time."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedcm_lightning.config.settings import Query
from fedcm_lightning.errors import SMALLEST_COUNT, QueryError, some
from fedcm_lightning.estimands.estimand import Assignment, Estimand
from fedcm_lightning.tables import ColumnType, Discrete, Numeric
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.long import NO_EVENT
from fedcm_lightning.tables.types.period import Period

KEYS = frozenset({"if", "shift", "grace"})  # one of which marks a mapping as a plan


def drifting(column: ColumnType, stated: Mapping[str, Any]) -> Assignment:
    """A plan that starts from the treatment's own course."""
    shift, grace = stated.get("shift"), stated.get("grace")
    if stated.keys() == {"shift"} and isinstance(shift, int | float) and math.isfinite(shift):
        if shift and not isinstance(column, Numeric):
            raise QueryError(f'Only a number can be shifted, and "{column.name}" is {column.describe()}.')
        return Assignment(0.0, shift=shift / column.std if isinstance(column, Numeric) else 0.0)
    if stated.keys() == {"value", "grace"} and isinstance(grace, int) and grace >= 0 and column.levels:
        return Assignment(column.encode_value(stated["value"]), grace=grace)
    raise QueryError(
        f'A plan for "{column.name}" reads {{"shift": 0.5}}, or for a level {{"value": 1, "grace": 2}} with a whole '
        f"number of periods, not {dict(stated)!r}."
    )


def over_time(agreement: Agreement, period: Period, estimand: Estimand, query: Query) -> Estimand:
    """With its periods; and for the event, with its times and its cause."""
    schema, name = agreement.schema, estimand.outcome.column
    for key in (each for each in ("population", "instrument", "via", "rows") if getattr(query, each) is not None):
        raise QueryError(f"A long table answers effects of plans and curves of risk, and takes no {key}=.")
    past = period.past
    if unset := [
        each
        for each in estimand.treatments
        if each == period.event or (each in past and each not in {*period.baseline} - {*period.upstream})
    ]:
        raise QueryError(
            f"{some(unset)} can't be set. A treatment changes from period to period, or is a baseline covariate that "
            "has a node of its own and causes no other."
        )
    if confounded := [each for each in estimand.treatments if each in period.confounded]:
        raise QueryError(
            f"The graph gives {some(confounded)} a hidden cause in common with another column, so a long table can't "
            "say what setting it would do."
        )
    for each in (each for each in estimand.treatments if each in past):
        if not all(world[each].is_fixed for world in estimand.worlds):
            raise QueryError(f'"{each}" is constant within each unit, so it takes a value and no plan.')
    if name in (*past, *estimand.treatments):
        raise QueryError(f'"{name}" is a treatment or belongs to the past, so it can\'t be the outcome.')
    if late := [each.column for each in estimand.given if each.column not in period.baseline]:
        raise QueryError(f"In a long table, given= takes baseline covariates, and {some(late)} changes over time.")
    stated = query.at if query.times is None else query.times
    if stated is None and name == period.event and estimand.scale != "hazard_ratio":
        raise QueryError(f'"{name}" is an event. Say by when, with at= up to {period.edges[-1]:g}.')
    try:
        times = tuple(map(float, np.atleast_1d(period.edges[-1] if stated is None else stated)))
    except (TypeError, ValueError):
        times = ()
    passed = [(each - period.start) / period.step for each in times]
    whole = name == period.event or all(math.isclose(each, round(each)) for each in passed)
    if (
        not times
        or not (whole and min(passed) >= 0 < max(passed) <= period.count + 1e-9)
        or (query.times is None and times[1:])
    ):
        raise QueryError(
            f"A row stands for the period that starts at its time, so at must be the end of one: from "
            f"{period.edges[1]:g} to {period.edges[-1]:g}, in steps of {period.step:g}. It is {stated!r}."
        )
    estimand = replace(estimand, periods=math.ceil(max(passed) - 1e-9))
    if name != period.event:
        return estimand
    if query.level is not None or query.outcome_range is not None:
        raise QueryError(f'"{name}" is an event, which takes at= and cause=, not level= or outcome_range=.')
    if not (causes := causes_in(column := schema[name])):
        raise QueryError(f'"{name}" has no events, or fewer people have one than the smallest count. {SMALLEST_COUNT}')
    if query.cause is not None and (level := int(column.encode_value(query.cause))) not in causes:
        raise QueryError(f'"{name}" has no cause {query.cause!r}.')
    return replace(estimand, times=times, cause=None if query.cause is None else causes.index(level))


def causes_in(event: ColumnType) -> list[int]:
    """The levels of a long table's event that are causes."""
    assert isinstance(event, Discrete)
    return [at for at in range(len(event.levels)) if at != event.index(NO_EVENT)]

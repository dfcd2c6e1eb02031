"""From a question in the user's own names, labels and units to an encoded one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, get_args

import numpy as np

from fedcm_lightning.config.settings import Query
from fedcm_lightning.errors import SMALLEST_COUNT, QueryError, closest, some
from fedcm_lightning.estimands import plans
from fedcm_lightning.estimands.estimand import NEAR, Assignment, Condition, Estimand, Outcome
from fedcm_lightning.estimands.measures import Scale
from fedcm_lightning.estimands.rows import covariates_in, read_rows
from fedcm_lightning.graph import identify
from fedcm_lightning.tables import ColumnType, Discrete, Numeric, Schema
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.types.period import period_of
from fedcm_lightning.tables.types.survival import Survival
from fedcm_lightning.tables.visits import edges_across

CURVE_POINTS = 11

Setting = dict[str, Any]


def column_of(agreement: Agreement, name: str) -> ColumnType:
    if name in agreement.schema:
        return agreement.schema[name]
    for score in (each for each in agreement.schema.scores.values() if each.of == name):
        raise QueryError(
            f'"{name}" is {score.described}. It can confound or mediate, and be no other part of a question.'
        )
    if name in agreement.graph.nodes:
        raise QueryError(
            f'"{name}" stands for several columns. Name one of them: {", ".join(agreement.graph.columns(name))}.'
        )
    raise QueryError(
        f'The run has no variable "{name}"{closest(name, agreement.schema)}. It has: {", ".join(agreement.schema)}.'
    )


def encode_setting(agreement: Agreement, setting: Mapping[str, Any] | None, what: str) -> dict[str, float]:
    return {name: column_of(agreement, name).encode_value(value) for name, value in _entries(setting, what).items()}


def _entries(setting: Mapping[str, Any] | None, what: str) -> dict[str, Any]:
    if setting is not None and not isinstance(setting, Mapping):
        raise QueryError(f"{what} must map variables to values, as in {{X: 1}}, not {setting!r}.")
    return {str(name): value for name, value in (setting or {}).items()}


def conditions(agreement: Agreement, given: Mapping[str, Any] | None, what: str = "given") -> tuple[Condition, ...]:
    """Each entry is a value, a list of values, or a range with "min" and "max"."""
    return tuple(_condition(column_of(agreement, name), value) for name, value in _entries(given, what).items())


def _condition(column: ColumnType, stated: Any) -> Condition:
    if not isinstance(stated, Mapping):
        listed = list(stated) if isinstance(stated, list | tuple | set | np.ndarray) else [stated]
        if not listed:
            raise QueryError(f'The condition on "{column.name}" lists no value.')
        near = isinstance(column, Numeric) and not (column.integer and listed[1:])
        return Condition(column.name, tuple(sorted({*map(column.encode_value, listed)})), reach=NEAR * near)
    if not stated or not {*stated} <= {"min", "max"}:
        raise QueryError(f'A range of "{column.name}" takes "min", "max" or both, not {dict(stated)!r}.')
    if isinstance(column, Numeric):
        anywhere = replace(column, low=None, high=None, integer=False)
        ends = (
            anywhere.encode_value(stated[key]) if key in stated else end
            for key, end in (("min", -math.inf), ("max", math.inf))
        )
        return Condition(column.name, (), *ends)
    if not isinstance(column, Discrete) or column.scores is None:
        raise QueryError(f'"{column.name}" is {column.describe()}, which has no order. List the values that you mean.')
    scores = column.scores
    low, high = (
        end
        if (value := stated.get(key)) is None
        else value
        if isinstance(value, int | float) and not isinstance(column.levels[0], str)
        else scores[int(column.encode_value(value))]
        for key, end in (("min", -math.inf), ("max", math.inf))
    )
    if not (levels := tuple(float(index) for index, score in enumerate(scores) if low <= score <= high)):
        raise QueryError(f'The condition has no support: no level of "{column.name}" lies in {dict(stated)!r}.')
    return Condition(column.name, levels)


def _assignment(agreement: Agreement, name: str, stated: Any) -> Assignment:
    column = column_of(agreement, name)
    if not isinstance(stated, Mapping):
        return Assignment(column.encode_value(stated))
    if (is_long := period_of(agreement.schema)) and "if" not in stated:
        return plans.drifting(column, stated)
    if not is_long and stated.keys() & {"shift", "grace", "stay"}:
        raise QueryError(f'A plan for "{name}" with a shift, a grace period or "stay" takes a long table.')
    if {each for each in stated if not (is_long and each == "stay")} != {"if", "then", "else"} or not stated["if"]:
        raise QueryError(
            f'A rule for "{name}" reads {{"if": {{"L": {{"min": 200}}}}, "then": 1, "else": 0}}, not {dict(stated)!r}.'
        )
    when, graph = conditions(agreement, stated["if"], '"if"'), agreement.graph
    if late := [each.column for each in when if graph.node_of(each.column) in graph.descendants([graph.node_of(name)])]:
        raise QueryError(f"A rule for \"{name}\" can't read {some(late)}, which doesn't come before it.")
    return Assignment(
        column.encode_value(stated["then"]), when, column.encode_value(stated["else"]), stay=bool(stated.get("stay"))
    )


def treatment_names(agreement: Agreement, treatment: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(map(str, treatment)) if isinstance(treatment, list | tuple) else (str(treatment),)
    if not names or len(set(names)) < len(names):
        raise QueryError(f"Name at least one treatment, and each only once, not {treatment!r}.")
    columns = [column_of(agreement, name) for name in names]
    for each in (each for each in columns if isinstance(each, Discrete)):
        _require_told(each)
    return tuple(each.name for each in columns)


def contrast(schema: Schema, treatments: Sequence[str], values: Any) -> tuple[Setting, Setting]:
    """The two settings to compare. Several treatments take two tuples or two mappings, or a pair for each by name."""
    if values is None:
        values = {name: _two_levels(schema[name]) for name in treatments}
    try:
        if isinstance(values, Mapping) and values.keys() == set(treatments):
            values = list(zip(*(values[name] for name in treatments), strict=True))
        before, after = (_setting(treatments, each) for each in (() if isinstance(values, str) else values))
    except (TypeError, ValueError) as error:
        shape = (
            "(before, after)"
            if len(treatments) == 1
            else f"(before, after), each with a value for {', '.join(treatments)}"
        )
        raise QueryError(f"values must be {shape}, not {values!r}.") from error
    return before, after


def _setting(treatments: Sequence[str], values: Any) -> Setting:
    if isinstance(values, Mapping) and (plans.KEYS.isdisjoint(values) or values.keys() == {*treatments}):
        values = [values[name] for name in treatments] if values.keys() == set(treatments) else []
    return dict(zip(treatments, values if isinstance(values, list | tuple) else [values], strict=True))


def _two_levels(column: ColumnType) -> Sequence[Any]:
    if isinstance(column, Discrete) and len(column.levels) == 2:
        return column.levels
    raise QueryError(f'"{column.name}" is {column.describe()}, so say which two values to compare: values=[a,b].')


def one_unit(column: ColumnType) -> tuple[Any, Any] | None:
    """Two neighbouring values of a number, where an effect is for each unit of it."""
    if isinstance(column, Numeric) and column.kind in ("continuous", "count"):
        start = min(round(column.mean), math.inf if column.high is None else column.high - 1)
        return start, start + 1
    numbers = isinstance(column, Discrete) and not isinstance(column.levels[0], str)
    return (column.levels[len(column.levels) // 2 - 1], column.levels[len(column.levels) // 2]) if numbers else None


def default_doses(column: ColumnType) -> list[Any]:
    """Every level, or an even grid over the bulk of the values."""
    if isinstance(column, Discrete):
        return list(column.levels)
    return column.decode(np.linspace(-1.5, 1.5, CURVE_POINTS)).drop_duplicates().tolist()


def ask(agreement: Agreement, settings: Sequence[Setting], query: Query) -> Estimand:
    """`settings` stand in the place of the query's treatments and values."""
    column = column_of(agreement, str(query.outcome))
    if column.kind == "image":
        raise QueryError(
            f'"{column.name}" is an image, which has no mean. Draw samples under each intervention instead.'
        )
    if query.scale not in (None, *get_args(Scale)):
        raise QueryError(f"scale must be one of {', '.join(get_args(Scale))}, not {query.scale!r}.")
    worlds = tuple({name: _assignment(agreement, name, value) for name, value in each.items()} for each in settings)
    scale: Scale = query.scale or "difference"
    estimand = Estimand(worlds, Outcome(column.name), conditions(agreement, query.given), scale=scale)
    if period := period_of(agreement.schema):
        estimand = plans.over_time(agreement, period, estimand, query)
        return estimand if estimand.times else _untimed(estimand, column, query.model_copy(update={"at": None}))
    estimand = with_outcome(agreement, estimand, query)
    if query.via is not None:
        estimand = replace(estimand, mediators=_mediators(agreement, query.via))
    if query.instrument is not None:
        estimand = replace(estimand, instrument=column_of(agreement, query.instrument).name)
    if query.population is not None:
        encoded = covariates_in(agreement, read_rows(agreement, query.population, "The population")[1], estimand)
        if gaps := [name for name, values in encoded.items() if np.isnan(values).any()]:
            raise QueryError(f"The population has missing cells in {some(gaps)}. Fill them, or drop those rows.")
        if not encoded:
            raise QueryError("The population has no column on which the answer depends.")
        estimand = replace(estimand, population={name: values.tolist() for name, values in encoded.items()})
    others = [each.column for each in estimand.given_in_both_arms]
    identify(agreement.graph, estimand.treatments, column.name, others)  # refuses a malformed question
    return estimand


def with_outcome(agreement: Agreement, estimand: Estimand, query: Query) -> Estimand:
    """With what the query says of its outcome: the times and the cause, the level, or the range."""
    column = agreement.schema[estimand.outcome.column]
    return (
        _timed(agreement, estimand, column, query)
        if isinstance(column, Survival)
        else _untimed(estimand, column, query)
    )


def _mediators(agreement: Agreement, via: Any) -> tuple[str, ...]:
    """A wide column mediates through its scores."""
    named, scores = [*map(str, via)] if isinstance(via, list | tuple) else [str(via)], agreement.schema.scores
    columns = {name: [score for score, each in scores.items() if each.of == name] for name in named}
    kept = (name for name in named if name in agreement.schema or not columns[name])
    return treatment_names(agreement, [*kept, *chain(*columns.values())])


def _untimed(estimand: Estimand, column: ColumnType, query: Query) -> Estimand:
    if (
        query.at is not None
        or query.times is not None
        or query.cause is not None
        or estimand.scale in ("rmst", "hazard_ratio")
    ):
        raise QueryError(
            f'at=, times=, cause=, "rmst" and "hazard_ratio" are for a time to an event, and "{column.name}" is '
            f"{column.describe()}. Declare a survival type in dataset.types."
        )
    if isinstance(column, Discrete):
        estimand = _discrete(estimand, column, query.level)
    elif query.level is not None:
        raise QueryError(f'level= picks a level of a categorical outcome, and "{column.name}" is {column.describe()}.')
    elif isinstance(column, Numeric):
        estimand = replace(estimand, limits=_limits(column, query.outcome_range))
    if estimand.scale == "odds_ratio" and not estimand.is_risk:
        raise QueryError(f'An odds ratio needs an event, and "{column.name}" is {column.describe()}. Name a level=.')
    return estimand


def _timed(agreement: Agreement, estimand: Estimand, column: Survival, query: Query) -> Estimand:
    (start, second, *_), end, graph = edges_across(agreement.schema, column.name), column.edges[-1], agreement.graph
    nodes = {graph.node_of(name) for name in estimand.treatments}
    later = graph.ordered(node for node in nodes if not nodes.isdisjoint(graph.ancestors([node]) - {node}))
    if later and not column.has_visits:
        raise QueryError(
            f"{some(later)} follows from an earlier treatment, and doesn't exist for those who had left by then. Train "
            f"with the time of each later visit's columns, as in dataset.measured_at={{{later[0]}:90}}. A time of 0 "
            "says that a column was known before the follow-up began."
        )
    if query.level is not None or query.outcome_range is not None:
        raise QueryError(
            f'"{column.name}" is a time to an event, which takes at= and cause=, not level= or outcome_range=.'
        )
    stated = query.at if query.times is None else query.times
    if stated is None and estimand.scale != "hazard_ratio":
        raise QueryError(
            f'"{column.name}" is a time to an event. Say by when, with at= up to {end:.4g}, or ask for '
            'scale="hazard_ratio".'
        )
    try:
        times = tuple(map(float, np.atleast_1d(end if stated is None else stated)))
    except (TypeError, ValueError):
        times = ()
    if (
        not times
        or not all(each >= 0 for each in times)
        or (query.times is None and (times[1:] or (second and not times[0])))
    ):
        raise QueryError(f"at must be one time above 0, and times a list of times, not {stated!r}.")
    if max(times) > end:
        raise QueryError(
            f'The time {max(times):g} is beyond the follow-up of "{column.name}", which ends at {end:.6g}.'
        )
    if start >= max(times) and second > start:
        raise QueryError(f'Hardly anyone is at risk of "{column.name}" before {start:.6g}. Ask about a later time.')
    cause = None if query.cause is None else column.cause_number(query.cause)
    withheld = cause in column.rare or len(column.rare) == len(column.causes)
    return replace(estimand, times=times, cause=cause, withheld=withheld)


def _discrete(estimand: Estimand, column: Discrete, level: Any) -> Estimand:
    """The study never saw the levels that too few people have, so an estimate about those would be a false zero."""
    common = [at for at in range(len(column.levels)) if at not in column.rare]
    if column.coarse and len(column.levels) == 1:  # the event is whatever else the few have
        values: tuple[float, ...] = (float(column.index(1 if level is None else level) == 0),)
    else:
        values = worth(column, level)
    if not column.coarse or len({values[at] for at in common}) > 1:
        return replace(estimand, outcome=Outcome(column.name, values))
    if not {*values} <= {0, 1}:
        _require_told(column)
    return replace(estimand, outcome=Outcome(column.name, (values[common[0]],) * len(values)), withheld=True)


def _require_told(column: Discrete) -> None:
    if column.coarse and len(column.levels) - len(column.rare) < 2:
        raise QueryError(
            f"The answer would rest on fewer people than the smallest count, since hardly anyone differs from the "
            f'others in "{column.name}". {SMALLEST_COUNT}'
        )


def worth(column: Discrete, level: Any) -> tuple[float, ...]:
    """The chance of `level`; without one, the mean of numbers, or the chance of the second of two labels."""
    if level is None and not isinstance(column.levels[0], str) and column.scores is not None:
        return tuple(map(float, column.scores))
    if level is None and len(column.levels) != 2:
        raise QueryError(
            f'"{column.name}" is {column.describe()}, so say which level\'s probability you mean: level=...'
        )
    index = 1 if level is None else column.encode_value(level)
    return tuple(float(each == index) for each in range(len(column.levels)))


def _limits(column: Numeric, outcome_range: Sequence[float] | None) -> tuple[float, float]:
    if outcome_range is None:
        return -math.inf, math.inf
    try:
        low, high = map(float, outcome_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise QueryError(f"outcome_range must be two finite numbers, (lowest, highest), not {outcome_range!r}.")
    return (low - column.mean) / column.std, (high - column.mean) / column.std


def compared(agreement: Agreement, query: Query) -> tuple[Setting, Setting]:
    treatments = treatment_names(agreement, query.treatment or ())
    per_unit = query.values is None and query.instrument and one_unit(agreement.schema[treatments[0]])
    return contrast(agreement.schema, treatments, per_unit or query.values)


def check_question(agreement: Agreement, query: Query) -> None:
    """Refuse a malformed question before any training."""
    ask(agreement, compared(agreement, query), query)
    if query.rows is not None:
        read_rows(agreement, query.rows, "rows")

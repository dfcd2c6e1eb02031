"""From a question in the user's own names, labels and units to an encoded one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcm_lightning.agreement import Agreement
from fedcm_lightning.data import ColumnType, Discrete, Numeric, Schema
from fedcm_lightning.errors import QueryError, closest
from fedcm_lightning.graph import identify
from fedcm_lightning.queries.expectation import Question
from fedcm_lightning.settings import Query

CURVE_POINTS = 11

Setting = dict[str, Any]


@dataclass(frozen=True)
class Asked:
    """`question` and its `settings` of the treatments are encoded; an answer times `unit` plus `zero` is the user's."""

    question: Question
    settings: tuple[dict[str, float], ...]
    unit: float
    zero: float

    @property
    def span(self) -> float:
        """The widest that an encoded effect can be."""
        worth, (low, high) = self.question.worth, self.question.limits
        return max(worth) - min(worth) if worth else high - low


def column_of(agreement: Agreement, name: str) -> ColumnType:
    if name in agreement.schema:
        return agreement.schema[name]
    if name in agreement.graph.nodes:
        raise QueryError(
            f'"{name}" stands for several columns. Name one of them: {", ".join(agreement.graph.columns(name))}.'
        )
    raise QueryError(
        f'The run has no variable "{name}"{closest(name, agreement.schema)}. It has: {", ".join(agreement.schema)}.'
    )


def encode_setting(agreement: Agreement, setting: Mapping[str, Any] | None, what: str) -> dict[str, float]:
    if setting is not None and not isinstance(setting, Mapping):
        raise QueryError(f"{what} must map variables to values, as in {{X: 1}}, not {setting!r}.")
    return {str(name): column_of(agreement, str(name)).encode_value(value) for name, value in (setting or {}).items()}


def treatment_names(agreement: Agreement, treatment: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(map(str, treatment)) if isinstance(treatment, list | tuple) else (str(treatment),)
    if not names or len(set(names)) < len(names):
        raise QueryError(f"Name at least one treatment, and each only once, not {treatment!r}.")
    return tuple(column_of(agreement, name).name for name in names)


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
    if isinstance(values, Mapping):
        values = [values[name] for name in treatments] if values.keys() == set(treatments) else []
    return dict(zip(treatments, values if isinstance(values, list | tuple) else [values], strict=True))


def _two_levels(column: ColumnType) -> Sequence[Any]:
    if isinstance(column, Discrete) and len(column.levels) == 2:
        return column.levels
    raise QueryError(f'"{column.name}" is {column.describe()}, so say which two values to compare: values=[a,b].')


def default_doses(column: ColumnType) -> list[Any]:
    """Every level, or an even grid over the bulk of the values."""
    if isinstance(column, Discrete):
        return list(column.levels)
    return column.decode(np.linspace(-1.5, 1.5, CURVE_POINTS)).drop_duplicates().tolist()


def ask(
    agreement: Agreement,
    settings: Sequence[Setting],
    outcome: str,
    given: Mapping[str, Any] | None,
    level: Any,
    outcome_range: Sequence[float] | None = None,
) -> Asked:
    column = column_of(agreement, outcome)
    if column.kind == "image":
        raise QueryError(f'"{outcome}" is an image, which has no mean. Draw samples under each intervention instead.')
    treatments, condition = tuple(settings[0]), encode_setting(agreement, given, "given")
    encoded = tuple(encode_setting(agreement, each, "values") for each in settings)
    if isinstance(column, Discrete):
        return Asked(Question(treatments, outcome, condition, worth=_worth(column, level)), encoded, 1.0, 0.0)
    assert isinstance(column, Numeric)
    if level is not None:
        raise QueryError(f'level= picks a level of a categorical outcome, and "{outcome}" is {column.describe()}.')
    return Asked(
        Question(treatments, outcome, condition, limits=_limits(column, outcome_range)),
        encoded,
        column.std,
        column.mean,
    )


def _worth(column: Discrete, level: Any) -> tuple[float, ...]:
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


def check_question(agreement: Agreement, query: Query) -> None:
    """Refuse a malformed question before any training."""
    treatments = treatment_names(agreement, query.treatment or ())
    settings = contrast(agreement.schema, treatments, query.values)
    asked = ask(agreement, settings, str(query.outcome), query.given, query.level, query.outcome_range)
    identify(agreement.graph, treatments, str(query.outcome), asked.question.given)

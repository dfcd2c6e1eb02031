"""Whether the rows say anything about the values that a question names. Each site counts its own rows."""

from collections.abc import Mapping

from torch import Tensor

from fedcm_lightning.data import Schema
from fedcm_lightning.errors import QueryError
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.variables import DiscreteVariable, Variables
from fedcm_lightning.queries.expectation import Question
from fedcm_lightning.training.simulation import Trained

NEAR = 0.25  # standard deviations
FEW_ROWS = 10


def spell(schema: Schema, setting: Mapping[str, float]) -> str:
    """An encoded setting in the user's own labels and units."""
    return ", ".join(f"{name} = {schema[name].spell(code)}" for name, code in setting.items())


def near(rows: Rows, variables: Variables, setting: Mapping[str, float], reach: float = NEAR) -> Tensor:
    """One for each row with these levels and with numbers within `reach`, `(sites, 1, rows)`."""
    matches = rows.weights[:, :1]
    for name, value in setting.items():
        tolerance = 0 if isinstance(variables[name], DiscreteVariable) else reach
        matches = matches * ((rows[name] - value).abs() <= tolerance)
    return matches


def outside_the_data(trained: Trained, do: Mapping[str, float]) -> list[str]:
    """Warnings for an intervention that few rows or none resemble."""
    schema = trained.study.schema
    parts = [{name: value} for name, value in do.items()]
    for setting in [*parts, do] if len(do) > 1 else parts:
        if (count := int(near(trained.rows, trained.dcm.variables, setting).sum())) < FEW_ROWS:
            return [
                f"do({spell(schema, setting)}) lies outside the data: {count or 'no'} row{'s' * (count != 1)} "
                "at or near it. The answer is the model's extrapolation, which its interval doesn't cover."
            ]
    return []


def condition_support(trained: Trained, question: Question) -> tuple[Tensor, list[str]]:
    """Which sites have rows that meet the condition, and warnings. A condition that no row meets is an error."""
    schema = trained.study.schema
    counts = near(trained.rows, trained.dcm.variables, question.given).sum((1, 2))
    condition = spell(schema, question.given)
    if not counts.any():
        raise QueryError(f"The condition {condition} has no support: no row of {', '.join(trained.sites)} meets it.")
    notes = []
    if lacking := [site for site, count in zip(trained.sites, counts, strict=True) if not count]:
        notes.append(f"No row of {', '.join(lacking)} meets the condition {condition}, so the answer leaves that out.")
    if question.given and counts.sum() < FEW_ROWS:
        notes.append(
            f"Only {int(counts.sum())} rows meet the condition {condition}: the answer is mostly extrapolation."
        )
    return counts > 0, notes


def check_outcome_range(trained: Trained, question: Question) -> None:
    """A stated range must hold the observed values, unless noise may have carried them out of it."""
    name, (low, high) = question.outcome, question.limits
    values = trained.seen[:, 0, trained.rows.columns.index(name)]
    outside = int((((values < low - 1e-4) | (values > high + 1e-4)) * trained.rows.weights[:, 0]).sum())
    if outside and name not in trained.study.noise:
        raise QueryError(f'{outside} observed values of "{name}" lie outside outcome_range. Widen it.')

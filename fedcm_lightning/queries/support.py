"""Whether the rows say anything about the values that a question names. Each site counts its own rows."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedcm_lightning.data import Schema
from fedcm_lightning.errors import QueryError
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.statistic import Computed, Statistic, Sum
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.queries.expectation import Question

NEAR = 0.25  # standard deviations
FEW_ROWS = 10


def spell(schema: Schema, setting: Mapping[str, float]) -> str:
    """An encoded setting in the user's own labels and units."""
    return ", ".join(f"{name} = {schema[name].spell(code)}" for name, code in setting.items())


def near(rows: Rows, variables: Variables, setting: Mapping[str, float], reach: float = NEAR) -> Tensor:
    """One for each row with these levels and with numbers within `reach`, `(sites, 1, rows)`."""
    matches = rows.unweighted().weights
    for name, value in setting.items():
        tolerance = 0 if variables[name].levels else reach
        matches = matches * ((rows[name] - value).abs() <= tolerance)
    return matches


class RowsNear(Statistic):
    """How many rows lie at or near each of some settings."""

    name, consent = "rows_near", "answers"

    settings: list[dict[str, float]]

    def __call__(self, sites: Sites) -> Computed:
        rows, variables = sites.trained.rows, sites.trained.dcm.variables
        counts = torch.stack([near(rows, variables, each).sum((1, 2)) for each in self.settings], 1)
        return {"rows": Sum(counts, counts)}


class OutsideRange(Statistic):
    """How many observed values of a column lie beyond two limits."""

    name, consent = "outside_range", "answers"

    column: str
    limits: tuple[float, float]

    def __call__(self, sites: Sites) -> Computed:
        rows, (low, high) = sites.trained.rows.unweighted(), self.limits
        values = sites.trained.seen[:, 0, rows.columns.index(self.column)]
        outside = (((values < low - 1e-4) | (values > high + 1e-4)) * rows.weights[:, 0]).sum(-1)
        return {"rows": Sum(outside, outside)}


def outside_the_data(federation: Federation, interventions: Sequence[Mapping[str, float]]) -> list[str]:
    """A warning for each intervention that few rows or none resemble."""
    groups = [[*({name: value} for name, value in do.items()), *[dict(do)] * (len(do) > 1)] for do in interventions]
    counts = federation.total(RowsNear(settings=[each for group in groups for each in group]))["rows"].long()
    notes = []
    for group, own in zip(groups, counts.split([*map(len, groups)]), strict=True):
        notes += [
            f"do({spell(federation.agreement.schema, setting)}) lies outside the data: {count or 'no'} "
            f"row{'s' * (count != 1)} at or near it. The answer is the model's extrapolation, which its interval "
            "doesn't cover."
            for setting, count in zip(group, own.tolist(), strict=True)
            if count < FEW_ROWS
        ][:1]
    return notes


def condition_support(federation: Federation, question: Question) -> tuple[Tensor, list[str]]:
    """Each site's rows that meet the condition, and warnings. A condition that no row meets is an error."""
    schema = federation.agreement.schema
    counts = federation.by_site(RowsNear(settings=[dict(question.given)]))["rows"][:, 0]
    condition = spell(schema, question.given)
    if not counts.any():
        raise QueryError(f"The condition {condition} has no support: no row of {', '.join(federation.sites)} meets it.")
    notes = []
    if lacking := [site for site, count in zip(federation.sites, counts, strict=True) if not count]:
        notes.append(f"No row of {', '.join(lacking)} meets the condition {condition}, so the answer leaves that out.")
    if question.given and counts.sum() < FEW_ROWS:
        notes.append(
            f"Only {int(counts.sum())} rows meet the condition {condition}: the answer is mostly extrapolation."
        )
    return counts, notes


def check_outcome_range(federation: Federation, question: Question) -> None:
    """A stated range must hold the observed values, unless noise may have carried them out of it."""
    name = question.outcome
    outside = int(federation.total(OutsideRange(column=name, limits=question.limits))["rows"])
    if outside and name not in federation.agreement.noise:
        raise QueryError(f'{outside} observed values of "{name}" lie outside outcome_range. Widen it.')

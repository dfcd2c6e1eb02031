"""Whether the rows say anything about the values that a question names. Each site counts its own rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcm_lightning.data.checks import SMALL_SITE
from fedcm_lightning.errors import QueryError, some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.statistic import Computed, Statistic, Sum
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.queries.expectation import Question
from fedcm_lightning.queries.questions import Request
from fedcm_lightning.queries.target import NEAR, Condition, all_met
from fedcm_lightning.queries.wording import spell, spell_conditions

FEW_ROWS = 10


def near(rows: Rows, variables: Variables, setting: Mapping[str, float], reach: float = NEAR) -> Tensor:
    """One for each row with these levels and with numbers within `reach`, `(sites, 1, rows)`."""
    matches = rows.unweighted().weights
    for name, value in setting.items():
        tolerance = 0 if variables[name].levels else reach
        matches = matches * ((rows[name] - value).abs() <= tolerance)
    return matches


def meeting(rows: Rows, variables: Variables, conditions: Sequence[Condition]) -> Tensor:
    """One for each row that meets them, `(sites, 1, rows)`."""
    return rows.unweighted().weights * all_met(
        conditions, variables, rows.codes(variables, (c.column for c in conditions))
    )


class RowsMeeting(Statistic):
    """How many rows meet each of some sets of conditions."""

    name, consent = "rows_meeting", "answers"

    sets: list[tuple[Condition, ...]]

    def __call__(self, sites: Sites) -> Computed:
        rows, variables = sites.trained.rows, sites.trained.dcm.variables
        counts = torch.stack([meeting(rows, variables, each).sum((1, 2)) for each in self.sets], 1)
        return {"rows": Sum(counts, counts)}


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


def check_outcome_range(federation: Federation, question: Question) -> None:
    """A stated range must hold the observed values, unless noise may have carried them out of it."""
    name = question.outcome
    outside = int(federation.total(OutsideRange(column=name, limits=question.limits))["rows"])
    if outside and name not in federation.agreement.noise:
        raise QueryError(f'{outside} observed values of "{name}" lie outside outcome_range. Widen it.')


def condition_support(federation: Federation, given: Sequence[Condition]) -> tuple[float, list[str]]:
    """The rows that meet the condition, and warnings. A condition that no row meets is an error."""
    statistic, condition = RowsMeeting(sets=[tuple(given)]), spell_conditions(federation.agreement.schema, given)
    counts = (
        federation.by_site(statistic)["rows"] if federation.per_site else federation.total(statistic)["rows"][None]
    )[:, 0]
    if not counts.any():
        raise QueryError(
            f"The condition {condition} has no support: no row of {', '.join(federation.sites)} meets it. Widen it "
            "to a range, or ask individual_effects about one person."
        )
    notes = []
    if lacking := [site for site, count in zip(federation.sites, counts, strict=False) if not count]:
        notes.append(f"No row of {', '.join(lacking)} meets the condition {condition}, so the answer leaves that out.")
    if given and counts.sum() < FEW_ROWS:
        notes.append(
            f"Only {int(counts.sum())} rows meet the condition {condition}: the answer is mostly extrapolation."
        )
    return float(counts.sum()), notes


def population_support(federation: Federation, table: Mapping[str, Sequence[float]]) -> list[str]:
    """A warning if the bulk of a population reaches values that hardly any row has."""
    variables, sets = federation.variables, list[tuple[Condition, ...]]()
    for name, values in table.items():
        if variables[name].levels:
            levels, counts = np.unique(values, return_counts=True)
            sets += [(Condition(name, (float(each),)),) for each in levels[counts > len(values) / 20]]
        else:
            low, high = np.quantile(values, [0.05, 0.95]).tolist()
            sets += [(Condition(name, high=low + NEAR),), (Condition(name, low=high - NEAR),)]
    found = federation.total(RowsMeeting(sets=sets))["rows"] if sets else ()
    outside = [each.column for (each,), count in zip(sets, found, strict=True) if count < FEW_ROWS]
    note = (
        f"Some of these people lie outside the data in {some(outside)}, where hardly any row resembles them. For "
        "them the answer is the model's extrapolation."
    )
    return [note] if outside else []


def fixed_by_sites(federation: Federation, request: Request) -> list[str]:
    """Where sites hold a treatment fixed, the answer needs an assumption that it otherwise doesn't."""
    agreement, notes = federation.agreement, []
    for name in request.treatments:
        if name in agreement.site_level:
            notes.append(
                f'Each site fixes "{name}", as with an external control arm, so its effect can\'t be told from the '
                "site's. The answer assumes that the sites differ in nothing else that affects the outcome, apart from "
                "the graph's covariates. No data can check that."
            )
        elif (
            federation.per_site
            and len(federation.sites) > 1
            and (levels := federation.variables[name].levels) <= 8
            and levels
        ):
            counts = federation.by_site(
                RowsMeeting(sets=[(Condition(name, (float(each),)),) for each in range(levels)])
            )
            top, level = counts["rows"].max(1)
            rows = torch.tensor([agreement.sites[site].rows for site in counts.sites])
            by_chance = torch.tensor(agreement.shares[name])[level] ** rows * len(rows)
            alike = (top == rows) & (by_chance < 1e-3)
            # Sites differ in how often they treat, so among many small ones a few have one level by chance.
            alike &= (rows >= SMALL_SITE) | (rows[alike].sum() > rows.sum() / 20)
            if fixed := [site for site, each in zip(counts.sites, alike, strict=True) if each]:
                notes.append(
                    f'Every row of the site {some(fixed)} has the same "{name}". The answer assumes that its effect '
                    "there is what it is for like people at the sites where it varies."
                )
    return notes

"""Whether the rows say anything about the values that a question names. Each site counts its own rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.special import bdtr
from torch import Tensor

from fedcm_lightning.errors import SMALLEST_COUNT, QueryError, some
from fedcm_lightning.estimands.estimand import NEAR, Condition, Estimand
from fedcm_lightning.estimands.wording import spell, spell_conditions
from fedcm_lightning.estimators.selection import meeting, near, on_grid
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import Computed, Counts, Statistic, Subject, Sum
from fedcm_lightning.tables.checks import SMALL_SITE

FEW_ROWS = 10
ROUNDED_AWAY = 2  # rows, that a count of zero may stand for under the default smallest count


def rounded_count(sites: Sites, marked: Sequence[Tensor]) -> Counts:
    """Of the rows in each of some sets, `(sites, 1, rows)`."""
    rows = torch.cat([*marked], 1)
    return Counts(rows.sum(-1), sites.people(rows))


class RowsMeeting(Statistic):
    """How many rows meet a question's condition."""

    name, consent, leaves_as = "rows_meeting", "answers", "line"

    given: tuple[Condition, ...]

    def __call__(self, sites: Sites) -> Computed:
        rows = meeting(sites.trained.rows, sites.trained.dcm.variables, self.given)[:, 0]
        return {"rows": Sum(rows.sum(-1), sites.people(rows))}

    def subject(self) -> Subject:
        return Subject(selections=(self.given,))


class RowsNear(Statistic):
    """About how many rows lie at or near each of some settings."""

    name, consent = "rows_near", "answers"

    settings: list[dict[str, float]]

    def __call__(self, sites: Sites) -> Computed:
        rows, variables = sites.trained.rows, sites.trained.dcm.variables
        return {"rows": rounded_count(sites, [near(rows, variables, on_grid(sites, each)) for each in self.settings])}

    def subject(self) -> Subject:
        """One column's counts say no more than its summary."""
        return Subject(tuple(name for each in self.settings if len(each) > 1 for name in each))


class OutsideRange(Statistic):
    """For each of some columns and limits, about how many observed values lie beyond them."""

    name, consent = "outside_range", "answers"

    ranges: list[tuple[str, float, float]]

    def __call__(self, sites: Sites) -> Computed:
        rows, on_grid = replace(sites.trained.rows.unweighted(), values=sites.trained.seen), sites.gate.on_grid
        outside = (
            (rows[name] < on_grid(low, -1) - 1e-4) | (rows[name] > on_grid(high, 1) + 1e-4)
            for name, low, high in self.ranges
        )
        return {"rows": rounded_count(sites, [each * rows.weights for each in outside])}

    def subject(self) -> Subject:
        return Subject()


class LevelCounts(Statistic):
    """The rows with each level of a treatment."""

    name, consent, leaves_as = "level_counts", "answers", "line"

    column: str

    def __call__(self, sites: Sites) -> Computed:
        rows, variable = sites.trained.rows.unweighted(), sites.trained.dcm.variables[self.column]
        counts = rounded_count(sites, [variable.code(rows[self.column])[:, 0] * rows.weights])
        return {"rows": replace(counts, parts=counts.people)}

    def subject(self) -> Subject:
        return Subject((self.column,))


def outside_the_data(federation: Federation, interventions: Sequence[Mapping[str, float]]) -> list[Finding]:
    """A warning for each intervention that few rows or none resemble."""
    groups = [[*({name: value} for name, value in do.items()), *[dict(do)] * (len(do) > 1)] for do in interventions]
    counts = federation.total(RowsNear(settings=[each for group in groups for each in group]))["rows"].round().long()
    notes = []
    for group, own in zip(groups, counts.split([*map(len, groups)]), strict=True):
        notes += [
            Finding(
                "extrapolation",
                f"do({spell(federation.agreement.schema, setting)}) lies outside the data: "
                f"{f'about {count}' if count else 'hardly any'} rows are at or near it. The answer is the model's "
                "extrapolation, which its interval doesn't cover.",
                setting,
            )
            for setting, count in zip(group, own.tolist(), strict=True)
            if count < FEW_ROWS
        ][:1]
    return notes


def check_outcome_range(federation: Federation, estimand: Estimand) -> None:
    """A stated range must hold the observed values, unless noise may have carried them out of it."""
    if not math.isfinite(estimand.limits[0]):
        return
    name = estimand.outcome.column
    outside = round(float(federation.total(OutsideRange(ranges=[(name, *estimand.limits)]))["rows"]))
    if outside and name not in federation.agreement.noise:
        raise QueryError(f'About {outside} observed values of "{name}" lie outside outcome_range. Widen it.')


def condition_support(federation: Federation, given: Sequence[Condition]) -> list[Finding]:
    """A condition that no row meets is an error."""
    if not given:
        return []
    statistic, condition = RowsMeeting(given=tuple(given)), spell_conditions(federation.agreement.schema, given)
    if not (rows := float(federation.total(statistic)["rows"])):
        raise QueryError(
            f"The condition {condition} has no support: no row of {some(federation.sites)} meets it, or those of fewer "
            f"people than the smallest count. Widen it, or ask individual_effects about one person. {SMALLEST_COUNT}"
        )
    released, notes = federation.by_site(statistic), []
    # A site that would have few such rows even if it were like the others is no news.
    share = rows / sum(federation.agreement.sites[site].rows for site in federation.sites)
    expected = {site: share * federation.agreement.sites[site].rows for site in released.sites}
    counts = zip(released.sites, released["rows"], strict=True)
    if lacking := [site for site, count in counts if not count and expected[site] >= SMALL_SITE / 2]:
        text = f"No row of {some(lacking)} meets the condition {condition}, or too few for an answer of their own."
        notes.append(Finding("condition_unmet", text, sites=lacking))
    if rows < FEW_ROWS:
        text = f"Only {rows:.0f} rows meet the condition {condition}: the answer is mostly extrapolation."
        notes.append(Finding("few_rows", text))
    return notes


def population_support(federation: Federation, table: Mapping[str, Sequence[float]]) -> list[Finding]:
    """A warning if the bulk of a population reaches values that hardly any row has."""
    variables, levels, ranges = federation.variables, list[dict[str, float]](), list[tuple[str, float, float]]()
    for name, values in table.items():
        if variables[name].levels:
            distinct, counts = np.unique(values, return_counts=True)
            levels += [{name: float(each)} for each in distinct[counts > len(values) / 20]]
        else:
            low, high = np.quantile(values, [0.05, 0.95]).tolist()
            ranges += [(name, low + NEAR, math.inf), (name, -math.inf, high - NEAR)]
    found = [
        *(federation.total(RowsNear(settings=levels))["rows"] if levels else ()),
        *(federation.total(OutsideRange(ranges=ranges))["rows"] if ranges else ()),
    ]
    names = [*(name for (name,) in levels), *(name for name, _, _ in ranges)]
    outside = [name for name, count in zip(names, found, strict=True) if count < FEW_ROWS]
    note = Finding(
        "extrapolation",
        f"Some of these people lie outside the data in {some(outside)}, where hardly any row resembles them. For "
        "them the answer is the model's extrapolation.",
        outside,
    )
    return [note] if outside else []


def fixed_by_sites(federation: Federation, estimand: Estimand) -> list[Finding]:
    """Where sites hold a treatment fixed, the answer needs an assumption that it otherwise doesn't."""
    agreement, notes = federation.agreement, []
    for name in estimand.treatments:
        if name in agreement.site_level:
            notes.append(
                Finding(
                    "fixed_by_sites",
                    f'Each site fixes "{name}", as with an external control arm, so its effect can\'t be told from the '
                    "site's. The answer assumes that the sites differ in nothing else that affects the outcome, apart "
                    "from the graph's covariates. No data can check that.",
                    [name],
                )
            )
        elif len(federation.sites) > 1 and (levels := federation.variables[name].levels) <= 8 and levels:
            counts = federation.by_site(LevelCounts(column=name))
            level = counts["rows"].argmax(1)
            rows = torch.tensor([agreement.sites[site].rows for site in counts.sites])
            others = 1 - np.array(agreement.shares[name])[level.numpy()]
            by_chance = torch.from_numpy(bdtr(ROUNDED_AWAY, rows.numpy(), others)) * len(rows)
            alike = (counts["rows"].count_nonzero(1) == 1) & (by_chance < 1e-3)
            # Sites differ in how often they treat, so among many small ones a few have one level by chance.
            alike &= (rows >= SMALL_SITE) | (rows[alike].sum() > rows.sum() / 20)
            if fixed := [site for site, each in zip(counts.sites, alike, strict=True) if each]:
                notes.append(
                    Finding(
                        "fixed_at_site",
                        f'Every row of the site {some(fixed)} has the same "{name}", or all but a few. The answer '
                        "assumes that its effect there is what it is for like people at the sites where it varies.",
                        [name],
                        fixed,
                    )
                )
    return notes

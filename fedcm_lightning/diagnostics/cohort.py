"""Who is in a study: those whom its criteria removed, and each arm's people, events and follow-up."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedcm_lightning.estimands.estimand import Condition, Outcome, selected
from fedcm_lightning.estimands.plans import causes_in
from fedcm_lightning.estimators.selection import arms_of
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Counts, Statistic, Subject, Sum
from fedcm_lightning.tables import Schema
from fedcm_lightning.tables.protocol import REMOVED, criteria
from fedcm_lightning.tables.types.period import period_of
from fedcm_lightning.tables.types.rate import Rate
from fedcm_lightning.tables.visits import edges_across


class Attrition(Statistic):
    """The people whom each criterion removed, and those who stayed."""

    name, leaves_as = "attrition", "line"

    def __call__(self, sites: Sites) -> Computed:
        unknown = torch.zeros(1, 2, len(criteria(sites.settings.dataset)) + 1, dtype=torch.float64)
        counts, people = torch.cat([each.get(REMOVED, unknown) for each in sites.trained.own]).unbind(1)
        # Who stayed is known from the summaries, and what was there before isn't. So each count stands alone.
        return {str(at): Counts(counts[:, at], people[:, at], people[:, [at]]) for at in range(counts.shape[1])}


def round_times(schema: Schema, name: str) -> list[float]:
    """Those at which a figure has its ticks. A site works them out itself, so that no asker can move them."""
    edges, period = edges_across(schema, name), period_of(schema)
    if period:
        stride = next(
            each for each in (1, 2, 3, 4, 6, 10, 12, 20, 25, 50, 100, period.count) if period.count <= 8 * each
        )
        return [*edges[:-1:stride]]
    power = 10.0 ** math.floor(math.log10((span := edges[-1] - edges[0]) / 8))
    step = next(each * power for each in (1, 2, 5, 10) if span <= 8 * each * power)
    return [float(f"{each * step:.9g}") for each in range(math.ceil(edges[0] / step), math.ceil(edges[-1] / step))]


class OfArms(Statistic):
    """About those who had each of the `settings`; in a long table, in their first period."""

    consent = "answers"

    settings: list[dict[str, float]]
    given: tuple[Condition, ...]
    outcome: Outcome

    def subject(self) -> Subject:
        treatments = tuple(name for each in self.settings for name in each)
        return Subject(treatments, (self.outcome.column,), selected(self.given, treatments))


class Cohort(OfArms):
    """Each arm's people; and where the outcome has them, its events, its person-time and who is still at risk."""

    name, leaves_as = "cohort", "line"

    cause: int | None

    def __call__(self, sites: Sites) -> Computed:
        trained, arms = sites.trained, arms_of(sites, self.settings, self.given)
        column, people = sites.agreement.schema[name := self.outcome.column], sites.people(arms)
        seen = trained.seen[:, :, trained.rows.columns.index(name)]
        found, events = dict[str, Sum](rows=Counts((arms * trained.sizes).sum(-1), people, people)), None
        if isinstance(column, Rate):
            time = arms * trained.design[:, 1:] * ~seen.isnan()
            counts = (time / trained.sizes * (seen.nan_to_num() * column.std + column.mean)).round() * trained.sizes
            # One row may hold many events, so rounding to what a few rows hold would be far off.
            behind = sites.people(time), sites.people(counts).unsqueeze(-1)
            return found | {"events": Sum(counts.sum(-1), *behind), "time": Sum(time.sum(-1), *behind)}
        if (followed := self._follow_up(sites)) is not None:
            entry, end, cause = followed.double().split(1, 1)
            events = arms * (cause > 0 if self.cause is None else cause == self.cause + 1)
            times = torch.tensor(round_times(sites.agreement.schema, name))[:, None]
            at_risk = arms.unsqueeze(2) * ((entry <= times) & ((end > times) | (end == 0) & (times == 0))).unsqueeze(1)
            found["at_risk"] = Counts((at_risk * trained.sizes[:, None]).sum(-1), sites.people(at_risk))
            # Where all who are spared are followed equally long, this sum holds the times of the others.
            longest = (end * arms).amax(-1, keepdim=True)
            parts = sites.people(arms * (end < longest)).unsqueeze(-1)
            found["time"] = Sum(
                (arms * trained.sizes * (end - entry)).sum(-1), sites.people(arms * (end - entry)), parts
            )
        elif {*self.outcome.worth} == {0, 1} and not period_of(sites.agreement.schema):
            events = arms * torch.tensor(self.outcome.worth)[seen.nan_to_num().long()] * ~seen.isnan()
        if events is not None:
            parts = sites.people(torch.cat([events, arms - events], 1))
            found["events"] = Counts((events * trained.sizes).sum(-1), sites.people(events), parts)
        return found

    def _follow_up(self, sites: Sites) -> Tensor | None:
        """As `Trained.follow_up`. In a long table each row has its unit's, in whole periods."""
        trained, schema, name = sites.trained, sites.agreement.schema, self.outcome.column
        if (period := period_of(schema)) is None or name != period.event:
            return trained.follow_up(name) if schema[name].kind == "survival" else None
        numbers = torch.zeros(len(schema[name].levels))
        numbers[causes_in(schema[name])] = torch.arange(1.0, len(numbers))
        seen, present = trained.seen[:, 0, trained.rows.columns.index(name)], trained.design[:, 1] > 0
        own = torch.stack([period.step * torch.ones_like(seen), numbers[seen.nan_to_num().long()] * ~seen.isnan()], 1)
        units = torch.stack([each.unique(return_inverse=True)[1] for each in trained.design[:, 0]])[:, None].expand_as(
            own
        )
        time, cause = torch.zeros_like(own).scatter_add(2, units, own * present[:, None]).gather(2, units).unbind(1)
        return torch.stack([0 * time + period.start, period.start + time, cause], 1)


@dataclass(frozen=True)
class Counted:
    """`total`, and each of `sites`, holds a statistic's entries as lists."""

    total: dict[str, Any]
    sites: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, federation: Federation, statistic: Statistic) -> "Counted":
        def plain(key: str, sums: Tensor) -> Any:
            return (sums if key == "time" else sums.round().long()).tolist()

        total, released = federation.total(statistic), federation.by_site(statistic)
        sites = {site: {key: plain(key, released[key][at]) for key in total} for at, site in enumerate(released.sites)}
        return cls({key: plain(key, each) for key, each in total.items()}, sites)


def attrition(federation: Federation) -> Counted | None:
    return Counted.of(federation, Attrition()) if federation.settings.dataset.where and federation.sites else None

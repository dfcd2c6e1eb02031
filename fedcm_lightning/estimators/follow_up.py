"""What the sites saw in each interval of a question about a time to an event, and the measure of a question."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedcm_lightning.estimands.estimand import Condition, Estimand
from fedcm_lightning.estimands.grid import Grid
from fedcm_lightning.estimands.measures import Measure, Timeline
from fedcm_lightning.estimators.riesz import has_arms
from fedcm_lightning.estimators.selection import meeting, near, on_grid
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Counts, Statistic, Subject, Sum, Sums
from fedcm_lightning.models.hazards import SurvivalVariable
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.tables import Discrete, Numeric
from fedcm_lightning.tables.types.survival import Survival


def follow_up(sites: Sites, column: str, times: tuple[float, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """In a question's intervals: each row's events, `(sites, intervals, causes, rows)`; its exposure; and the share of
    the interval that had passed when its follow-up ended."""
    trained, found = sites.trained, []
    for name, cuts in Grid.of(sites.agreement.schema, column, times).cuts.items():
        variable, seen = trained.dcm.variables[name], trained.seen[:, 0, trained.rows.columns.index(name)]
        assert isinstance(variable, SurvivalVariable)
        events, exposure, _ = variable.head.observed(code := variable.code(seen.nan_to_num()), cuts)
        edges = torch.tensor([0, *cuts])[:, None]
        found.append((events, exposure, (code[:, :1] - edges[:-1]) / edges.diff(dim=0)))
    events, exposure, passed = (torch.cat(each, 1) for each in zip(*found, strict=True))
    return events, exposure, passed


class FollowUp(Statistic):
    """For each interval: the rows at risk, and when in it the events came on average.

    The rows are counted in all, among those that meet a condition, and among those of them with each of some settings.
    """

    name, consent = "follow_up", "answers"

    column: str
    times: tuple[float, ...]
    settings: list[dict[str, float]]
    given: tuple[Condition, ...] = ()

    @classmethod
    def of(cls, estimand: Estimand) -> "FollowUp":
        given = tuple(each for each in estimand.given if each.column not in estimand.treatments)
        settings = [estimand.settings[0], estimand.settings[-1]]
        return cls(column=estimand.outcome.column, times=estimand.times, settings=settings, given=given)

    def __call__(self, sites: Sites) -> dict[str, Sum]:
        rows, variables = sites.trained.rows, sites.trained.dcm.variables
        (events, exposure, passed), present = (
            follow_up(sites, self.column, self.times),
            meeting(rows, variables, self.given),
        )
        arms = (near(rows, variables, on_grid(sites, each)) * present for each in self.settings)
        groups, events = torch.cat([rows.unweighted().weights, present, *arms], 1), events.sum(2) * present
        followed = (exposure > 0).unsqueeze(1) * groups.unsqueeze(2) if sites.persons_repeat else None
        at_risk, ended = groups @ (exposure > 0).float().mT, sites.people(events)
        people = at_risk if followed is None else sites.people(followed)
        # An arm's few people take no part in an answer either. The windows of a dose could be subtracted.
        kind = Sum if self.has_arms(variables) else Counts
        return {
            "at_risk": Counts(at_risk, people),
            "exposure": kind(groups[:, 2:] @ exposure.mT, people[:, 2:]),
            "events": Sum(events.sum(-1), ended),
            "passed": Sum((events * passed).sum(-1), ended),
        }

    def has_arms(self, variables: Variables) -> bool:
        levels = (variables[name].levels and has_arms(variables[name]) for each in self.settings for name in each)
        return all(self.settings) and all(levels)

    def risk_sets(self, seen: Sums, variables: Variables) -> Tensor:
        """`(..., 2, intervals)`. Without arms, all the rows at risk are shared as those near the two settings are."""
        if self.has_arms(variables):
            return seen["exposure"]
        arms, everyone = seen["exposure"], seen["at_risk"][..., 1:2, :]
        overall = (arms.sum(-1, keepdim=True) + 1) / (arms.sum((-2, -1), keepdim=True) + 2)
        return everyone * (arms + overall) / (arms.sum(-2, keepdim=True) + 1)

    def subject(self) -> Subject:
        return Subject(tuple(name for each in self.settings for name in each), (self.column,), (self.given,))


def measure_of(federation: Federation, estimand: Estimand) -> Measure:
    schema = federation.agreement.schema
    if isinstance(column := schema[estimand.outcome.column], Numeric):
        return Measure(estimand.scale, unit=column.std, zero=column.mean)
    if not isinstance(column, Survival):
        return Measure(estimand.scale, worth=estimand.outcome.worth if isinstance(column, Discrete) else ())
    seen = federation.total(statistic := FollowUp.of(estimand))
    timeline = Timeline(
        Grid.of(schema, column.name, estimand.times).edges,
        tuple(((seen["passed"] + 1) / (seen["events"] + 2)).clamp(0.05, 0.995).tolist()),
        len(column.causes),
        estimand.cause,
        tuple(map(tuple, statistic.risk_sets(seen, federation.variables).tolist())),
        tuple((seen["at_risk"][0] == 0).nonzero()[:, 0].tolist()),
    )
    return Measure(estimand.scale, timeline=timeline, times=estimand.times, halves=estimand.scale == "hazard_ratio")


def at_risk(federation: Federation, estimand: Estimand, starts: Sequence[float]) -> Tensor:
    """The rows under observation from each of some times: all that meet the condition, then those of each arm."""
    edges = torch.tensor(Grid.of(federation.agreement.schema, estimand.outcome.column, estimand.times).edges)
    counts = federation.total(FollowUp.of(estimand))["at_risk"][1:].round().long()
    return counts[:, torch.searchsorted(edges, torch.tensor(starts)).clamp(max=counts.shape[1] - 1)]

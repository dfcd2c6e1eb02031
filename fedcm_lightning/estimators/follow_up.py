"""What the sites saw in each interval of a question about a time to an event, and the measure of a question."""

from itertools import pairwise

import torch
from torch import Tensor

from fedcm_lightning.errors import QueryError, some
from fedcm_lightning.estimands.estimand import Condition, Estimand
from fedcm_lightning.estimands.grid import Grid
from fedcm_lightning.estimands.measures import Measure, Timeline
from fedcm_lightning.estimators.plans import timeline_of
from fedcm_lightning.estimators.riesz import has_arms
from fedcm_lightning.estimators.selection import meeting, near, on_grid
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Counts, Statistic, Subject, Sum, Sums
from fedcm_lightning.models.hazards import SurvivalVariable
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.tables import Discrete, Numeric
from fedcm_lightning.tables.types.rate import Rate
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

    The rows are those that meet a condition, and those of them with each of some settings. For each step of the grid,
    it says whether anyone at all is at risk.
    """

    name, consent = "follow_up", "answers"

    column: str
    times: tuple[float, ...]
    settings: list[dict[str, float]]
    given: tuple[Condition, ...] = ()

    @classmethod
    def of(cls, estimand: Estimand) -> "FollowUp":
        given = estimand.given_in_both_arms
        settings = [estimand.settings[0], estimand.settings[-1]]
        return cls(column=estimand.outcome.column, times=estimand.times, settings=settings, given=given)

    def __call__(self, sites: Sites) -> dict[str, Sum]:
        rows, variables = sites.trained.rows, sites.trained.dcm.variables
        (events, exposure, passed), present = (
            follow_up(sites, self.column, self.times),
            meeting(rows, variables, self.given),
        )
        arms = (near(rows, variables, on_grid(sites, each)) * present for each in self.settings)
        groups, events = torch.cat([present, *arms], 1), events.sum(2) * present
        followed = (exposure > 0).unsqueeze(1) * groups.unsqueeze(2) if sites.persons_repeat else None
        people = groups @ (exposure > 0).float().mT if followed is None else sites.people(followed)
        ended, sizes = sites.people(events), sites.trained.sizes.float()
        groups, events = groups * sizes, events * sizes
        # An arm's few people take no part in an answer either. The windows of a dose could be subtracted.
        kind = Sum if self.has_arms(variables) else Counts
        return {
            "at_risk": Counts(groups @ (exposure > 0).float().mT, people),
            "exposure": kind(groups[:, 1:] @ exposure.mT, people[:, 1:]),
            "anyone": Counts(anyone := self._by_step(sites).clamp(max=sites.gate.smallest_count), anyone),
            "events": Sum(events.sum(-1), ended),
            "passed": Sum((events * passed).sum(-1), ended),
        }

    def _by_step(self, sites: Sites) -> Tensor:
        """The people between their first entry and their last exit in each step of the grid, `(sites, steps)`."""
        trained, found = sites.trained, []
        for name, cuts in Grid.of(sites.agreement.schema, self.column, self.times).cuts.items():
            seen = trained.seen[:, 0, trained.rows.columns.index(name)].nan_to_num()
            ends, starts = trained.dcm.variables[name].code(seen)[:, :2].long().clamp(max=cuts[-1]).unbind(1)
            persons, followed = trained.identity[:, 0], ends > starts
            last = (
                torch.zeros(len(seen), int(persons.max()) + 1)
                .long()
                .scatter_reduce(1, persons, ends * followed, "amax")
            )
            first = last.scatter_reduce(1, persons, starts.where(followed, cuts[-1]), "amin")
            changes, one = torch.zeros(len(seen), cuts[-1] + 1), torch.ones(last.shape)
            found.append(changes.scatter_add(1, first, one).scatter_add(1, last, -one).cumsum(1)[:, :-1])
        return torch.cat(found, 1)

    def has_arms(self, variables: Variables) -> bool:
        levels = (variables[name].levels and has_arms(variables[name]) for each in self.settings for name in each)
        return all(self.settings) and all(levels)

    def risk_sets(self, seen: Sums, variables: Variables) -> Tensor:
        """`(..., 2, intervals)`. Without arms, all the rows at risk are shared as those near the two settings are."""
        if self.has_arms(variables):
            return seen["exposure"]
        arms, everyone = seen["exposure"], seen["at_risk"][..., :1, :]
        overall = (arms.sum(-1, keepdim=True) + 1) / (arms.sum((-2, -1), keepdim=True) + 2)
        return everyone * (arms + overall) / (arms.sum(-2, keepdim=True) + 1)

    def subject(self) -> Subject:
        return Subject(tuple(name for each in self.settings for name in each), (self.column,), (self.given,))


def measure_of(federation: Federation, estimand: Estimand) -> Measure:
    schema = federation.agreement.schema
    if (rates := federation.settings.dataset.exposures) and not isinstance(schema[estimand.outcome.column], Rate):
        raise QueryError(
            f"This study weighs its rows by their person-time, for the rate of {some(rates)}, so it answers only about "
            f'rates. Train another without the exposure to ask about "{estimand.outcome.column}".'
        )
    if estimand.periods and estimand.times:
        return Measure(
            estimand.scale,
            timeline=timeline_of(federation, estimand),
            times=estimand.times,
            halves=estimand.scale == "hazard_ratio",
        )
    if isinstance(column := schema[estimand.outcome.column], Numeric):
        is_count = column.integer and column.low == 0 and column.mean < 1
        return Measure(estimand.scale, unit=column.std, zero=column.mean, is_count=is_count)
    if not isinstance(column, Survival):
        return Measure(estimand.scale, worth=estimand.outcome.worth if isinstance(column, Discrete) else ())
    seen = federation.total(statistic := FollowUp.of(estimand))
    grid = Grid.of(schema, column.name, estimand.times)
    steps = [end - start for cuts in grid.cuts.values() for start, end in pairwise((0, *cuts))]
    timeline = Timeline(
        grid.edges,
        tuple(((seen["passed"] + 1) / (seen["events"] + 2)).clamp(0.05, 0.995).tolist()),
        len(column.causes),
        estimand.cause,
        tuple(map(tuple, statistic.risk_sets(seen, federation.variables).tolist())),
        tuple(float((each > 0).double().mean()) for each in seen["anyone"].split(steps)),
    )
    return Measure(estimand.scale, timeline=timeline, times=estimand.times, halves=estimand.scale == "hazard_ratio")

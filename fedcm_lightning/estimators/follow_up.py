"""What the sites saw in each interval of a survival outcome's grid, and the measure of a question."""

import torch

from fedcm_lightning.estimands.estimand import Condition, Estimand
from fedcm_lightning.estimands.measures import Measure, Timeline
from fedcm_lightning.estimators.selection import meeting, near, on_grid
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Counts, Statistic, Subject, Sum, Sums
from fedcm_lightning.models.hazards import SurvivalVariable
from fedcm_lightning.tables import Numeric
from fedcm_lightning.tables.types.survival import STEPS, Survival


class FollowUp(Statistic):
    """For each interval: the rows at risk under each of some settings, and when in it the events came on average."""

    name, consent = "follow_up", "answers"

    column: str
    settings: list[dict[str, float]]
    given: tuple[Condition, ...] = ()

    def __call__(self, sites: Sites) -> Computed:
        rows, variables = sites.trained.rows, sites.trained.dcm.variables
        variable, seen = variables[self.column], sites.trained.seen[:, :, rows.columns.index(self.column)]
        assert isinstance(variable, SurvivalVariable)
        present = meeting(rows, variables, self.given) * ~seen.isnan()
        events, exposure, _ = variable.head.observed(code := variable.code(seen.nan_to_num())[:, 0])
        arms = torch.cat(
            [present, *(near(rows, variables, on_grid(sites, each)) * present for each in self.settings)], 1
        )
        events = events.sum(2) * present
        passed = ((code[:, :1] - 1) % STEPS + 1) / STEPS
        followed = (exposure > 0).unsqueeze(1) * arms.unsqueeze(2) if sites.persons_repeat else None
        at_risk, ended = arms @ (exposure > 0).float().mT, sites.people(events)
        people = at_risk if followed is None else sites.people(followed)
        return {
            "at_risk": Counts(at_risk, people),
            "exposure": Sum((exposure * present).sum(-1), people[:, 0]),
            "events": Sum(events.sum(-1), ended),
            "passed": Sum((events * passed).sum(-1), ended),
        }

    def subject(self) -> Subject:
        return Subject(tuple(name for each in self.settings for name in each), (self.column,), (self.given,))


def measure_of(federation: Federation, estimand: Estimand) -> Measure:
    column = federation.agreement.schema[estimand.outcome.column]
    if isinstance(column, Numeric):
        return Measure(estimand.scale, unit=column.std, zero=column.mean)
    if not isinstance(column, Survival):
        return Measure(estimand.scale)
    seen = _follow_up(federation, estimand)
    timing = ((seen["passed"] + 1) / (seen["events"] + 2)).clamp(0.05, 0.995)
    _, before, after = seen["at_risk"][:, 0].tolist()
    timeline = Timeline(
        column.edges,
        tuple(timing.tolist()),
        tuple(seen["exposure"].tolist()),
        (after + 1) / (before + after + 2),
        len(column.causes),
        estimand.cause,
    )
    return Measure(estimand.scale, timeline=timeline, times=estimand.times, halves=estimand.scale == "hazard_ratio")


def at_risk(federation: Federation, estimand: Estimand) -> torch.Tensor:
    """The rows under observation in each interval: all that meet the condition, then those of each arm."""
    return _follow_up(federation, estimand)["at_risk"].round().long()


def _follow_up(federation: Federation, estimand: Estimand) -> Sums:
    given = tuple(each for each in estimand.given if each.column not in estimand.treatments)
    settings = [estimand.settings[0], estimand.settings[-1]]
    return federation.total(FollowUp(column=estimand.outcome.column, settings=settings, given=given))

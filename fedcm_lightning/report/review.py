"""The further questions that a report puts to the sites about an effect. Like the effect, they get sums alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedcm_lightning.diagnostics import balance, subgroups
from fedcm_lightning.errors import QueryError, some
from fedcm_lightning.estimands import wording
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import NoFormula
from fedcm_lightning.estimands.results import Effect, Sensitivity
from fedcm_lightning.estimators import follow_up
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.queries import effects
from fedcm_lightning.queries.inquiry import Inquiry
from fedcm_lightning.tables.types.survival import Survival
from fedcm_lightning.tables.visits import edges_across

if TYPE_CHECKING:
    from fedcm_lightning.run.run import Run

FEW_TIMES = 7  # of a curve over several visits, where each time costs as much as an effect


@dataclass(frozen=True)
class Curves:
    """Each arm's adjusted risk at the `times` after the first, at which the follow-up starts."""

    times: tuple[float, ...]
    risks: np.ndarray  # (arms, times, estimate and both ends of its interval)
    at_risk: dict[str, list[int]]  # in the interval that starts at each time but the last
    event: str
    competing: bool  # whether other causes can forestall the event
    unit: str
    asked: float


@dataclass
class Review:
    """What can't be had for this kind of effect is None."""

    effect: Effect
    arms: tuple[str, ...] = ()
    cohort: balance.Counted | None = None
    compared: balance.Compared | None = None
    curves: Curves | None = None
    subgroups: pd.DataFrame | None = None
    sensitivity: Sensitivity | None = None
    difference: Effect | None = None  # what `subgroups` and `sensitivity` are about, on whatever scale `effect` is
    measured: str = ""
    within_sites: bool = False  # whether the site is adjusted for
    randomised: bool = False  # whether the treatment was, and the checks found no imbalance beyond chance
    gap: str = ""  # why the review stops short

    @classmethod
    def of(cls, run: Run, effect: Effect) -> Review:
        found = cls(effect, sensitivity=effect.sensitivity)
        if effect._answered_by is None:
            return found
        agreement, sites = effect._answered_by
        if agreement is not run._agreement and agreement.to_dict() != run._agreement.to_dict():
            return replace(found, gap="This effect is from another run, so the page has no tables about its rows.")
        try:
            with run._federation(Inquiry.of(effect._estimand)) as federation:
                if absent := [site for site in sites if site not in federation.sites]:
                    raise QueryError(f"The site {some(absent)} answered the question, but doesn't answer now.")
                found._ask(federation.among(sites), effect._estimand)
        except QueryError as error:
            found.gap = f"Some tables about this effect are missing. {error}"
        return found

    def _ask(self, federation: Federation, estimand: Estimand) -> None:
        agreement, estimand = federation.agreement, replace(estimand, mediators=())
        ends = estimand.worlds[0], estimand.worlds[-1]
        self.arms = tuple(wording.spell_world(agreement.schema, each) for each in ends)
        self.within_sites = (
            federation.settings.federation.site_effects == "auto"
            and len(agreement.sites) > 1
            and agreement.site_level.isdisjoint(estimand.treatments)
        )
        self.randomised = agreement.randomised.issuperset(estimand.treatments) and not any(
            each.code == "imbalance" for each in self.effect.warnings
        )
        fixed = not any(each.when for world in ends for each in world.values())
        has_arms = fixed and ends[0] != ends[1] and all(agreement.schema[name].levels for name in estimand.treatments)
        if has_arms:
            self.cohort = balance.cohort(federation, estimand)
        if self.effect.estimate is None or not self.effect.means or estimand.instrument:
            return
        estimand = estimand if estimand.scale == "rmst" else replace(estimand, scale="difference")
        self.measured = wording.measured(agreement.schema, estimand)
        if isinstance(column := agreement.schema[estimand.outcome.column], Survival):
            self.curves = _curves(federation, estimand, column, self.arms if has_arms else ())
        try:
            if not has_arms or not subgroups.adjusts(estimand := estimand.under(agreement.graph), federation.variables):
                return
        except NoFormula:
            return
        self.compared = balance.compare(federation, estimand)
        if (found := effects.adjusted(federation, estimand)) and found.influence:
            middle, low, high = (float(each[0]) for each in (found.results, *found.limits()))
            self.difference = Effect("", middle, (low, high), True)
            self.subgroups = subgroups.subgroups(federation, found, found.influence)
            if not self.sensitivity and not estimand.times:
                self.sensitivity = subgroups.sensitivity(federation, found, found.influence)


def _curves(federation: Federation, estimand: Estimand, column: Survival, arms: tuple[str, ...]) -> Curves:
    edges = edges_across(federation.agreement.schema, column.name)
    edges = (*edges[:-1][:: 1 + len(edges) // FEW_TIMES], edges[-1]) if column.earlier else edges
    table, _ = effects.curve(
        federation, whole := replace(estimand, scale="difference", times=edges[1:]), supported=True
    )
    risks = table[["estimate", "low", "high"]].to_numpy().reshape(len(estimand.worlds), -1, 3)
    everyone, *by_arm = follow_up.at_risk(federation, whole, edges[:-1]).tolist()
    return Curves(
        edges,
        np.pad(risks[[0, -1]], ((0, 0), (1, 0), (0, 0))),
        dict(zip(arms, by_arm, strict=True)) if arms else {"all rows": everyone},
        column.name if estimand.cause is None else f"{column.name} from cause {column.causes[estimand.cause]}",
        estimand.cause is not None and len(column.causes) > 1,
        column.time,
        estimand.times[0],
    )

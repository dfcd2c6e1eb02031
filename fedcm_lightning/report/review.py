"""The further questions that a report puts to the sites about an effect. Like the effect, they get sums alone."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedcm_lightning.diagnostics import balance, subgroups
from fedcm_lightning.diagnostics.characteristics import Characteristic, Characteristics
from fedcm_lightning.diagnostics.cohort import Cohort, Counted, round_times
from fedcm_lightning.errors import QueryError, some
from fedcm_lightning.estimands import wording
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import NoFormula
from fedcm_lightning.estimands.results import Effect, Sensitivity
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.queries import effects
from fedcm_lightning.queries.inquiry import Inquiry
from fedcm_lightning.tables.representation import sources
from fedcm_lightning.tables.types.period import period_of
from fedcm_lightning.tables.types.survival import Survival
from fedcm_lightning.tables.visits import edges_across

if TYPE_CHECKING:
    from fedcm_lightning.run.run import Run


@dataclass(frozen=True)
class Curves:
    """Each arm's adjusted risk at the `times` after the first, at which the follow-up starts."""

    times: tuple[float, ...]
    risks: np.ndarray  # (arms, times, estimate and both ends of its interval)
    ticks: list[float]  # round ones among the times
    at_risk: dict[str, list[int]]  # at each of those
    event: str
    competing: bool  # whether other causes can forestall the event
    unit: str
    asked: float


@dataclass
class Review:
    """What can't be had for this kind of effect is None."""

    effect: Effect
    arms: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()  # those of the rows: the arms, or else everyone
    cohort: Counted | None = None
    characteristics: list[Characteristic] = field(default_factory=list)
    compared: balance.Compared | None = None
    curves: Curves | None = None
    subgroups: pd.DataFrame | None = None
    sensitivity: Sensitivity | None = None
    difference: Effect | None = None  # what `subgroups` and `sensitivity` are about, on whatever scale `effect` is
    measured: str = ""
    adjusted: tuple[str, ...] = ()  # the covariates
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

    def _compare(self, federation: Federation, estimand: Estimand) -> None:
        self.adjusted = tuple(
            sources(federation.agreement.schema, subgroups.covariates_of(estimand, federation.variables))
        )
        self.compared = balance.compare(federation, estimand)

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
        settings = [{name: each.value for name, each in world.items() if not each.when} for world in ends]
        has_arms = settings[0] != settings[1] and all(
            agreement.schema[name].levels and name in each for each in settings for name in estimand.treatments
        )
        first = " at first" * bool(estimand.periods)
        self.groups = (
            tuple(wording.spell(agreement.schema, each) + first for each in settings) if has_arms else ("all",)
        )
        rows: dict[str, Any] = {"settings": settings if has_arms else [{}], "outcome": estimand.outcome}
        rows["given"] = estimand.given if has_arms else estimand.given_in_both_arms
        self.cohort = Counted.of(federation, Cohort(**rows, cause=estimand.cause))
        self.characteristics = [*Characteristics(**rows, treatments=estimand.treatments).read(federation)]
        if self.effect.estimate is None or not self.effect.means or estimand.instrument:
            return
        estimand = estimand if estimand.scale == "rmst" else replace(estimand, scale="difference")
        self.measured = wording.measured(agreement.schema, estimand)
        if estimand.times:
            at_risk = dict(zip(self.groups, self.cohort.total["at_risk"], strict=True))
            self.curves = _curves(federation, estimand, at_risk)
        if period := period_of(agreement.schema):
            if has_arms and not estimand.treatments[1:] and estimand.treatments[0] not in period.baseline:
                self._compare(federation, estimand.under(agreement.graph))
            return
        try:
            if not has_arms or not subgroups.adjusts(estimand := estimand.under(agreement.graph), federation.variables):
                return
        except NoFormula:
            return
        self._compare(federation, estimand)
        if (found := effects.adjusted(federation, estimand)) and found.influence:
            middle, low, high = (float(each[0]) for each in (found.results, *found.limits()))
            self.difference = Effect("", middle, (low, high), True)
            self.subgroups = subgroups.subgroups(federation, found, found.influence)
            if not self.sensitivity and not estimand.times:
                self.sensitivity = subgroups.sensitivity(federation, found, found.influence)


def _curves(federation: Federation, estimand: Estimand, at_risk: dict[str, list[int]]) -> Curves:
    schema, name = federation.agreement.schema, estimand.outcome.column
    edges, ticks, period = edges_across(schema, name), round_times(schema, name), period_of(schema)
    column = schema[name]
    is_plain = isinstance(column, Survival) and not column.earlier  # or else each time costs as much as an effect
    times = (edges[0], *sorted({*(edges[1:] if is_plain else ()), *ticks, edges[-1]} - {*edges[:1]} | {*edges[1:2]}))
    whole = replace(estimand, scale="difference", times=times[1:], periods=period.count if period else 0)
    table, _ = effects.curve(federation, whole, supported=True)
    if period and table.high.max() > 0.5:  # a median is read from it, which takes every period
        times = edges
        table, _ = effects.curve(federation, replace(whole, times=times[1:]), supported=True)
    risks = table[["estimate", "low", "high"]].to_numpy().reshape(len(estimand.worlds), -1, 3)
    causes = len(column.causes) if isinstance(column, Survival) else len(column.levels) - 1
    clock = column.time if isinstance(column, Survival) else federation.settings.dataset.time
    return Curves(
        times,
        np.pad(risks[[0, -1]], ((0, 0), (1, 0), (0, 0))),
        ticks,
        at_risk,
        wording.event_of(schema, estimand),
        estimand.cause is not None and causes > 1,
        federation.settings.dataset.time_unit or str(clock),
        estimand.times[0],
    )

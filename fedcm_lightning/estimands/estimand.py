"""What a question is about, encoded: whom it is for, what is set, and what is measured. It travels to the sites."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedcm_lightning.estimands.measures import Scale
from fedcm_lightning.gate.statistic import Subject
from fedcm_lightning.graph import ADMG
from fedcm_lightning.graph.lags import lagged
from fedcm_lightning.models.variables import Codes, Variables
from fedcm_lightning.tables.types.period import FIRST

NEAR = 0.25  # standard deviations
SOFTNESS = 0.15  # of a limit's gradient, in standard deviations


@dataclass(frozen=True)
class Condition:
    """A column has one of the `values`, or else lies within the limits. A number counts where it is near a value."""

    column: str
    values: tuple[float, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    reach: float = 0.0

    def met(self, variables: Variables, code: Tensor) -> Tensor:
        """One or zero for each row. Limits pass on a gradient, as if they were soft."""
        value = variables[self.column].value(code)
        if self.values:
            return ((value.unsqueeze(-1) - torch.tensor(self.values)).abs() <= self.reach + 1e-6).any(-1).float()
        hard = ((value >= self.low - 1e-6) & (value <= self.high + 1e-6)).float()
        if not value.requires_grad:
            return hard
        soft = ((value - max(self.low, -1e9)) / SOFTNESS).sigmoid() * (
            (min(self.high, 1e9) - value) / SOFTNESS
        ).sigmoid()
        return hard + (soft - soft.detach())

    @property
    def point(self) -> float | None:
        """The one value that it names, if it does."""
        return self.values[0] if len(self.values) == 1 else None


def all_met(conditions: Sequence[Condition], variables: Variables, codes: Codes) -> Tensor:
    return math.prod((each.met(variables, codes[each.column]) for each in conditions), start=torch.ones(()))


def selected(given: Sequence[Condition], treatments: Collection[str]) -> tuple[tuple[Condition, ...], ...]:
    """The people whom an answer is for, and those whom it compares: conditions on a treatment apply to the first."""
    return tuple(given), tuple(each for each in given if each.column not in treatments)


@dataclass(frozen=True)
class Assignment:
    """A treatment is set to `value`; by a rule, only `when` some conditions hold, and `otherwise` to another.

    For a natural effect, the paths through the mediators see the treatment at `for_mediators`. In a long table it is
    set in every period. There a rule may `stay` once it has been met, the treatment may go its own way for `grace`
    periods in a row before it is set, or its own value may get a `shift`.
    """

    value: float
    when: tuple[Condition, ...] = ()
    otherwise: float = 0.0
    for_mediators: float | None = None
    stay: bool = False
    grace: int = 0
    shift: float | None = None

    @property
    def reads_natural(self) -> bool:
        return bool(self.grace) or self.shift is not None

    @property
    def is_fixed(self) -> bool:
        return not (self.when or self.reads_natural)


@dataclass(frozen=True)
class Outcome:
    """A discrete one is worth `worth[level]`. A survival time gives each cause's incidence in each interval."""

    column: str
    worth: tuple[float, ...] = ()


World = dict[str, Assignment]


@dataclass(frozen=True)
class Estimand:
    """The mean of the outcome in each world, among the sites' people or a `population` who meet what is `given`."""

    worlds: tuple[World, ...]
    outcome: Outcome
    given: tuple[Condition, ...] = ()
    limits: tuple[float, float] = (-math.inf, math.inf)  # of a numeric outcome, for bounds
    scale: Scale = "difference"
    times: tuple[float, ...] = ()
    cause: int | None = None
    population: dict[str, list[float]] | None = None
    instrument: str | None = None
    mediators: tuple[str, ...] = ()
    uptake: Outcome | None = None  # where the worlds set an instrument: the treatment, as a second outcome
    graph: str = ""  # under which it is estimated
    marked: tuple[
        str, ...
    ] = ()  # the covariates whose being missing is adjusted for, in the place of their unseen values
    withheld: bool = False  # whether so few have the event that the study never saw it
    periods: int = 0  # of a long table, over which the worlds run

    def under(self, graph: ADMG) -> "Estimand":
        return replace(self, graph=graph.to_text())

    @property
    def treatments(self) -> tuple[str, ...]:
        return tuple(self.worlds[0])

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        return (self.outcome, self.uptake) if self.uptake else (self.outcome,)

    @property
    def settings(self) -> tuple[dict[str, float], ...]:
        """Without the treatments that follow a rule."""
        return tuple({name: each.value for name, each in world.items() if each.is_fixed} for world in self.worlds)

    @property
    def points(self) -> dict[str, float]:
        """The conditions that name one value of something other than a treatment."""
        others = self.given_in_both_arms
        return {each.column: each.point for each in others if each.point is not None}

    @property
    def consulted(self) -> tuple[str, ...]:
        """The columns that the rules read."""
        return tuple({each.column: 0 for world in self.worlds for rule in world.values() for each in rule.when})

    @property
    def adherent(self) -> tuple[Condition, ...]:
        """In a long table: being in the first period, and for each fixed setting, having had it a period before."""
        settings = (each for setting in self.settings for each in setting.items())
        before = (Condition(lagged(name, 1), (value,)) for name, value in settings)
        return (Condition(FIRST, (1.0,)), *before) if self.periods else ()

    @property
    def is_plain(self) -> bool:
        """Whether `settings` and `points` say it all."""
        more = (
            self.periods
            or self.consulted
            or self.instrument
            or self.mediators
            or self.uptake
            or self.scale == "hazard_ratio"
        )
        return len(self.points) == len(self.given) and self.population is None and not more

    @property
    def given_in_both_arms(self) -> tuple[Condition, ...]:
        """The conditions, without any on a treatment."""
        return tuple(each for each in self.given if each.column not in self.treatments)

    @property
    def is_risk(self) -> bool:
        return self.scale != "rmst" if self.times else self.withheld or {*self.outcome.worth} == {0, 1}

    @property
    def span(self) -> float:
        """The widest that an encoded effect can be."""
        worth, (low, high) = self.outcome.worth, self.limits
        return max(worth) - min(worth) if worth else high - low

    @property
    def subject(self) -> Subject:
        rules = (each.when for world in self.worlds for each in world.values() if each.when)
        selections = (*selected(self.given, self.treatments), *rules)
        outcomes = tuple(each.column for each in self.outcomes)
        return Subject(self.treatments, outcomes, selections, self.population is not None)

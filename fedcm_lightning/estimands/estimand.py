"""What a question is about, encoded: whom it is for, what is set, and what is measured. It travels to the sites."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedcm_lightning.gate.statistic import Subject
from fedcm_lightning.models.variables import Codes, Variables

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

    For a natural effect, the paths through the mediators see the treatment at `for_mediators`.
    """

    value: float
    when: tuple[Condition, ...] = ()
    otherwise: float = 0.0
    for_mediators: float | None = None


@dataclass(frozen=True)
class Outcome:
    """A discrete one is worth `worth[level]`. A survival time gives each cause's incidence in each interval."""

    column: str
    worth: tuple[float, ...] = ()


World = dict[str, Assignment]


@dataclass(frozen=True)
class Target:
    """The mean of each outcome in each world, among the sites' people or a `population` who meet what is `given`."""

    graph: str
    worlds: tuple[World, ...]
    outcomes: tuple[Outcome, ...]
    given: tuple[Condition, ...] = ()
    mediators: tuple[str, ...] = ()
    population: dict[str, list[float]] | None = None

    @property
    def treatments(self) -> tuple[str, ...]:
        return tuple(self.worlds[0])

    @property
    def subject(self) -> Subject:
        rules = (each.when for world in self.worlds for each in world.values() if each.when)
        selections = (*selected(self.given, self.treatments), *rules)
        return Subject(
            self.treatments, tuple(each.column for each in self.outcomes), selections, self.population is not None
        )

    @property
    def consulted(self) -> tuple[str, ...]:
        """The columns that the rules read."""
        return tuple({each.column: 0 for world in self.worlds for rule in world.values() for each in rule.when})


@dataclass(frozen=True)
class Question:
    """All in encoded values. A discrete outcome is worth `worth[level]`; a numeric one is kept within `limits`."""

    treatments: tuple[str, ...]
    outcome: str
    given: Mapping[str, float] = field(default_factory=dict)
    worth: tuple[float, ...] = ()
    limits: tuple[float, float] = (-math.inf, math.inf)


@dataclass(frozen=True)
class Asked:
    """A `question` with the `settings` of its treatments."""

    question: Question
    settings: tuple[dict[str, float], ...]

    @property
    def span(self) -> float:
        """The widest that an encoded effect can be."""
        worth, (low, high) = self.question.worth, self.question.limits
        return max(worth) - min(worth) if worth else high - low

"""From the worlds' means to the numbers that are reported. A ratio is a logarithm until it is."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from scipy.optimize import brentq
from torch import Tensor
from torch.nn.functional import pad

ITERATIONS = 20
TINY = 1e-12

Scale = Literal["difference", "ratio", "odds_ratio", "rmst", "hazard_ratio"]


@dataclass(frozen=True)
class Timeline:
    """A question's grid, with what the sites saw in each interval."""

    edges: tuple[float, ...]
    timing: tuple[float, ...]  # the mean share of the interval that had passed at an event
    causes: int
    cause: int | None  # None stands for any
    followed: tuple[tuple[float, ...], ...] = ()  # in each of two arms, the rows at risk
    open: tuple[float, ...] = ()  # the share of each interval in which anybody is

    def incidence(self, means: Tensor) -> tuple[Tensor, Tensor]:
        """Of the cause, and of any, `(..., intervals)`. No hazard accrues where nobody is at risk."""
        by_cause = means.unflatten(-1, (len(self.timing), -1))
        if min(self.open, default=1) < 1:
            hazards = by_cause / _spared(by_cause.sum(-1)).unsqueeze(-1)
            shares = torch.tensor(self.open)[:, None]
            hazards = hazards * shares / (1 - hazards.sum(-1, keepdim=True).clamp(0, 1) * (1 - shares) / 2)
            by_cause = hazards * pad((1 - hazards.sum(-1)).cumprod(-1)[..., :-1], (1, 0), value=1.0).unsqueeze(-1)
        return by_cause.sum(-1) if self.cause is None else by_cause[..., self.cause], by_cause.sum(-1)

    def by(self, time: float, area: bool = False) -> Tensor:
        """The share of each interval's events that have happened by `time`, or the time since them.

        Within an interval they follow a power of the time, with the mean that was seen.
        """
        edges, timing = (torch.tensor(each, dtype=torch.float64) for each in (self.edges, self.timing))
        passed = torch.where(time >= edges[1:], 1.0, (time - edges[:-1]) / edges.diff()).clamp(0, 1)
        power = timing / (1 - timing)
        if not area:
            return passed**power
        return edges.diff() * passed ** (power + 1) / (power + 1) + (time - edges[1:]).clamp(min=0)

    def rates(self, means: Tensor, until: float, followed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Two worlds' hazards, weighted so that the ratio of their sums solves Cox's score equation; and half an event.

        They are `(..., worlds, intervals)` and `(..., worlds)`. The weights are those of the arms' real risk sets.
        """
        own, every = self.incidence(means)
        halfway = (1 - every / _spared(every) / 2).clamp(0.5, 1)  # as in Efron's rule for ties
        hazards = own / (_spared(every) * halfway)
        with torch.no_grad():
            at_risk = (torch.tensor(self.followed) if followed is None else followed) * halfway * self.by(until)
            (before, after), half = at_risk.unbind(-2), 0.5 / at_risk.sum(-1).clamp(min=1)
            ratio = torch.ones_like(before[..., :1])
            for _ in range(ITERATIONS):
                weights = before * after / (before + after * ratio).clamp(min=TINY)
                weights = (weights / weights.sum(-1, keepdim=True).clamp(min=TINY)).unsqueeze(-2)
                rates = (weights * hazards).sum(-1).maximum(half)
                ratio = rates[..., 1:] / rates[..., :1]
        return weights * hazards, half


def _spared(incidence: Tensor) -> Tensor:
    """Until the start of each interval."""
    return (1 - incidence.cumsum(-1) + incidence).clamp(min=1e-4)


@dataclass(frozen=True)
class Measure:
    """Each of the `pairs` of worlds is compared on the `scale`; without pairs, the worlds' own means are reported."""

    scale: Scale = "difference"
    pairs: tuple[tuple[int, int], ...] = ((0, 1),)
    unit: float = 1.0  # an encoded mean times this, plus `zero`, is the user's
    zero: float = 0.0
    per_dose: float | None = None  # with an instrument: the unit of the treatment, whose change divides the outcome's
    timeline: Timeline | None = None
    times: tuple[float, ...] = ()
    halves: bool = False  # whether a hazard ratio is followed by those of the earlier and the later events
    worth: tuple[float, ...] = ()  # of a discrete outcome's levels
    is_count: bool = False  # whether a number counts events that most rows lack
    by_world: bool = False  # whether the results are differences, followed by each world's own level

    @property
    def is_ratio(self) -> bool:
        return self.scale.endswith("ratio")

    @property
    def span(self) -> tuple[float, float] | None:
        """The limits of a level, where it counts events."""
        if self.per_dose is not None or not (self.timeline or self.is_count or len({*self.worth}) > 1):
            return None
        if self.timeline is None:
            return (0.0, math.inf) if self.is_count else (min(self.worth), max(self.worth))
        return 0.0, {"rmst": max(self.times), "hazard_ratio": math.inf}.get(self.scale, 1.0)

    @property
    def linear(self) -> "Measure":
        """What the sites work out. Where events are counted, `estimators.score_intervals` then applies the scale."""
        return replace(self, by_world=self.span is not None)

    def means(self, encoded: Tensor) -> Tensor:
        """From `(..., worlds, values)` to the user's means, risks or restricted times, `(..., worlds, 1 or times)`."""
        encoded = encoded if self.per_dose is None else encoded[..., :-1]
        if self.timeline is None:
            return encoded[..., :1] * self.unit + self.zero
        area = self.scale == "rmst"
        shares = torch.stack([self.timeline.by(each, area) for each in self.times], 1)
        found = self.timeline.incidence(encoded)[0] @ shares
        return torch.tensor(self.times) - found if area else found

    def levels(self, encoded: Tensor, followed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What the scale compares, `(..., worlds, 1 or times)`: the means, or average hazards. And the `halves`."""
        if self.timeline is None or self.scale != "hazard_ratio":
            return (means := self.means(encoded)), means[..., 0, :0]
        rates, half = self.timeline.rates(encoded, self.times[0], followed)
        parts = torch.stack([each.sum(-1).maximum(half).log() for each in rates.tensor_split(2, -1)], -1)
        return rates.sum(-1, keepdim=True), (parts[..., 1, :] - parts[..., 0, :])[..., : 2 * self.halves]

    def link(self, levels: Tensor) -> Tensor:
        return levels.logit() if self.scale == "odds_ratio" else levels.log() if self.is_ratio else levels

    def compared(self, levels: Tensor) -> Tensor:
        """From `(..., worlds)` to `(..., pairs)`."""
        before, after = zip(*self.pairs, strict=True)
        return levels[..., after] - levels[..., before]

    def __call__(self, encoded: Tensor, followed: Tensor | None = None) -> Tensor:
        """`(..., results)`. The rows that are `followed` stand in for the timeline's."""
        levels, halves = self.levels(encoded, followed)
        if not self.pairs:
            return levels.flatten(-2)
        if self.by_world:
            return torch.cat([self.compared(levels[..., 0]), levels[..., 0], halves], -1)
        found = self.compared(self.link(levels[..., 0]))
        if self.per_dose is None:
            return torch.cat([found, halves], -1)
        moved = self.per_dose * (encoded[..., 1, -1:] - encoded[..., 0, -1:])
        return torch.cat([found, moved, found + self.unit * moved], -1)  # the sum's variance tells their covariance

    def reported(self, value: float) -> float:
        return math.exp(min(value, 700)) if self.is_ratio else value

    def around(self, middle: float, result: float) -> tuple[float, float]:
        """The two means with this `middle` that the `result` compares. Under a hazard ratio, they are risks."""
        low, high = self.span or (-math.inf, math.inf)
        if not self.is_ratio:
            middle = max(low + abs(result) / 2, min(high - abs(result) / 2, middle))
            return max(low, middle - result / 2), min(high, middle + result / 2)
        ratio = self.reported(result)
        if self.scale == "ratio":
            before = min(2 * middle / (1 + ratio), high / max(1.0, ratio))
            return before, before * ratio

        def after(risk: float) -> float:
            return 1 - (1 - risk) ** ratio if self.scale == "hazard_ratio" else risk * ratio / (1 - risk + risk * ratio)

        middle = min(1 - 1e-4, max(1e-9, middle))
        before = brentq(lambda risk: risk + after(risk) - 2 * middle, 0, 1, xtol=1e-15)
        return before, after(before)

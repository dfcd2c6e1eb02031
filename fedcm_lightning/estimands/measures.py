"""From the worlds' means to the numbers that are reported, on the scale on which an interval is symmetric."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

NEWTON_STEPS = 12

Scale = Literal["difference", "ratio", "odds_ratio", "rmst", "hazard_ratio"]


@dataclass(frozen=True)
class Timeline:
    """A survival outcome's grid, with what the sites saw in each interval."""

    edges: tuple[float, ...]
    timing: tuple[float, ...]  # the mean share of the interval that had passed at an event
    followed: tuple[float, ...]  # the rows at risk
    treated: float  # the share of the second arm
    causes: int
    cause: int | None  # None stands for any

    def incidence(self, means: Tensor) -> tuple[Tensor, Tensor]:
        """Of the cause, and of any, `(..., intervals)`."""
        by_cause = means.unflatten(-1, (len(self.timing), -1))
        return by_cause.sum(-1) if self.cause is None else by_cause[..., self.cause], by_cause.sum(-1)

    def by(self, time: float, area: bool = False) -> Tensor:
        """The share of each interval's events that have happened by `time`, or the time since them.

        Within an interval they follow a power of the time, with the mean that was seen.
        """
        edges, timing = (torch.tensor(each, dtype=torch.float64) for each in (self.edges, self.timing))
        passed, power = ((time - edges[:-1]) / edges.diff()).clamp(0, 1), timing / (1 - timing)
        if not area:
            return passed**power
        return edges.diff() * passed ** (power + 1) / (power + 1) + (time - edges[1:]).clamp(min=0)

    def hazards(self, means: Tensor, until: float) -> tuple[Tensor, Tensor]:
        """Each of two worlds' hazards, and its rows at risk in a trial with this study's arms and censoring."""
        own, every = (each[..., : max(1, bisect_left(self.edges, until))] for each in self.incidence(means))
        spared = (1 - every.cumsum(-1) + every * (1 - torch.tensor(self.timing[: own.shape[-1]]))).clamp(min=1e-4)
        at_risk = spared * torch.tensor([[1 - self.treated], [self.treated]])
        seen = torch.tensor(self.followed[: own.shape[-1]]) / at_risk.sum(-2, keepdim=True).detach()
        spared = (1 - every.cumsum(-1) + every / 2).clamp(min=1e-4)  # as in Efron's rule for ties
        return own / spared, at_risk * seen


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

    def means(self, encoded: Tensor) -> Tensor:
        """From `(..., worlds, values)` to the user's means, risks or restricted times, `(..., worlds, 1 or times)`."""
        encoded = encoded if self.per_dose is None else encoded[..., :-1]
        if self.timeline is None:
            return encoded[..., :1] * self.unit + self.zero
        area = self.scale == "rmst"
        found = self.timeline.incidence(encoded)[0] @ torch.stack(
            [self.timeline.by(each, area) for each in self.times], 1
        )
        return torch.tensor(self.times) - found if area else found

    def __call__(self, encoded: Tensor) -> Tensor:
        """`(..., results)`. A ratio is a logarithm here."""
        means = self.means(encoded)
        if not self.pairs:
            return means.flatten(-2)
        if self.scale == "hazard_ratio":
            return self._log_hazard_ratios(encoded)
        linked = means.log() if self.scale == "ratio" else means.logit() if self.scale == "odds_ratio" else means
        found = torch.cat([linked[..., after, :] - linked[..., before, :] for before, after in self.pairs], -1)
        if self.per_dose is None:
            return found
        moved = self.per_dose * (encoded[..., 1, -1:] - encoded[..., 0, -1:])
        return torch.cat([found, moved, found + self.unit * moved], -1)  # the sum's variance tells their covariance

    def reported(self, value: float) -> float:
        return math.exp(min(value, 700)) if self.is_ratio else value

    @property
    def is_ratio(self) -> bool:
        return self.scale.endswith("ratio")

    def _log_hazard_ratios(self, encoded: Tensor) -> Tensor:
        """The root of Cox's score equation, for a trial whose arms follow the two curves."""
        assert self.timeline is not None
        hazards, at_risk = self.timeline.hazards(encoded, self.times[0])
        size = hazards.shape[-1]
        early = pad(torch.ones(size // 2), (0, size - size // 2))
        parts = torch.stack([torch.ones(size), *([early, 1 - early] if self.halves and size > 1 else [])])
        (before, after), (first, second) = (each.unsqueeze(-2).unbind(-3) for each in (hazards, at_risk))
        events, treated = parts * (first * before + second * after), (parts * second * after).sum(-1)
        found = torch.zeros_like(treated)
        for _ in range(NEWTON_STEPS):
            share = second * found.exp()[..., None] / (first + second * found.exp()[..., None]).clamp(min=1e-12)
            slope = (events * share * (1 - share)).sum(-1).clamp(min=1e-12)
            found = found + ((treated - (events * share).sum(-1)) / slope).clamp(-1, 1)
        return found

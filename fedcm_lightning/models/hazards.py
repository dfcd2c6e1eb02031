"""The head and the variable of a time to an event: a hazard for each cause, and for censoring, in each interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from fedcm_lightning.config.settings import Model
from fedcm_lightning.models.heads import LOGIT_GAIN, choose, constant, logit_scores
from fedcm_lightning.models.mechanism import Mechanism
from fedcm_lightning.models.variables import VARIABLES, Variable
from fedcm_lightning.tables.time_grid import STEPS
from fedcm_lightning.tables.types.survival import CONTINUES, PLACES, Survival


class Observed(NamedTuple):
    """A row's follow-up in each interval."""

    events: Tensor  # (..., intervals, causes, rows), one-hot
    exposure: Tensor  # (..., intervals, rows): the share of the interval under observation; an event ends none of it
    censorings: Tensor  # (..., intervals, rows)


@dataclass(frozen=True)
class Hazards:
    """Logits for each cause and for censoring: a level and a trend over time, which lead, then one for each interval.

    So hazards are proportional as far as the rows allow it. The code is a row's last step, first step and cause.
    """

    intervals: int
    causes: int
    width = 3

    @property
    def leads(self) -> int:
        return 2 * (self.causes + 1)

    @property
    def outputs(self) -> int:
        return (2 + self.intervals) * (self.causes + 1)

    @property
    def solved(self) -> int:
        return self.causes + 1

    def scores(self, params: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        """The trends get none, since the intervals' own logits hold the same."""
        (hazards, censoring), (events, exposure, censorings) = self.log_hazards(params), self.observed(code)
        chances = torch.cat([censoring.sigmoid()[:, None], hazards[:, 1:].exp()], 1)
        spared = torch.maximum((exposure - events.sum(1)).clamp(min=0), censorings)
        expected = chances * torch.cat([spared[:, None], exposure[:, None].expand_as(events)], 1)
        errors, variances = torch.cat([censorings[:, None], events], 1) - expected, expected * (1 - chances)
        errors, variances = (torch.cat([each.sum(0), 0 * each[0], each.flatten(0, 1)]) for each in (errors, variances))
        return logit_scores(errors, variances)

    def logits(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the causes against no event, `(..., intervals, causes, rows)`; and those of censoring."""
        level, trend, own = params.unflatten(-2, (-1, self.causes + 1)).split([1, 1, self.intervals], -3)
        time = torch.linspace(-LOGIT_GAIN, LOGIT_GAIN, self.intervals, device=params.device)[:, None, None]
        line = torch.addcmul(LOGIT_GAIN * level - math.log(2 * self.intervals), trend, time)
        censoring, causes = line.add(own, alpha=LOGIT_GAIN).split([1, self.causes], -2)
        return causes, censoring.squeeze(-2)

    def log_hazards(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """`(..., intervals, 1 + causes, rows)`, where the first is no event; and the logits of censoring."""
        causes, censoring = self.logits(params)
        return pad(causes, (0, 0, 1, 0)).log_softmax(-2), censoring

    def observed(self, code: Tensor, cuts: Sequence[int] = ()) -> Observed:
        """In the intervals, or in those that end at the steps `cuts`."""
        end, start, cause = (code[..., index : index + 1, :] for index in range(3))
        edges = constant((0, *(cuts or range(STEPS, STEPS * self.intervals + 1, STEPS))), code.device)
        passed, missed = ((each - edges[:-1]) / edges.diff(dim=0) for each in (end, start))
        last = (passed > 0) & (passed <= 1)
        exposure = (torch.where(last & (cause > 0), 1.0, passed.clamp(0, 1)) - missed.clamp(0, 1)).clamp(min=0)
        causes = cause.unsqueeze(-3) == torch.arange(1, 1 + self.causes, device=code.device)[:, None]
        censored = last & (cause == 0) & (end < STEPS * self.intervals)
        return Observed((last.unsqueeze(-2) & causes).float(), exposure, censored.float())

    def log_prob(self, params: Tensor, log_scale: Tensor, code: Tensor) -> Tensor:
        (causes, censoring), (events, exposure, censorings) = self.logits(params), self.observed(code)
        ended = events.sum(-2)
        spared = (exposure - ended).clamp(min=0)
        any_cause = causes.squeeze(-2) if self.causes == 1 else causes.logsumexp(-2)
        lived = (ended + spared) * softplus(any_cause) + torch.maximum(spared, censorings) * softplus(censoring)
        # An event is seen only if it comes before a censoring. Without that, the chances would add up to over one.
        seen = (-(ended * censoring).sum(-2).sigmoid() / 2).log1p() * ended.sum(-2)
        return (events * causes).sum((-3, -2)) + seen + (censorings * censoring - lived).sum(-2)

    def loss(self, params: Tensor, log_scale: Tensor, code: Tensor) -> Tensor:
        return -self.log_prob(params, log_scale, code)

    def draw(self, params: Tensor, log_scale: Tensor, noise: Tensor) -> Tensor:
        """Follow-up as a site would record it, censoring included."""
        hazards, censoring = self.log_hazards(params.detach())
        lost = censoring.sigmoid().unsqueeze(-2)
        events = hazards[..., 1:, :].exp() * (1 - lost / 2)  # a censoring hides the events of half its interval
        exits = torch.cat([lost * (1 - events.sum(-2, keepdim=True)), events], -2)
        chances = incidence(exits).flatten(-3, -2)
        rest = (1 - chances.sum(-2, keepdim=True)).clamp(min=0)
        index = choose(torch.cat([chances, rest], -2), noise[..., :1, :]).argmax(-2, keepdim=True)
        interval, cause = index // (1 + self.causes), index % (1 + self.causes)
        end = (STEPS * interval + (STEPS * noise[..., 1:, :]).floor() + 1).clamp(max=STEPS * self.intervals)
        return torch.cat([end, torch.zeros_like(end), cause.expand_as(end)], -2)

    def information(self, log_scale: Tensor) -> Tensor:
        """Roughly what one row tells about each output, `(..., outputs, 1)`."""
        shares = (0.3, 0.1, *[0.3 / self.intervals] * self.intervals)
        return LOGIT_GAIN**2 * constant(
            tuple(each for each in shares for _ in range(self.causes + 1)), log_scale.device
        )


def within(cuts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For the intervals that end at the steps `cuts`: the grid's interval that each lies in, and its share of it."""
    edges = torch.tensor([0, *cuts])
    return edges[:-1] // STEPS, edges.diff() / STEPS


def refined(hazards: Tensor, cuts: Sequence[int]) -> Tensor:
    """From the grid's `hazards`, `(..., intervals, causes, rows)`, to those of the intervals that end at `cuts`."""
    index, shares = within(cuts)
    total = (hazards := hazards[..., index, :, :]).sum(-2, keepdim=True).clamp(1e-12, 1 - 1e-6)
    return hazards / total * -((-total).log1p() * shares[:, None, None]).expm1()


def incidence(hazards: Tensor) -> Tensor:
    """The chance of each cause in each interval, from the `hazards`, `(..., intervals, causes, rows)`."""
    spared = (1 - hazards.sum(-2, keepdim=True)).cumprod(-3)
    return hazards * pad(spared[..., :-1, :, :], (0, 0, 0, 0, 1, 0), value=1.0)


@dataclass(frozen=True)
class SurvivalVariable(Variable):
    """Only critics read its features: the time and the cause."""

    column: Survival
    mechanism: Mechanism

    @classmethod
    def of(cls, column: Survival, mechanism: Mechanism, shares: Sequence[float], settings: Model) -> Variable:
        return cls(column, mechanism)

    @cached_property
    def head(self) -> Hazards:
        self.mechanism.head(head := Hazards(len(self.column.edges) - 1, len(self.column.causes)))  # it may refuse
        return head

    @property
    def width(self) -> int:
        return 2

    def code(self, value: Tensor) -> Tensor:
        return torch.stack(
            [value % PLACES, (value / PLACES).floor() % PLACES, (value % CONTINUES / PLACES**2).floor()], -2
        )

    def value(self, code: Tensor) -> Tensor:
        return code[..., 0, :] + PLACES * (code[..., 1, :] + PLACES * code[..., 2, :])

    def features(self, code: Tensor) -> Tensor:
        return torch.cat([2 * code[..., :1, :] / (STEPS * self.head.intervals) - 1, code[..., 2:, :]], -2)


VARIABLES["survival"] = SurvivalVariable

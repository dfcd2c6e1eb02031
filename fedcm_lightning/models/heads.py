"""Distribution heads: what a network's outputs mean.

A head reads `params`, `(..., outputs, rows)`, beside the network's `log_scale`, and describes a *code*,
`(..., width, rows)`. Its draws are functions of uniform `noise`, `(..., 2, rows)`, so that members and interventions
can share their random numbers, and they pass gradients on to the critics.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

NOISE_WIDTH = 2
LOGIT_GAIN = 2.0  # logits travel further than standardised means, at the same learning rate
NARROWEST = 0.03  # of a mixture component, in residual spreads: repeated values can't collapse it
MOST_SOLVED = 8  # levels without an order. Each takes a search for terms of its own.
HALF_LOG_TAU = 0.5 * math.log(math.tau)


@lru_cache(maxsize=4096)
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """`values` as a `(width, 1)` tensor, copied to the device once rather than at each step."""
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None]


def _running_sums(probabilities: Tensor) -> Tensor:
    """Over the levels. `cumsum` has no deterministic kernel in CUDA."""
    if probabilities.is_cpu or not torch.are_deterministic_algorithms_enabled():
        return probabilities.cumsum(-2)
    return probabilities.new_ones([probabilities.shape[-2]] * 2).tril() @ probabilities


def choose(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """A one-hot draw along axis -2 by the inverse distribution function, with the straight-through gradient."""
    levels = probabilities.shape[-2]
    index = (_running_sums(probabilities.detach()) < uniform).sum(-2, keepdim=True).clamp(max=levels - 1)
    one_hot = (index == torch.arange(levels, device=index.device)[:, None]).to(probabilities.dtype)
    return one_hot + (probabilities - probabilities.detach()) if probabilities.requires_grad else one_hot


def standard_normal(uniform: Tensor) -> Tensor:
    return torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))


def normal_log_density(value: Tensor, mean: Tensor | float, log_sd: Tensor) -> Tensor:
    return -0.5 * ((value - mean) * torch.exp(-log_sd)).square() - (log_sd + HALF_LOG_TAU)


def logit_scores(errors: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    return LOGIT_GAIN * errors, LOGIT_GAIN**2 * variances


@dataclass(frozen=True)
class Categorical:
    """Logits over levels; the code is one-hot. Ordered levels also get a *lead* output that shifts mass along them."""

    levels: int
    ordered: bool = False

    @property
    def width(self) -> int:
        return self.levels

    @property
    def leads(self) -> int:
        return int(self.levels == 2 or self.ordered)

    @property
    def outputs(self) -> int:
        return 1 if self.levels == 2 else self.levels + self.leads

    @property
    def solved(self) -> int:
        return self.leads or self.levels * (1 < self.levels <= MOST_SOLVED)

    def scores(self, params: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        chances = self.log_probabilities(params).exp()
        errors, variances = code - chances, chances * (1 - chances)
        if self.levels == 2:
            return logit_scores(errors[1:], variances[1:])
        scores, information = logit_scores(errors, variances * self.levels / (self.levels - 1))  # as in LogitBoost
        if not self.ordered:
            return scores, information
        ranks = torch.linspace(-1.5, 1.5, self.levels)[None]
        lead = logit_scores(ranks @ errors, ranks.square() @ chances - (ranks @ chances).square())
        return torch.cat([lead[0], scores]), torch.cat([lead[1], information])

    def log_probabilities(self, params: Tensor) -> Tensor:
        logits = LOGIT_GAIN * params
        if self.levels == 2:
            return logsigmoid(torch.cat([-logits, logits], -2))
        if self.ordered:
            ranks = torch.linspace(-1.5, 1.5, self.levels, device=logits.device)[:, None]
            logits = logits[..., 1:, :] + logits[..., :1, :] * ranks
        return logits.log_softmax(-2)

    def log_prob(self, params: Tensor, log_scale: Tensor, code: Tensor) -> Tensor:
        """Linear in `code`, so that a table of counts can stand for many rows."""
        return (self.log_probabilities(params) * code).sum(-2)

    def loss(self, params: Tensor, log_scale: Tensor, code: Tensor) -> Tensor:
        return -self.log_prob(params, log_scale, code)

    def draw(self, params: Tensor, log_scale: Tensor, noise: Tensor) -> Tensor:
        return choose(self.log_probabilities(params).exp(), noise[..., :1, :])

    def information(self, log_scale: Tensor) -> Tensor:
        """Roughly what one row tells about each output, `(..., outputs, 1)`."""
        free = 0.2 if self.levels == 2 else 1 / self.levels
        lead = 0.5 if self.ordered else free
        return LOGIT_GAIN**2 * constant((lead, *[free] * (self.outputs - 1)), log_scale.device)


class Shape(NamedTuple):
    """A mixture of normals with mean zero, each part `(..., components, rows)`."""

    log_weights: Tensor
    offsets: Tensor
    log_sds: Tensor

    def log_density(self, residual: Tensor) -> Tensor:
        return (self.log_weights + normal_log_density(residual, self.offsets, self.log_sds)).logsumexp(-2)


@dataclass(frozen=True)
class Mixture:
    """A mean plus a residual that is a mixture of normals, and optionally a point mass beside them.

    The code is the value; with a point mass, it is the value (zero on the mass) and then a flag for lying off the mass.
    """

    components: int
    spike: bool = False

    @property
    def leads(self) -> int:
        """The first outputs, which decide the expected value: the mean, then the logit of lying off the point mass."""
        return 1 + self.spike

    @property
    def width(self) -> int:
        return 1 + self.spike

    @property
    def outputs(self) -> int:
        return 2 + 3 * self.components + self.spike

    @property
    def solved(self) -> int:
        return self.leads

    def scores(self, params: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the mean are for a variance of one."""
        off = code[1:] if self.spike else torch.ones_like(code)
        found = [(off * (code[:1] - params[:1]), off)]
        if self.spike:
            chance = self.off_spike(params)
            found.append(logit_scores(off - chance, chance * (1 - chance)))
        scores, information = (torch.cat(each) for each in zip(*found, strict=True))
        return scores, information

    def shape(self, params: Tensor) -> Shape:
        """The residual's distribution, in units of the network's scale."""
        _, spread, logits, offsets, log_sds = params.split([self.leads, 1, *[self.components] * 3], -2)
        log_weights = logits.log_softmax(-2)
        offsets = offsets + constant(tuple(0.5 * k for k in range(self.components)), params.device)  # breaks the tie
        offsets = offsets - (log_weights.exp() * offsets).sum(-2, keepdim=True)
        return Shape(log_weights, offsets, (log_sds + spread).clamp(math.log(NARROWEST), 3.0))

    def log_density(self, params: Tensor, residual: Tensor) -> Tensor:
        return self.shape(params).log_density(residual)

    def log_prob(self, params: Tensor, log_scale: Tensor, code: Tensor) -> Tensor:
        residual = (code[..., :1, :] - params[..., :1, :]) * torch.exp(-log_scale)
        return self._beside_spike(self.log_density(params, residual) - log_scale[..., 0, :], params, code)

    def loss(self, params: Tensor, log_scale: Tensor, code: Tensor) -> Tensor:
        """Least squares for the mean, and likelihood for the shape of what is left.

        Effects are differences of means. A mixture fitted by likelihood alone trades its mean for its shape wherever
        it is misspecified, so the shape gets no say in the mean here.
        """
        error = code[..., :1, :] - params[..., :1, :]
        squares = normal_log_density(error, 0.0, log_scale)[..., 0, :]
        scale = log_scale.detach()
        shape = self.log_density(params, error.detach() * torch.exp(-scale)) - scale[..., 0, :]
        return -self._beside_spike(squares + shape, params, code)

    def draw(self, params: Tensor, log_scale: Tensor, noise: Tensor) -> Tensor:
        shape, uniform = self.shape(params), noise[..., :1, :]
        weights = shape.log_weights.exp()
        if self.spike:
            off = self.off_spike(params)
            weights = torch.cat([weights * off, 1 - off], -2)
        chosen = choose(weights, uniform)[..., : self.components, :]
        residuals = shape.offsets + shape.log_sds.exp() * standard_normal(noise[..., 1:, :])
        value = (chosen * (params[..., :1, :] + log_scale.exp() * residuals)).sum(-2, keepdim=True)
        return torch.cat([value, chosen.sum(-2, keepdim=True)], -2) if self.spike else value

    def off_spike(self, params: Tensor) -> Tensor:
        return torch.sigmoid(LOGIT_GAIN * params[..., 1:2, :])

    def information(self, log_scale: Tensor) -> Tensor:
        """Roughly what one row tells about each output, `(..., outputs, 1)`."""
        rest = constant((*[0.8] * self.spike, 2.0, *[0.2] * (3 * self.components)), log_scale.device)
        return torch.cat([torch.exp(-2 * log_scale), rest.expand(*log_scale.shape[:-2], -1, 1)], -2)

    def _beside_spike(self, log_density: Tensor, params: Tensor, code: Tensor) -> Tensor:
        if not self.spike:
            return log_density
        off, logit = code[..., 1, :], LOGIT_GAIN * params[..., 1, :]
        return off * (log_density + logit) + logsigmoid(-logit)


class Head(Protocol):
    """`width` is that of its code, and the first `leads` of its `outputs` decide the expected value."""

    @property
    def width(self) -> int: ...

    @property
    def leads(self) -> int: ...

    @property
    def outputs(self) -> int: ...

    @property
    def solved(self) -> int:
        """The first outputs, for which terms are grown."""

    def scores(self, params: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        """For Newton's method: each row's score and information, `(outputs, rows)`, of at least the `solved` ones."""

    def log_prob(self, params: Tensor, log_scale: Tensor, code: Tensor) -> Tensor: ...

    def loss(self, params: Tensor, log_scale: Tensor, code: Tensor) -> Tensor: ...

    def draw(self, params: Tensor, log_scale: Tensor, noise: Tensor) -> Tensor: ...

    def information(self, log_scale: Tensor) -> Tensor: ...

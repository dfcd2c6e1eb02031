"""Column types as the networks see them.

Each type turns an encoded *value*, `(..., rows)`, into the *code* that its head describes and back, and a code into
the *features* that its children read.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from fedcm_lightning.data import Column, Discrete, Numeric
from fedcm_lightning.models.heads import Categorical, Mixture, constant, standard_normal

Codes = dict[str, Tensor]

EDGE = 0.1  # how far from a limit, in standard deviations, values start to bend away from it
QUANTILES = 16


class Constant:
    """Copies of a model share its variables."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True)
class DiscreteVariable(Constant):
    """Its features are its number, if its levels have one, and then its centred one-hot code."""

    column: Discrete
    shares: tuple[float, ...]  # of each level, over all sites

    @property
    def levels(self) -> int:
        return len(self.column.levels)

    @cached_property
    def scores(self) -> tuple[float, ...] | None:
        """The standardised number of each level. A rare binary level is not blown up without limit."""
        raw = (0.0, 1.0) if self.levels == 2 else self.column.scores
        if raw is None:
            return None
        centred = np.array(raw) - np.dot(raw, self.shares)
        spread = max(math.sqrt(np.dot(centred**2, self.shares)), float(np.abs(centred).max()) / 4)
        return tuple((centred / (spread or 1.0)).tolist())

    @cached_property
    def head(self) -> Categorical:
        return Categorical(self.levels, ordered=self.levels > 2 and self.scores is not None)

    @property
    def dense_width(self) -> int:
        return int(self.scores is not None)

    @property
    def width(self) -> int:
        return 1 if self.levels == 2 else self.dense_width + self.levels

    def code(self, value: Tensor) -> Tensor:
        return (value.unsqueeze(-2) == torch.arange(self.levels, device=value.device)[:, None]).float()

    def value(self, code: Tensor) -> Tensor:
        return (code * torch.arange(self.levels, device=code.device)[:, None]).sum(-2)

    def features(self, code: Tensor) -> Tensor:
        parts = [] if self.scores is None else [(code * constant(self.scores, code.device)).sum(-2, keepdim=True)]
        if self.levels != 2:
            parts.append(code - constant(self.shares, code.device))
        return torch.cat(parts, -2)


@dataclass(frozen=True)
class NumericVariable(Constant):
    """Its head works on an unbounded scale, which is bent into the column's range only close to the limits."""

    column: Numeric
    components: int

    @property
    def head(self) -> Mixture:
        return Mixture(self.components, self.column.zero_spike)

    @property
    def width(self) -> int:
        return self.head.width

    dense_width = width

    def code(self, value: Tensor) -> Tensor:
        value = value.unsqueeze(-2)
        free = value
        for side, limit in reversed(self._limits):
            depth = (side * (free - limit) / EDGE).clamp(min=0.01)
            free = limit + side * EDGE * (depth + torch.log(-torch.expm1(-depth)))
        if not self.column.zero_spike:
            return free
        off = ((value - self._standard(0.0)).abs() > 1e-6).float()
        return torch.cat([free * off, off], -2)

    def value(self, code: Tensor) -> Tensor:
        value = self._bend(code[..., 0, :])
        return (
            torch.lerp(torch.full_like(value, self._standard(0.0)), value, code[..., 1, :])
            if self.column.zero_spike
            else value
        )

    def features(self, code: Tensor) -> Tensor:
        value = self.value(code).unsqueeze(-2)
        return torch.cat([value, 2 * code[..., 1:, :] - 1], -2) if self.column.zero_spike else value

    def mean(self, params: Tensor, log_scale: Tensor) -> Tensor:
        """The expected value, `(..., rows)`: exact without limits, by quadrature with them."""
        mean = params[..., 0, :]
        if self._limits:
            shape = self.head.shape(params)
            normal = standard_normal((torch.arange(QUANTILES, device=params.device) + 0.5) / QUANTILES)
            centres, sds = params[..., :1, :] + log_scale.exp() * shape.offsets, (log_scale + shape.log_sds).exp()
            bent = torch.stack([self._bend(centres + sds * point) for point in normal]).mean(0)
            mean = (shape.log_weights.exp() * bent).sum(-2)
        if self.column.zero_spike:
            zero = self._standard(0.0)
            return zero + self.head.off_spike(params)[..., 0, :] * (mean - zero)
        return mean

    def _standard(self, number: float) -> float:
        return (number - self.column.mean) / self.column.std

    @cached_property
    def _limits(self) -> tuple[tuple[int, float], ...]:
        """The side on which values lie and the encoded limit, for each end of the range that is within reach."""
        column, limits = self.column, []
        for side, limit in ((1, column.low), (-1, column.high)):
            if limit is not None and abs(self._standard(limit)) < 10:
                beside_spike = column.zero_spike and limit == 0
                rounding = (0.5 if beside_spike else -0.5) if column.integer else 0.0
                limits.append((side, self._standard(limit + side * rounding)))
        return tuple(limits)

    def _bend(self, free: Tensor) -> Tensor:
        for side, limit in self._limits:
            free = limit + side * softplus(side * (free - limit), beta=1 / EDGE)
        return free


Variable = DiscreteVariable | NumericVariable
Variables = Mapping[str, Variable]


def variables_of(
    schema: Mapping[str, Column], shares: Mapping[str, Sequence[float]], components: int
) -> dict[str, Variable]:
    return {
        name: DiscreteVariable(column, tuple(shares[name]))
        if isinstance(column, Discrete)
        else NumericVariable(column, components)
        for name, column in schema.items()
    }


class Features(dict[str, Tensor]):
    """The features of the columns in `codes`, each computed when it is first read."""

    def __init__(self, variables: Variables, codes: Codes) -> None:
        super().__init__()
        self.variables, self.codes = variables, codes

    def __missing__(self, name: str) -> Tensor:
        self[name] = self.variables[name].features(self.codes[name])
        return self[name]

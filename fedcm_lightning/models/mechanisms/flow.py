"""A neural spline flow (Durkan et al., 2019) for what a number's mean leaves, in the place of a mixture of normals."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.models.heads import Head, Mixture, choose, normal_log_density, standard_normal
from fedcm_lightning.models.mechanisms.default import Default

BINS = 12
BOUND = 4.0  # residual spreads; beyond them the tails are normal


@dataclass(frozen=True)
class Flow(Default):
    name = "flow"

    def head(self, usual: Head) -> Head:
        if not isinstance(usual, Mixture):
            raise ConfigError("The mechanism flow is for continuous columns. Take the others out of model.mechanisms.")
        return Spline(BINS, usual.spike)


@dataclass(frozen=True)
class Spline(Mixture):
    """After the lead outputs and the log of the spread come the widths, heights and slopes of `components` bins."""

    def log_density(self, params: Tensor, residual: Tensor) -> Tensor:
        params, residual = torch.broadcast_tensors(params, residual)
        spline, log_spread = self._spline(params)
        normal, log_slope = spline.call_and_ladj(residual[..., 0, :] * torch.exp(-log_spread))
        return normal_log_density(normal, 0.0, log_spread * 0) + log_slope - log_spread

    def draw(self, params: Tensor, log_scale: Tensor, noise: Tensor) -> Tensor:
        params, normal = torch.broadcast_tensors(params, standard_normal(noise[..., 1:, :]))
        spline, log_spread = self._spline(params)
        residual = log_spread.exp() * spline.inv(normal[..., 0, :])
        value = params[..., :1, :] + log_scale.exp() * residual.unsqueeze(-2)
        if not self.spike:
            return value
        chance = self.off_spike(params)
        off = choose(torch.cat([chance, 1 - chance], -2), noise[..., :1, :])[..., :1, :]
        return torch.cat([value * off, off], -2)

    def _spline(self, params: Tensor) -> tuple[Any, Tensor]:
        from zuko.transforms import MonotonicRQSTransform  # slow to import

        _, log_spread, widths, heights, slopes = params.mT.split([self.leads, 1, *[self.components] * 3], -1)
        return MonotonicRQSTransform(widths, heights, slopes[..., 1:], bound=BOUND), log_spread[..., 0].clamp(-4, 3)

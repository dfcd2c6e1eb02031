"""Whether a number's residuals are plain: about normal, and equally spread everywhere. If not, a perceptron has to
learn their shape."""

import torch
from torch import Tensor

from fedcm_lightning.gate.statistic import Sums

CLIP = 3.0  # residual spreads, so that a few outliers don't decide
KURTOSIS = 2.95  # of a normal that is clipped there
CLEAR = 4.0  # standard errors
MATERIAL = (0.4, 0.8, 0.3)  # skewness, excess kurtosis, and a region's relative excess of variance


def moments(residuals: Tensor) -> Tensor:
    """Each row's powers from 0 to 4, `(5, rows)`, from standardised `residuals`."""
    return residuals.clamp(-CLIP, CLIP) ** torch.arange(5)[:, None]


def spreads(residuals: Tensor, design: Tensor) -> Tensor:
    """With each term's square for a weight: the sums of the squared residuals, of the weights and of their squares."""
    weights = design.square().clamp(max=CLIP**2)
    return torch.stack([weights @ moments(residuals)[2], weights.sum(1), weights.square().sum(1)])


def are_plain(sums: Sums) -> bool:
    """From the totals of the `moments` and the `spreads`."""
    rows, _, second, third, fourth = sums["moments"].tolist()
    if rows < 1 or second <= 0:
        return True
    variance, (weighted, weights, squares) = second / rows, sums["spreads"].clamp(min=1)
    found = (third / rows / variance**1.5, fourth / rows / variance**2 - KURTOSIS, weighted / weights / variance - 1)
    errors = ((6 / rows) ** 0.5, (24 / rows) ** 0.5, (2 * squares + 10).sqrt() / weights)
    return not any(
        (torch.as_tensor(abs(each)) > torch.as_tensor(CLEAR * error).clamp(min=least)).any()
        for each, error, least in zip(found, errors, MATERIAL, strict=True)
    )

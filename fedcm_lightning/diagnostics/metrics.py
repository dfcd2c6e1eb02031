"""Distances between real and generated values.

Values lie along the last axis, and NaN stands for no value. Each entry of the leading axes gets its own distance.
`weights` are those of the real values.
"""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


def level_counts(values: Tensor, levels: int, weights: Tensor | float = 1.0) -> Tensor:
    """How often each level's index occurs, `(..., levels)`."""
    counts = values.new_zeros(*values.shape[:-1], levels)
    return counts.scatter_add_(-1, values.nan_to_num().long(), (~values.isnan()).to(values.dtype) * weights)


class TotalVariation(Metric):
    """Half the summed differences between the levels' shares. Its state is counts alone.

    >>> TotalVariation(2)(torch.tensor([0.0, 0, 0, 1]), torch.tensor([0.0, 1])).item()
    0.25
    """

    higher_is_better = is_differentiable = full_state_update = False
    real: Tensor
    generated: Tensor

    def __init__(self, levels: int, **options: Any) -> None:
        super().__init__(sync_on_compute=False, **options)  # a process has whole sites
        self.levels = levels
        for name in ("real", "generated"):
            self.add_state(name, torch.zeros(levels), dist_reduce_fx="sum")

    def update(self, real: Tensor, generated: Tensor, weights: Tensor | float = 1.0) -> None:
        self.real = self.real + level_counts(real, self.levels, weights)
        self.generated = self.generated + level_counts(generated, self.levels)

    def compute(self) -> Tensor:
        real, generated = (counts / counts.sum(-1, keepdim=True) for counts in (self.real, self.generated))
        return (real - generated).abs().sum(-1) / 2


class Wasserstein(Metric):
    """The area between the two empirical distribution functions.

    >>> Wasserstein()(torch.tensor([0.0, 1]), torch.tensor([2.0, 3])).item()
    2.0
    """

    higher_is_better = is_differentiable = full_state_update = False
    real: list[Tensor]
    generated: list[Tensor]
    weights: list[Tensor]

    def __init__(self, **options: Any) -> None:
        super().__init__(sync_on_compute=False, **options)  # a process has whole sites
        for name in ("real", "generated", "weights"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, real: Tensor, generated: Tensor, weights: Tensor | float = 1.0) -> None:
        # torchmetrics joins batches along the first axis.
        self.real.append(real.movedim(-1, 0))
        self.weights.append((~real.isnan() * weights).movedim(-1, 0))
        self.generated.append(generated.movedim(-1, 0))

    def compute(self) -> Tensor:
        real, generated = dim_zero_cat(self.real), dim_zero_cat(self.generated)
        up, down = (each / each.sum(0) for each in (dim_zero_cat(self.weights), ~generated.isnan()))
        points, order = torch.cat([real, generated]).sort(0)  # NaN comes last
        gaps = torch.cat([up, -down]).gather(0, order).cumsum(0)
        return (gaps[:-1].abs() * points.diff(dim=0).nan_to_num()).sum(0)

"""Discrete mechanisms under differential privacy: each site releases its tables of counts once, with noise."""

import math

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedcm_lightning.gate.statistic import Sums
from fedcm_lightning.privacy.plan import Plan

Pooled = list[tuple[list[float], float]]  # for each table: its cells summed over sites, and their noise's deviation


def exact_counts(plan: Plan, table: pd.DataFrame) -> list[Tensor]:
    """The cells of each table of the plan, from the rows that have all its columns."""
    encoded = pd.DataFrame(plan.agreement.schema.encode(table), columns=list(plan.agreement.schema))
    found = []
    for each, shape in plan.tables.items():
        cells = np.ravel_multi_index(tuple(encoded[[each.column, *each.inputs]].dropna().to_numpy(int).T), shape)
        found.append(torch.from_numpy(np.bincount(cells, minlength=math.prod(shape))))
    return found


def pool(plan: Plan, totals: Sums) -> Pooled:
    """Negative counts are kept until the sites are summed: clipped at each site, they would add up to a bias."""
    return [
        (totals[str(index)].view(math.prod(shape)).tolist(), plan.count_sd * math.sqrt(totals["sites"]))
        for index, shape in enumerate(plan.tables.values())
    ]


def with_replicas(noisy: Tensor, sd: float, replicas: int) -> Tensor:
    """`(levels, cells)` made possible, then its parametric bootstrap, which repeats both the sampling and the noise."""
    main = _nearest_counts(noisy)[None]
    drawn = torch.poisson(main.repeat(replicas, 1, 1))
    return torch.cat([main, _nearest_counts(drawn + sd * torch.randn_like(drawn))])


def own_with_replicas(own: Tensor, pooled: Tensor, share: float, sd: float, replicas: int) -> Tensor:
    """A site's own noisy counts, for a mechanism with site terms. Some may be negative, but not their sum over sites.

    Each site takes its `share` of what makes the `pooled` counts possible.
    """
    main = own + share * (_nearest_counts(pooled) - pooled)
    spread = (main.clamp(min=0) + sd**2).sqrt()
    return torch.cat([main[None], main + spread * torch.randn(replicas, *main.shape)])


def _nearest_counts(noisy: Tensor) -> Tensor:
    """The closest counts that aren't negative and have the same sum over the levels (Duchi et al., 2008).

    >>> _nearest_counts(torch.tensor([[-3.0], [9.0], [14.0]])).flatten().tolist()
    [0.0, 7.5, 12.5]
    """
    running = noisy.sort(-2, descending=True).values.cumsum(-2)
    shifts = (running - running[..., -1:, :].clamp(min=0)) / torch.arange(1, noisy.shape[-2] + 1)[:, None]
    return (noisy - shifts.amax(-2, keepdim=True)).clamp(min=0)

"""FedAvg (McMahan et al., 2017) over the shared proxies. Simulated and networked sites both go through here."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from fedcm_lightning.federation.local import contributions
from fedcm_lightning.federation.study import Study
from fedcm_lightning.models.pair import Pair
from fedcm_lightning.models.proxies import Bank

MOMENTS = ("exp_avg", "exp_avg_sq")


def update_of(pair: Pair, optimizers: Sequence[Optimizer]) -> Iterator[Tensor]:
    """What sites send for a shared pair, as `(conditionals, sites, ...)` views that can be written back to.

    Adam's moments travel with the weights. Left at home, they make each site rescale its steps in its own way, and
    the average then settles away from the pooled fit.
    """
    for parameter in (each for each in pair.parameters() if each.requires_grad):
        states = (optimizer.state[parameter] for optimizer in optimizers if parameter in optimizer.state)
        for tensor in (parameter.detach(), *(state[moment] for state in states for moment in MOMENTS)):
            yield tensor.unflatten(0, (-1, pair.sites))


def site_rows(study: Study, bank: Bank) -> Tensor:
    """The rows that weigh the study's sites in a shared bank's average, `(conditionals, sites)`."""
    return torch.tensor([list(contributions(study, each).values()) for each in bank.conditionals]).float()


def average(updates: Tensor, rows: Tensor) -> Tensor:
    """The mean of `(conditionals, sites, ...)` over sites, each weighted by its `(conditionals, sites)` rows."""
    shares = rows / rows.sum(1, keepdim=True)
    return (shares.unsqueeze(1) @ updates.flatten(2)).view(len(updates), 1, *updates.shape[2:])


def participants(sites: int, fraction: float, seed: int, round_: int) -> np.ndarray:
    """Which sites take part in a round, as a mask: a fraction of them, and at least one."""
    order = np.random.default_rng([seed, round_]).permutation(sites)
    return order < max(1, round(fraction * sites))


def rows_taking_part(rows: Tensor, taking_part: Tensor) -> Tensor:
    """A conditional whose columns no drawn site has is trained by the sites that do have them."""
    drawn = rows * taking_part
    return torch.where(drawn.sum(1, keepdim=True) > 0, drawn, rows)

"""Choosing how flexible each proxy may be, by cross-validation on the axis of copies."""

import math

import torch
from torch import Tensor

from fedcm_lightning.models.rows import Rows

STRENGTHS = (math.inf, 0.5, 0.15, 0.04, 0.008)  # of the perceptron's decay; the first leaves the linear paths alone
UNTUNED = 0.3
FOLDS = 3
EVIDENCE = 3.0  # nats over all rows, which each step toward more flexibility has to earn


def fold_weights(rows: Rows, units: Tensor, held_out: bool) -> Tensor:
    """`(sites, strengths * folds, rows)`: the rows in or out of each copy's fold, weighted to stand for all."""
    in_fold = units[:, None] % FOLDS == torch.arange(FOLDS, device=units.device)[:, None]
    weights = in_fold * float(FOLDS) if held_out else ~in_fold * FOLDS / (FOLDS - 1)
    return weights.repeat(1, len(STRENGTHS), 1) * rows.weights[:, :1]


def choose_strength(losses: Tensor, rows: Tensor) -> Tensor:
    """The index of the best strength, from mean held-out `losses` `(..., strengths)` that rest on `rows` `(...)`."""
    handicap = EVIDENCE * torch.arange(len(STRENGTHS), device=losses.device)
    return (losses.nan_to_num(math.inf) * rows.unsqueeze(-1) + handicap).argmin(-1)

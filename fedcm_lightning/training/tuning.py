"""Choosing how flexible each proxy may be: each strength of decay is one copy, and all are scored on the same rows."""

import math

import torch
from torch import Tensor

from fedcm_lightning.models.rows import Rows

STRENGTHS = (math.inf, 0.3, 0.08, 0.02)  # of the perceptron's decay; the first leaves the linear paths alone
UNTUNED = 0.3
PARTS = 5  # of the rows, of which one is held out
EVIDENCE = 2.0  # nats over the held-out rows, which each step toward more flexibility has to earn


def is_held_out(units: Tensor) -> Tensor:
    return units % PARTS == 0


def split_weights(rows: Rows, units: Tensor, held_out: bool) -> Tensor:
    """`(sites, 1, rows)`: the rows that are held out, or the others, weighted to stand for all."""
    apart = is_held_out(units)[:, None]
    return (apart * float(PARTS) if held_out else ~apart * PARTS / (PARTS - 1)) * rows.weights[:, :1]


def choose_strength(losses: Tensor, rows: Tensor) -> Tensor:
    """The index of the best strength, from mean held-out `losses` `(..., strengths)` of a study of `rows` `(...)`."""
    handicap = EVIDENCE * torch.arange(len(STRENGTHS), device=losses.device)
    return (losses.nan_to_num(math.inf) * rows.unsqueeze(-1) / PARTS + handicap).argmin(-1)

"""Grouping pictures by their scores: k-means, grown by splitting (Linde, Buzo and Gray, 1980).

It reads only counts, sums and squares within each group. No picture's own scores seed a group.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

ITERATIONS = 8  # after each split


class Moments(NamedTuple):
    """Of each group's scores about its centre."""

    counts: Tensor  # (..., groups)
    sums: Tensor  # (..., groups, width)
    squares: Tensor  # (..., groups, width, width)


def nearest(scores: Tensor, centres: Tensor) -> Tensor:
    """The group of each of `scores`, `(..., rows, width)`, among `centres`, `(..., groups, width)`."""
    return (centres.square().sum(-1).unsqueeze(-2) - 2 * scores @ centres.mT).argmin(-1)


def moments(scores: Tensor, present: Tensor, centres: Tensor) -> Moments:
    """Of each site's `(sites, rows, width)` that are `present`."""
    members = one_hot(nearest(scores, centres), len(centres)) * present.to(scores.dtype)[..., None]
    errors = scores - members @ centres
    return Moments(members.sum(1), members.mT @ errors, torch.einsum("srg,sra,srb->sgab", members, errors, errors))


def find_centres(total: Callable[[Tensor], Moments], width: int, kinds: int) -> Tensor:
    """`(kinds, width)`, in order along the scores' main axis. `total` sums the moments about given centres."""

    def step(centres: Tensor) -> Tensor:
        found = total(centres)
        return centres + found.sums / found.counts.clamp(min=1)[:, None]

    centres = step(torch.zeros(1, width))
    main = _main_axis(total(centres).squares[0])
    while len(centres) < kinds:
        squares = total(centres).squares
        widest = int(squares.diagonal(dim1=1, dim2=2).sum(1).argmax())
        apart = 0.01 * _main_axis(squares[widest])
        centres = torch.cat([centres[:widest], centres[widest + 1 :], centres[widest] + torch.stack([apart, -apart])])
        for _ in range(ITERATIONS):
            centres = step(centres)
    return centres[(centres @ main).argsort()]


def _main_axis(squares: Tensor) -> Tensor:
    axis = torch.linalg.eigh(squares).eigenvectors[:, -1]
    return axis * axis[axis.abs().argmax()].sign()

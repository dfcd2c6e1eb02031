"""Grouping pictures by their scores: k-means, grown by splitting (Linde, Buzo and Gray, 1980).

Sites add up counts, sums and squares within each group. No picture's own scores seed a group.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

ITERATIONS = 8  # after each split


def nearest(scores: Tensor, centres: Tensor) -> Tensor:
    """The group of each of `scores`, `(..., rows, width)`, among `centres`, `(..., groups, width)`."""
    return (centres.square().sum(-1).unsqueeze(-2) - 2 * scores @ centres.mT).argmin(-1)


def find_centres(scores: Tensor, present: Tensor, kinds: int) -> Tensor:
    """`(kinds, width)` for the `(sites, rows, width)` that are `present`, in order along the scores' main axis."""
    weights = present.to(scores.dtype)[..., None]
    centres = _sum(weights, scores) / weights.sum().clamp(min=1)
    main, members = _main_axis((scores - centres) * weights), weights
    while len(centres) < kinds:
        errors = scores - members @ centres
        widest = int(_sum(members, errors.square()).sum(1).argmax())
        step = 0.01 * _main_axis(errors * members[..., widest, None])
        centres = torch.cat([centres[:widest], centres[widest + 1 :], centres[widest] + torch.stack([step, -step])])
        for _ in range(ITERATIONS):
            members = one_hot(nearest(scores, centres), len(centres)) * weights
            counts = members.sum((0, 1))[:, None]
            centres = torch.where(counts > 0, _sum(members, scores) / counts, centres)
    return centres[(centres @ main).argsort()]


def _sum(members: Tensor, values: Tensor) -> Tensor:
    """Over each site's rows, then over the sites."""
    return (members.mT @ values).sum(0)


def _main_axis(centred: Tensor) -> Tensor:
    axis = torch.linalg.eigh(_sum(centred, centred)).eigenvectors[:, -1]
    return axis * axis[axis.abs().argmax()].sign()

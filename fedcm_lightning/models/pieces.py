"""A large stack on a CPU, a few members at a time: all at once, its activations would fall out of the cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedcm_lightning.models.layers import Network, per_member, view_members

CACHED = 2**20  # numbers in the widest activation of a piece


def in_pieces(loss_of: Callable[[Network, slice | None], Tensor], network: Network, rows: int) -> Tensor:
    """`loss_of(network, None)`, which is per member, with the same gradient."""
    sites, copies = network.bias.shape[:2]
    size = max(1, CACHED // (copies * network.widest * rows))
    if network.bias.device.type != "cpu" or sites <= 2 * size:
        return loss_of(network, None)
    losses, slopes = [], [torch.zeros_like(each) for each in network.parameters()]
    for part in (slice(start, start + size) for start in range(0, sites, size)):
        piece = view_members(network, lambda p, part=part: p[part])  # type: ignore[misc]
        piece.rest_if_unused()
        for parameter, slope in zip(piece.parameters(), slopes, strict=True):
            parameter.grad = slope[part]
        if (loss := loss_of(piece, part)).requires_grad:
            loss.sum().backward()
        losses.append(loss.detach())
    pairs = zip(network.parameters(), slopes, strict=True)
    zeros_with_the_slopes = (per_member((each - each.detach()) * slope) for each, slope in pairs)
    return sum(zeros_with_the_slopes, torch.cat(losses))

"""Shrinkage that adapts to the data: what keeps a table of fifty rows honest and leaves one of fifty thousand alone."""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from fedcm_lightning.models.heads import Head, Mixture
from fedcm_lightning.models.layers import Network

BIAS_VARIANCE = 4.0
CONFOUNDER_SLACK = 10.0  # shrinking a confounder's slope would leave part of its bias in the effect


class Role(IntEnum):
    """Inputs with the same role share one prior variance."""

    FIRST = 0
    DENSE = 1
    ONE_HOT = 2


def linear_precision(weight: Tensor, information: Tensor, roles: Tensor, has_lead: bool) -> Tensor:
    """The precision of a normal prior on each weight, estimated from the weights of its group (empirical Bayes).

    A group is the lead output or the other outputs, with the inputs of one role. With `m` the group's mean square and
    `h` the information per weight, EM's fixed point for the prior variance is m/2 + sqrt(m^2/4 + m/h): a group with no
    more signal than noise goes to zero, and a strong one is barely touched.

    `information` broadcasts to `weight`; `roles` is `(sites, 1, inputs, roles)`, one-hot and zero on padding.
    """
    squares = weight.square()
    lead, rest = squares.split([int(has_lead), squares.shape[2] - has_lead], 2)
    squares = torch.cat([lead, rest.mean(2, keepdim=True).expand_as(rest)], 2)
    m = (squares @ roles / roles.sum(2, keepdim=True).clamp(min=1)) @ roles.mT
    return 1 / (m / 2 + (m.square() / 4 + m / information).sqrt() + 0.1 / information)


@torch.no_grad()
def precisions(
    network: Network, head: Head, roles: Tensor, variances: Tensor, rows: Tensor, strength: Tensor
) -> Sequence[tuple[Tensor, Tensor]]:
    """Each penalised parameter of `network`, with the precision of its prior per row.

    `variances`, `(sites, 1, 1, inputs)`, are those of the inputs. `rows` and the perceptron's `strength` are per member.
    The perceptron's decay grows as the square root of the rows, like a lasso's, and is lighter on the inputs that
    it has come to rely on.
    """
    information = rows * head.information(network.log_scale) * variances
    linear = linear_precision(network.linear, information, roles, head.has_lead)
    if head.has_lead:
        linear[:, :, :1] /= 1 + (CONFOUNDER_SLACK - 1) * roles[..., : Role.ONE_HOT].sum(-1).unsqueeze(2)
    gated = linear_precision(network.gated, information, roles, head.has_lead)

    decay = strength * rows.sqrt() * (torch.exp(-network.log_scale) if isinstance(head, Mixture) else 1.0)
    first, *later = network.mlp.weights
    use = first.square().sum(2, keepdim=True).sqrt() + 1e-8
    relative_use = use * use.sum(-1, keepdim=True) / use.square().sum(-1, keepdim=True)
    found = [
        (network.linear, linear),
        (network.gated, gated),
        (network.bias, torch.full_like(rows, 1 / BIAS_VARIANCE)),
        (first, decay / (relative_use + 0.05)),
        *((weight, decay) for weight in later),
    ]
    return [(parameter, precision / rows) for parameter, precision in found]

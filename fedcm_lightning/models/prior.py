"""Shrinkage that adapts to the data: it steadies a table of fifty rows and leaves one of fifty thousand alone."""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from fedcm_lightning.models.heads import Categorical, Head, Mixture
from fedcm_lightning.models.layers import Evidence, Penalty

VAGUE = 0.25  # the precision of biases, and of the slope of the most treatment-like input
FLOOR = 0.3  # the least prior variance, in sampling variances: a group at zero can still grow
CELL_PRECISION, CELL_ROWS = 0.3, 10.0  # weak: shrinkage toward uniform adds up along a chain of tables
TAILS = 10.0  # Student's degrees of freedom. Shrinking a strong confounder's slope would leave its bias in the effect.
CURVE_COST, CURVE_GROWTH, CURVE_FLOOR = 1.5, 0.75, 0.2
SITE_COST, SITE_FLOOR = 2.0, 0.3
LEVEL_FLOOR = 0.08  # in its place for many levels, whose noise would add up to a worse table than the pooled one


class Role(IntEnum):
    """Inputs with the same role share one prior."""

    FIRST = 0
    DENSE = 1
    ONE_HOT = 2
    CELL = 3


def group_means(products: Tensor, roles: Tensor, leads: int) -> Tensor:
    """For each weight, the mean over its group: a lead output or all the others, with the inputs of one role.

    `roles` is `(sites, 1, inputs, roles)`, one-hot and zero on padding.
    """
    lead, rest = products.split([leads, products.shape[2] - leads], 2)
    products = torch.cat([lead, rest.mean(2, keepdim=True).expand_as(rest)], 2)
    return (products @ roles / roles.sum(2, keepdim=True).clamp(min=1)) @ roles.mT


def slope_precision(
    linear: Tensor, gated: Tensor, information: Tensor, roles: Tensor, leads: int
) -> tuple[Tensor, ...]:
    """The 2 x 2 precision of each input's (linear, gated) pair of weights, estimated from its group (empirical Bayes).

    A full covariance can learn that both arms have the same slopes, that one arm has none, or that one's are a multiple
    of the other's. Along an eigenvector of the group's mean square, with eigenvalue m and `information` h per weight,
    EM's fixed point for the prior variance is m/2 + sqrt(m^2/4 + m/h). So a direction with no more signal than noise
    goes to zero, and a strong one is barely touched.
    """
    first, cell = roles[..., Role.FIRST].unsqueeze(2), roles[..., Role.CELL].unsqueeze(2)
    a, b, c = (group_means(each, roles, leads) for each in (linear**2, linear * gated * (1 - first - cell), gated**2))
    middle, radius = (a + c) / 2, torch.hypot((a - c) / 2, b).clamp(min=1e-12)
    wide, narrow = (_precision(m, information) for m in (middle + radius, (middle - radius).clamp(min=0)))
    mean, tilt = (wide + narrow) / 2, (wide - narrow) / (2 * radius)
    aa, ab, cc = (mean + tilt * (a - middle)).clamp(min=0), tilt * b, (mean + tilt * (c - middle)).clamp(min=0)
    outlying = (aa * linear**2 + 2 * ab * linear * gated + cc * gated**2).clamp(min=0)
    aa, ab, cc = (each * TAILS / (TAILS + outlying) for each in (aa, ab, cc))
    aa[:, :, :leads] = aa[:, :, :leads] * (1 - first) + VAGUE * first
    return aa, ab, cc


def _precision(square: Tensor, information: Tensor) -> Tensor:
    return 1 / (square / 2 + (square**2 / 4 + square / information).sqrt() + FLOOR / information)


def on_plain_slopes(slopes: Tensor, log_scale: Tensor, head: Head, evidence: Evidence) -> Penalty:
    """As `on_slopes`, for a network with one linear path."""
    roles, variances, rows, _ = evidence
    squares = slopes.square()
    precision = _precision(group_means(squares, roles, head.leads), rows * head.information(log_scale) * variances)
    return Penalty(slopes, TAILS / (TAILS / precision + squares) / rows, slopes)


def on_slopes(slopes: Tensor, gated_slopes: Tensor, log_scale: Tensor, head: Head, evidence: Evidence) -> list[Penalty]:
    roles, variances, rows, _ = evidence
    information = rows * head.information(log_scale) * variances
    linear, across, gated = slope_precision(slopes, gated_slopes, information, roles, head.leads)
    # Once the rows allow it, each level of a treatment, and each combination of discrete inputs, speaks for itself.
    most = (CELL_ROWS / (rows * variances)).clamp(min=CELL_PRECISION)
    free = slice(head.leads) if isinstance(head, Mixture) else slice(None)
    spoken_for = (roles[..., Role.CELL] + roles[..., Role.FIRST]).unsqueeze(2) > 0
    linear[:, :, free] = torch.where(spoken_for, linear[:, :, free].minimum(most), linear[:, :, free])
    return [
        Penalty(slopes, linear / rows, slopes),
        Penalty(slopes, across / rows, gated_slopes),
        Penalty(gated_slopes, across / rows, slopes),
        Penalty(gated_slopes, gated / rows, gated_slopes),
    ]


def decay(log_scale: Tensor, head: Head, evidence: Evidence) -> Tensor:
    """It grows as the square root of the rows, like a lasso's."""
    return evidence.strength * evidence.rows.sqrt() * (torch.exp(-log_scale) if isinstance(head, Mixture) else 1.0)


def on_perceptron(
    weights: Sequence[Tensor], gains: Sequence[float], log_scale: Tensor, head: Head, evidence: Evidence
) -> list[Penalty]:
    """The decay is lighter on the inputs that the perceptron has come to rely on."""
    first, precision = weights[0], decay(log_scale, head, evidence) / evidence.rows
    use = first.square().sum(2, keepdim=True).sqrt() + 1e-8
    relative_use = use * use.sum(-1, keepdim=True) / use.square().sum(-1, keepdim=True)
    later = (Penalty(each, gain**2 * precision, each) for each, gain in zip(weights[1:], gains[1:], strict=True))
    return [Penalty(first, precision / (relative_use + 0.05), first), *later]


def on_curves(curves: Tensor, terms: int, log_scale: Tensor, head: Head, evidence: Evidence) -> Penalty:
    """Each curve has a prior variance of its own, so that one with no more signal than noise goes to zero.

    The variance is MacKay's: the curve's squared length over the number of its terms that the rows determine.
    """
    information = (evidence.rows * head.information(log_scale)[..., : head.leads, :]).repeat(1, 1, 2, 1)
    size = curves.unflatten(-1, (-1, terms)).square().sum(-1) * information  # in sampling variances
    determined = CURVE_COST + (size + 1).log() * CURVE_GROWTH
    precision = (information * determined / (size + CURVE_FLOOR)).repeat_interleave(terms, -1)
    return Penalty(curves, precision / evidence.rows, curves)


def on_site_terms(terms: Tensor, head: Head, information: Tensor, rows: Tensor) -> Penalty:
    """Heavy tails: a term within about 2.5 standard errors goes nearly to zero, and a clear one is barely touched."""
    floor = LEVEL_FLOOR if isinstance(head, Categorical) and head.levels > 4 else SITE_FLOOR
    return Penalty(terms, SITE_COST / (rows * terms.square() + floor / information), terms)

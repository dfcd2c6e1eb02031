"""Whether a shared mechanism is the same at every site: a score test of each site against the others."""

import math
from collections.abc import Sequence

import torch
from scipy.stats import chi2
from torch import Tensor

from fedcm_lightning.agreement import Agreement
from fedcm_lightning.checks.residuals import residuals
from fedcm_lightning.checks.subsample import FALSE_ALARM, is_population
from fedcm_lightning.errors import some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.statistic import BySite, Computed, Statistic, Sum

MOST_TESTED = 16
MATERIAL = 0.2  # the shift at a site, in standard deviations of the residual
MATERIAL_OVERALL = 0.05  # and in those of the column
MOST_WARNINGS = 3
_PARTS = ("rows", "unit", "plain", "information", "scores")


class ScoreMoments(Statistic):
    """For each shared column, the sums of a regression of its proxy's residuals on the proxy's inputs.

    Where the site may be a cause, only the slopes are compared.
    """

    name = "homogeneity"

    def __call__(self, sites: Sites) -> Computed:
        sums: dict[str, Sum] = {}
        for each in (each for name, each in residuals(sites)[1].items() if name in sites.agreement.shared):
            design, rows = each.design.double(), each.design[:, 0].sum(-1)
            variances = each.variances if sites.agreement.schema[each.column].levels else each.variances[:, :1]
            information = torch.stack([(design * weights[:, None]) @ design.mT for weights in variances.unbind(1)], 1)
            scores, plain = each.scores.double() @ design.mT, each.plain
            if sites.settings.federation.site_effects == "auto":
                if is_population(sites.agreement, each.column):
                    continue
                information, scores, plain = *_without_level(information, scores), plain - 1
            found = (rows, each.unit, torch.full_like(rows, plain), information, scores)
            sums |= {f"{each.column}/{key}": Sum(value, rows) for key, value in zip(_PARTS, found, strict=True)}
        return sums


def _without_level(information: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """What is left once each site has a constant of its own."""
    means = information[..., 1:, :1] / information[..., :1, :1].clamp(min=1e-9)
    return information[..., 1:, 1:] - means * information[..., :1, 1:], scores[..., 1:] - means[..., 0] * scores[
        ..., :1
    ]


def differing(federation: Federation) -> dict[str, tuple[str, ...]]:
    """The shared nodes whose mechanism differs, each with its odd sites, or with none if no majority agrees."""
    if len(federation.sites) < 2 or not federation.agreement.shared:
        return {}
    released = federation.by_site(ScoreMoments())
    return differing_in(released, federation.agreement, len(released.sites))


def differing_in(released: BySite, agreement: Agreement, tested_sites: int) -> dict[str, tuple[str, ...]]:
    shared = [name for name in agreement.schema if f"{name}/rows" in released.sums]
    level = FALSE_ALARM / max(1, tested_sites * sum(released[f"{name}/scores"].shape[1] for name in shared))
    odd_sites: dict[str, set[int]] = {}
    taking_part: dict[str, int] = {}
    for name in shared:
        if odd := _odd_sites(level, *(released[f"{name}/{key}"] for key in _PARTS)):
            node = agreement.graph.node_of(name)
            odd_sites.setdefault(node, set()).update(odd)
            taking_part[node] = max(taking_part.get(node, 0), int((released[f"{name}/rows"] > 0).sum()))
    return {
        node: tuple(released.sites[index] for index in sorted(odd)) if 2 * len(odd) < taking_part[node] else ()
        for node, odd in odd_sites.items()
    }


def homogeneity_warnings(federation: Federation, differences: dict[str, tuple[str, ...]]) -> list[str]:
    """One warning for the nodes that have the same odd sites."""
    by_sites: dict[tuple[str, ...], list[str]] = {}
    for node, sites in differences.items():
        by_sites.setdefault(sites, []).append(node)
    if len(by_sites) > MOST_WARNINGS:
        by_sites = {(): list(differences)}
    return [_warning(federation, nodes, sites) for sites, nodes in by_sites.items()]


def _warning(federation: Federation, nodes: Sequence[str], sites: Sequence[str]) -> str:
    graph = federation.agreement.graph
    where = f"it differs at {some(sites)}" if sites else f"it differs among {some(federation.sites)}"
    joined = graph.ordered(frozenset().union(*map(graph.c_component, nodes)))
    return (
        f"The shared mechanism of {some(nodes)} isn't the same at every site: {where}. Sharing it blends the sites. "
        f"Take {some(joined)} out of federation.share, or check that the sites record it alike."
    )


def _odd_sites(
    level: float, rows: Tensor, unit: Tensor, plain: Tensor, information: Tensor, scores: Tensor
) -> list[int]:
    """Set aside the site that explains most of the disagreement, until the rest agree.

    A large odd site penalties the average toward itself, so the others have the larger residuals. But only without the
    odd one do the others agree with each other.
    """
    remaining, odd = rows > 0, list[int]()
    if remaining.sum() < 2 or plain.max() < 1:
        return odd
    information, scores = information.transpose(0, 1), scores.transpose(0, 1)[..., None]
    tested = min(int(plain.max()), MOST_TESTED)
    critical, least = chi2.isf(level, tested), max(MATERIAL, MATERIAL_OVERALL / float(unit[remaining].mean()))
    while remaining.sum() > 1:
        statistic = _against_the_rest(information[:, remaining], scores[:, remaining], tested).amax(0)
        own = rows[remaining]
        shift = ((statistic - tested) / (own * (1 - own / own.sum()))).clamp(min=0).sqrt()
        suspects = (statistic > critical) & (shift > least)
        if not suspects.any():
            break
        at_once = min(int(suspects.sum()), math.ceil(len(rows) / 20))
        worst = remaining.nonzero()[:, 0][(statistic * suspects).topk(at_once).indices]
        remaining[worst] = False
        odd += worst.tolist()
    return odd


def _against_the_rest(information: Tensor, scores: Tensor, tested: int) -> Tensor:
    """Rao's statistic, `(scores, sites)`, for a site having its own coefficients of the first `tested` terms.

    All terms get common coefficients first. They take up what the proxy misses everywhere, which would otherwise show
    as a difference between sites whose inputs differ.
    """
    ridge = torch.eye(information.shape[-1], dtype=information.dtype)
    pooled = torch.linalg.inv(information.sum(1, keepdim=True) + 1e-3 * ridge)
    own = information[:, :, :tested]
    left = scores[:, :, :tested] - own @ (pooled @ scores.sum(1, keepdim=True))
    variance = own[..., :tested] - own @ pooled @ own.mT + ridge[:tested, :tested]
    return (left * torch.linalg.solve(variance, left)).sum((-2, -1))

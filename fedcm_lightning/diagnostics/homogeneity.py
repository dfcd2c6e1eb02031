"""Whether a shared mechanism is the same at every site: a score test of each site against the others.

Each site tests its own sums against their total, and releases only the test's statistic.
"""

from collections.abc import Sequence

import torch
from scipy.stats import chi2
from torch import Tensor

from fedcm_lightning.diagnostics.residuals import residuals
from fedcm_lightning.diagnostics.subsample import FALSE_ALARM, is_population
from fedcm_lightning.errors import some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import Computed, Statistic, Sum, Sums

MOST_TESTED = 16
MATERIAL = 0.2  # the shift at a site, in standard deviations of the residual
MATERIAL_OVERALL = 0.05  # and in those of the column
MOST_WARNINGS = 3

Pair = tuple[Tensor, Tensor]


class ScoreMoments(Statistic):
    """For each shared column, the sums of a regression of its proxy's residuals on the proxy's inputs.

    Where the site may be a cause, only the slopes are compared.
    """

    name = "homogeneity"

    def __call__(self, sites: Sites) -> Computed:
        return sites.cached("score moments", None, lambda: _score_moments(sites))


def _score_moments(sites: Sites) -> dict[str, Sum]:
    sums: dict[str, Sum] = {}
    subsample, of_columns = residuals(sites)
    for each in (each for name, each in of_columns.items() if name in sites.agreement.shared):
        design, rows = each.design.double(), each.design[:, 0].sum(-1)
        variances = each.variances if sites.agreement.schema[each.column].levels else each.variances[:, :1]
        weighted = design * subsample.weights
        information = torch.stack([(weighted * own[:, None]) @ design.mT for own in variances.unbind(1)], 1)
        scores, plain = each.scores.double() @ weighted.mT, each.plain
        parts = subsample.by_cluster(each.scores[:, :, None] * weighted[:, None]) if subsample.has_design else None
        if sites.settings.federation.site_effects == "auto":
            if is_population(sites.agreement, each.column):
                continue
            means = information[..., 1:, :1] / information[..., :1, :1].clamp(min=1e-9)
            information, scores = _without_level(information, means), _without_level(scores[..., None], means)[..., 0]
            information, parts, plain = (
                information[..., 1:],
                None if parts is None else _without_level(parts, means),
                plain - 1,
            )
        found = {"rows": rows, "unit": each.unit * rows, "plain": plain * rows, "information": information}
        found |= {} if parts is None else {"spread": parts @ parts.mT}
        people = sites.people(each.design[:, 0])
        sums |= {f"{each.column}/{key}": Sum(value, people) for key, value in (found | {"scores": scores}).items()}
    return sums


class Disagreement(Statistic):
    """For each shared column, Rao's statistic for the site against what it leaves of the `totals` of `ScoreMoments`.

    With weights or clusters, the statistic that allows for them follows.
    """

    name, leaves_as = "disagreement", "line"

    totals: dict[str, float | list]

    def __call__(self, sites: Sites) -> Computed:
        own, found = sites.cached("score moments", None, lambda: _score_moments(sites)), {}
        totals = {name: torch.tensor(each, dtype=torch.float64) for name, each in self.totals.items()}
        for name, tested in _tested(totals).items():
            keys = [key for key in ("information", "scores", "spread") if f"{name}/{key}" in own]
            sums = {key: (own[f"{name}/{key}"].value, totals[f"{name}/{key}"]) for key in keys}
            statistics, rows = _against_the_rest(tested, **sums).amax(-1), own[f"{name}/rows"]
            found[name] = Sum(torch.stack([*statistics, rows.value], 1), rows.people)
        return found


def _tested(totals: Sums) -> dict[str, int]:
    """The number of each column's terms that are tested, where there are any."""
    names = (key.removesuffix("/plain") for key, each in totals.items() if key.endswith("/plain") and each > 0)
    return {name: min(MOST_TESTED, round(float(totals[f"{name}/plain"] / totals[f"{name}/rows"]))) for name in names}


def _without_level(sums: Tensor, means: Tensor) -> Tensor:
    """What is left of `(..., terms, any)` once each site has a constant of its own."""
    return sums[..., 1:, :] - means * sums[..., :1, :]


def differing(federation: Federation) -> dict[str, tuple[str, ...]]:
    """The shared nodes whose mechanism differs, each with its odd sites, or with none if no majority agrees."""
    if len(federation.sites) < 2 or not federation.agreement.shared:
        return {}
    if not (tested := _tested(totals := federation.total(ScoreMoments()))):
        return {}
    released = federation.by_site(Disagreement(totals={name: each.tolist() for name, each in totals.items()}))
    level = FALSE_ALARM / (len(released.sites) * sum(len(totals[f"{name}/scores"]) for name in tested))
    odd_sites: dict[str, set[int]] = {}
    taking_part: dict[str, int] = {}
    for name, terms in tested.items():
        (*statistics, rows), total = released[name].T, float(totals[f"{name}/rows"])
        inflation = (statistics[0] / statistics[-1]).nan_to_num(1.0).clamp(min=1)
        least = max(MATERIAL, MATERIAL_OVERALL * total / float(totals[f"{name}/unit"]))
        if odd := _odd_sites(statistics[0], rows, total, terms * inflation, chi2.isf(level, terms) * inflation, least):
            node = federation.agreement.graph.node_of(name)
            odd_sites.setdefault(node, set()).update(odd)
            taking_part[node] = max(taking_part.get(node, 0), int((rows > 0).sum()))
    return {
        node: tuple(released.sites[index] for index in sorted(odd)) if 2 * len(odd) < taking_part[node] else ()
        for node, odd in odd_sites.items()
    }


def homogeneity_warnings(federation: Federation, differences: dict[str, tuple[str, ...]]) -> list[Finding]:
    """One warning for the nodes that have the same odd sites."""
    by_sites: dict[tuple[str, ...], list[str]] = {}
    for node, sites in differences.items():
        by_sites.setdefault(sites, []).append(node)
    if len(by_sites) > MOST_WARNINGS:
        by_sites = {(): list(differences)}
    return [_warning(federation, nodes, sites) for sites, nodes in by_sites.items()]


def _warning(federation: Federation, nodes: Sequence[str], sites: Sequence[str]) -> Finding:
    graph = federation.agreement.graph
    where = f"it differs at {some(sites)}" if sites else f"it differs among {some(federation.sites)}"
    joined = graph.ordered(frozenset().union(*map(graph.c_component, nodes)))
    return Finding(
        "mechanism_differs",
        f"The shared mechanism of {some(nodes)} isn't the same at every site: {where}. Sharing it blends the sites, "
        "apart from their levels and the slopes that clearly differ, and that can bias an answer. "
        f"Take {some(joined)} out of federation.share, or check that the sites record it alike.",
        joined,
        sites,
    )


def _odd_sites(
    statistic: Tensor, rows: Tensor, total: float, usual: Tensor, critical: Tensor, least: float
) -> list[int]:
    """Set aside the site that explains most of the disagreement, until the rest agree.

    The odd sites are among every other's rest, and so make it seem to differ too. That much is taken off. Chance
    alone gives each site's statistic its `usual` value, and seldom its `critical` one.
    """
    shares = rows / total
    scale = (rows * (1 - shares)).clamp(min=1e-9).sqrt()  # from a shift to the root of its statistic
    shifts, odd = statistic.clamp(min=0).sqrt() / scale, torch.zeros(len(rows), dtype=torch.bool)
    while (rows[~odd] > 0).sum() > 1:
        pull = (shares * (1 - shares) * shifts)[odd].sum() / (1 - shares[odd].sum())
        left = ((shifts - pull / (1 - shares)).clamp(min=0) * scale).square()
        suspects = ~odd & (left > critical) & (left - usual > (least * scale).square())
        if not suspects.any():
            break
        odd[(left * suspects).argmax()] = True
    return odd.nonzero()[:, 0].tolist()


def _against_the_rest(tested: int, information: Pair, scores: Pair, spread: Pair | None = None) -> Tensor:
    """Rao's statistic, `(1 or 2, sites, scores)`, for a site having its own coefficients of the first `tested` terms.
    The second has the sandwich variance, from the `spread` of the clusters' weighted scores.

    Each pair holds the sites' sums and their total. All terms get common coefficients first. They take up what the
    proxy misses everywhere, which would otherwise show as a difference between sites whose inputs differ.
    """
    ridge = torch.eye(information[1].shape[-1], dtype=torch.float64)
    pooled, own = torch.linalg.inv(information[1] + 1e-3 * ridge), information[0][:, :, :tested]
    left = scores[0][:, :, :tested, None] - own @ (pooled @ scores[1][..., None])
    variances = [own[..., :tested] - own @ pooled @ own.mT]
    if spread:
        taken = own @ pooled
        kept = ridge[:tested] - taken
        variances.append(kept @ spread[0] @ kept.mT + taken @ (spread[1] - spread[0]) @ taken.mT)
    solved = (torch.linalg.solve(each + ridge[:tested, :tested], left) for each in variances)
    return torch.stack([(left * each).sum((-2, -1)) for each in solved]).nan_to_num(0.0, 0.0, 0.0)

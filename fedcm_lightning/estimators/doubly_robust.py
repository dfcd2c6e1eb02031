"""The doubly robust estimator: the proxies' g-formula, corrected by their cross-fitted residuals.

Each person gets a score, `Influences.influences`. The interval, the sites' own answers, clusters, subgroups and the
sensitivity are all sums of those scores.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import Formula
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimators.borrowing import from_elsewhere
from fedcm_lightning.estimators.estimate import Estimate, copies_of, require_rows
from fedcm_lightning.estimators.plug_in import of_proxies
from fedcm_lightning.estimators.score_intervals import freedom_of, jumps_of, on_scale
from fedcm_lightning.estimators.site_answers import SiteAnswer, with_sites
from fedcm_lightning.estimators.statistics import (
    MOST_PROJECTIONS,
    PEOPLE_PER_PROJECTION,
    CorrectedTotals,
    Influences,
    Listed,
    Projections,
    Regressions,
    ResultSlopes,
    SmallCells,
)
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.gate.statistic import Sums
from fedcm_lightning.models.structure import hidden_columns
from fedcm_lightning.training.copies import IMPUTATIONS

FEWEST_SITE_UNITS = 8  # sites, from which those that fix the treatment are taken for clusters


def supports(federation: Federation, estimand: Estimand, formula: Formula | None) -> bool:
    """It takes exact readings; and folds, or else proxies that learned under a budget, which can't overfit a row."""
    agreement, settings = federation.agreement, federation.settings
    if formula is None or not formula.reduced(estimand, agreement).read.isdisjoint(agreement.noise):
        return False
    if settings.private:
        shared = agreement.shared.issuperset(step.column for step in formula.steps)
        return shared and settings.intervals.folds > 0 and settings.intervals.replicas == 0
    return copies_of(federation).folds > 0


def doubly_robust(federation: Federation, estimand: Estimand, measure: Measure, by_site: bool) -> Estimate:
    """A private run has no copies to tell the error of its proxies, so it rests on however few rows are at hand."""
    agreement, copies = federation.agreement, copies_of(federation)
    formula = Formula.of(estimand, federation.variables).reduced(estimand, agreement)
    share = sum(agreement.sites[site].rows for site in federation.sites) / agreement.rows
    hidden = formula.read.intersection(hidden_columns(agreement, federation.variables)) - {*estimand.marked}
    draws = range(min(IMPUTATIONS, copies.replicas)) if hidden and copies.replicas else [None]
    each = [corrected(federation, estimand, measure.linear, draw) for draw in draws]
    found = on_scale(measure, _combined(each) if each[1:] else each[0])
    if share <= 0.5 and copies.folds and agreement.shared.issuperset(step.column for step in formula.steps):
        return from_elsewhere(of_proxies(federation, estimand, measure, by_site), found, share)
    if by_site and len(federation.sites) > 1:
        last = {key: (each[-1].influence or {})[key] for key in ("estimand", "draw")}
        lines = federation.by_site(SiteAnswer(**last, measure=measure))
        return with_sites(found, measure, lines, agreement.site_level.isdisjoint(estimand.treatments))
    return replace(found, sites=dict.fromkeys(federation.sites, found) if by_site else {})


def corrected(federation: Federation, estimand: Estimand, measure: Measure, draw: int | None) -> Estimate:
    arguments: dict[str, Any] = {"estimand": estimand, "draw": draw}
    arguments["pooled"] = [(each > 0).tolist() for each in federation.total(SmallCells(**arguments)).values()]
    regressions = federation.total(Regressions(**arguments))

    def solved(sums: Sums, part: str) -> Listed:
        grams = (regressions.get(f"{index}/gram") for index in range(len(arguments["pooled"])))
        return [
            None
            if gram is None
            else torch.linalg.solve(gram + 1e-9 * torch.eye(gram.shape[-1]), sums[f"{index}/{part}"]).tolist()
            for index, gram in enumerate(grams)
        ]

    arguments["fitted"] = solved(regressions, "scores")
    sums = federation.total(CorrectedTotals(**arguments))
    require_rows(sums["mass"])
    mass, means = sums["mass"], sums["totals"] / sums["mass"]
    arguments |= {"measure": measure, "means": means.tolist()}
    slopes = federation.total(ResultSlopes(**arguments))
    fixed = not federation.agreement.site_level.isdisjoint(estimand.treatments)
    arguments |= {"weights": solved(slopes, "slopes"), "by_site": fixed and len(federation.sites) >= FEWEST_SITE_UNITS}
    spread = federation.total(Influences(**arguments))
    squares, units = spread["squares"], spread["units"]
    require_rows(units)
    jumps = jumps_of(measure, spread["leverage"], spread["reach"]) * measure.by_world
    freedom = freedom_of(squares, spread["fourths"], units, jumps[: len(jumps) - 2 * measure.halves].max())
    spanning = federation.settings.dataset.cluster and len(federation.sites) > 1 and not federation.agreement.nested
    if spanning and not arguments["by_site"]:
        squares, freedom = _across_sites(federation, arguments, squares, freedom, int(units))
    variances = (squares * units / (units - 1).clamp(min=1) + spread["prior"]) / mass**2
    corrections = slopes["corrections"] / mass
    found = Estimate(
        measure(means), variances, freedom, measure.means(means), "doubly robust", float(mass), corrections
    )
    return replace(found, influence=arguments, leverage=spread["leverage"] / mass**2, jumps=jumps / mass)


def _across_sites(
    federation: Federation, arguments: dict[str, Any], squares: Tensor, freedom: Tensor, units: int
) -> tuple[Tensor, Tensor]:
    """With what the clusters that span sites add. That is an estimate from random projections, and has their error."""
    count = min(MOST_PROJECTIONS, max(1, units // PEOPLE_PER_PROJECTION))
    sums = federation.total(Projections(**arguments, count=count))
    added = ((sums["sums"].square().sum(-1) - sums["squares"]) / count).clamp(min=0)
    share = added / (squares + added).clamp(min=1e-300)
    return squares + added, 1 / (1 / freedom + share / count)


def _combined(draws: list[Estimate]) -> Estimate:
    """Rubin's rules."""
    results, count = torch.stack([each.results for each in draws]), len(draws)
    within, between = torch.stack([each.variances for each in draws]).mean(0), (1 + 1 / count) * results.var(0)
    freedom = (within + between) ** 2 / (within**2 / draws[0].freedom + between**2 / (count - 1)).clamp(min=1e-300)
    return replace(
        draws[0],
        results=results.mean(0),
        variances=within + between,
        freedom=freedom,
        means=torch.stack([each.means for each in draws]).mean(0),
    )

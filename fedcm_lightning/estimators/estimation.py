"""The one estimator behind every question that has a g-formula. It sees the sites' sums alone."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from scipy.special import chdtrc, stdtrit
from torch import Tensor

from fedcm_lightning.errors import SMALLEST_COUNT, QueryError
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import Formula
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimators.statistics import (
    MOST_PROJECTIONS,
    PEOPLE_PER_PROJECTION,
    CorrectedLine,
    CorrectedTotals,
    Influences,
    Listed,
    OwnEvidence,
    Projections,
    Regressions,
    Resampled,
    ResampledLine,
    ResultSlopes,
    SmallCells,
)
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.gate.statistic import BySite, Sums
from fedcm_lightning.models.structure import hidden_columns
from fedcm_lightning.training.copies import IMPUTATIONS, Copies

FEWEST_SITE_UNITS = 8  # sites, from which those that fix the treatment are taken for clusters
CLEAR = 2.5  # standard errors


@dataclass(frozen=True)
class Estimate:
    """A measure's results, with their variances and the degrees of freedom of those; NaN where there are none."""

    results: Tensor
    variances: Tensor
    freedom: Tensor
    means: Tensor  # (worlds, 1 or times), in the user's units
    method: str
    mass: float = 0.0  # the weight of the rows that it is for
    corrections: Tensor | None = None
    sites: dict[str, "Estimate"] = field(default_factory=dict)  # borrowing from the others as far as they agree
    evidence: dict[str, "Estimate"] = field(default_factory=dict)  # from the site's own rows alone
    heterogeneity: tuple[float, float] | None = None  # the first result's spread between sites, and its p-value
    influence: dict[str, Any] | None = None  # the arguments of `Influences`

    def margin(self) -> Tensor:
        """Half the width of each 95% interval."""
        return torch.from_numpy(stdtrit(self.freedom.clamp(min=1).numpy(), 0.975)) * self.variances.sqrt()


def copies_of(federation: Federation) -> Copies:
    agreement = federation.agreement
    return Copies.of(agreement, federation.settings, hidden_columns(agreement, federation.variables))


def corrects(federation: Federation, formula: Formula) -> bool:
    """It takes folds, or else proxies that learned under differential privacy, which can't overfit a row."""
    if (settings := federation.settings).private:
        shared = federation.agreement.shared.issuperset(step.column for step in formula.steps)
        return shared and settings.intervals.folds > 0 and settings.intervals.replicas == 0
    return copies_of(federation).folds > 0


def estimate(federation: Federation, estimand: Estimand, measure: Measure, by_site: bool = False) -> Estimate:
    """Doubly robust, unless the run has no folds, its readings are noisy, or most of its rows are elsewhere.

    A private run has no copies to tell the error of its proxies, so it is corrected by however few rows are at hand.
    """
    agreement, copies = federation.agreement, copies_of(federation)
    formula = Formula.of(estimand, federation.variables)
    read = {name for step in formula.steps for name in (step.column, *step.conditional.inputs)}
    if not corrects(federation, formula) or not read.isdisjoint(agreement.noise):
        return _resampled(federation, estimand, measure, copies, by_site)
    share = sum(agreement.sites[site].rows for site in federation.sites) / agreement.rows
    hidden = read.intersection(hidden_columns(agreement, federation.variables))
    draws = range(min(IMPUTATIONS, copies.replicas)) if hidden and copies.replicas else [None]
    each = [corrected(federation, formula, estimand, measure, draw, by_site) for draw in draws]
    found = _combined(each) if each[1:] else each[0]
    if share <= 0.5 and copies.folds and agreement.shared.issuperset(step.column for step in formula.steps):
        return _from_elsewhere(_resampled(federation, estimand, measure, copies, by_site), found, share)
    if by_site and len(federation.sites) > 1:
        return _with_evidence(found, federation.by_site(OwnEvidence(estimand=estimand, measure=measure)))
    return replace(found, sites=dict.fromkeys(federation.sites, found) if by_site else {})


def _lines(released: BySite, whole: Estimate) -> dict[str, Estimate]:
    """Of the sites that released an `answer_sums.line`."""
    found = {name: each[..., 0].where(each[..., 1] > 0, torch.nan) for name, each in released.sums.items()}
    return {
        site: replace(whole, results=results, variances=variances, means=means, mass=float(mass))
        for site, results, variances, means, mass in zip(released.sites, *found.values(), strict=True)
        if mass > 0
    }


def _resampled(federation: Federation, estimand: Estimand, measure: Measure, copies: Copies, by_site: bool) -> Estimate:
    sums = federation.total(Resampled(estimand=estimand))
    _require_rows(sums["mass"][0])
    means = sums["totals"] / sums["mass"].clamp(min=1e-30)[:, None, None]
    results = measure(means)
    freedom = torch.full_like(results[0], (copies.replicas or copies.folds) - 1)
    found = Estimate(results[0], copies.error(results.T).square(), freedom, measure.means(means[0]), copies.method)
    if not by_site:
        return found
    return replace(found, sites=_lines(federation.by_site(ResampledLine(estimand=estimand, measure=measure)), found))


def corrected(
    federation: Federation, formula: Formula, estimand: Estimand, measure: Measure, draw: int | None, by_site: bool
) -> Estimate:
    arguments: dict[str, Any] = {"estimand": estimand, "draw": draw}
    arguments["pooled"] = [(each > 0).tolist() for each in federation.total(SmallCells(**arguments)).values()]
    regressions = federation.total(Regressions(**arguments))

    def solved(sums: Sums, part: str) -> Listed:
        grams = (regressions.get(f"{index}/gram") for index in range(len(formula.steps)))
        return [
            None
            if gram is None
            else torch.linalg.solve(gram + 1e-9 * torch.eye(gram.shape[-1]), sums[f"{index}/{part}"]).tolist()
            for index, gram in enumerate(grams)
        ]

    arguments["fitted"] = solved(regressions, "scores")
    sums = federation.total(CorrectedTotals(**arguments))
    _require_rows(sums["mass"])
    mass, means = sums["mass"], sums["totals"] / sums["mass"]
    arguments |= {"measure": measure, "means": means.tolist()}
    slopes = federation.total(ResultSlopes(**arguments))
    lines = federation.by_site(CorrectedLine(**arguments)) if by_site and len(federation.sites) > 1 else None
    fixed = not federation.agreement.site_level.isdisjoint(estimand.treatments)
    arguments |= {"weights": solved(slopes, "slopes"), "by_site": fixed and len(federation.sites) >= FEWEST_SITE_UNITS}
    spread = federation.total(Influences(**arguments))
    squares, units = spread["squares"], spread["units"]
    _require_rows(units)
    # Satterthwaite's degrees of freedom. Where a few rows carry the answer, their own errors may be small by luck.
    freedom = (
        (3 * squares.square() / spread["fourths"].clamp(min=1e-300)).clamp(min=1).minimum((units - 1).clamp(min=1))
    )
    if federation.settings.dataset.cluster and len(federation.sites) > 1 and not arguments["by_site"]:
        squares, freedom = _across_sites(federation, arguments, squares, freedom, int(units))
    variances = (squares * units / (units - 1).clamp(min=1) + spread["prior"]) / mass**2
    corrections = slopes["corrections"] / mass
    found = Estimate(
        measure(means), variances, freedom, measure.means(means), "doubly robust", float(mass), corrections
    )
    common = (variances - spread["own"] / mass**2).clamp(min=0)
    sites = {
        site: replace(each, variances=common + each.variances)
        for site, each in (_lines(lines, found) if lines else {}).items()
    }
    return replace(found, sites=sites, influence=arguments)


def _across_sites(
    federation: Federation, arguments: dict[str, Any], squares: Tensor, freedom: Tensor, units: int
) -> tuple[Tensor, Tensor]:
    """With what the clusters that span sites add. That is an estimate from random projections, and has their error."""
    count = min(MOST_PROJECTIONS, max(1, units // PEOPLE_PER_PROJECTION))
    sums = federation.total(Projections(**arguments, count=count))
    added = ((sums["sums"].square().sum(-1) - sums["squares"]) / count).clamp(min=0)
    share = added / (squares + added).clamp(min=1e-300)
    return squares + added, 1 / (1 / freedom + share / count)


def _require_rows(told: Tensor) -> None:
    if not told:
        raise QueryError(f"The question has no support: fewer people than the smallest count meet it. {SMALLEST_COUNT}")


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
        sites={
            site: _combined([each.sites[site] for each in draws])
            for site in draws[0].sites
            if all(site in each.sites for each in draws)
        },
    )


def _from_elsewhere(model: Estimate, own: Estimate, share: float) -> Estimate:
    """The shared proxies know the absent sites' rows too, so their answer stands unless the rows at hand refute it."""
    if ((model.results - own.results).abs() > CLEAR * own.variances.sqrt()).any():
        return replace(own, sites=own.sites if len(own.sites) > 1 else dict.fromkeys(own.sites, own), corrections=None)
    found = replace(model, variances=model.variances.maximum(share * own.variances))
    return replace(found, sites=found.sites if len(found.sites) > 1 else dict.fromkeys(found.sites, found))


def _with_evidence(found: Estimate, own: BySite) -> Estimate:
    """Each site's answer moves toward its own evidence as far as the sites differ (DerSimonian and Laird, 1986)."""
    if not (names := [*found.sites]):
        return found
    which = [own.sites.index(site) for site in names]
    modelled, errors = (
        torch.stack([getattr(found.sites[site], key) for site in names]) for key in ("results", "variances")
    )
    variances, results = own["variances"][which], own["results"][which]
    modelled = modelled.where(modelled.isfinite(), found.results)
    precisions = torch.where(variances > 0, 1 / variances, 0.0)
    total, others = precisions.sum(0).clamp(min=1e-300), (precisions > 0).sum(0) - 1

    def spread(values: Tensor) -> tuple[Tensor, Tensor]:
        squares = (precisions * (values - (precisions * values).sum(0) / total).square()).sum(0)
        between = ((squares - others) / (total - precisions.square().sum(0) / total).clamp(min=1e-300)).clamp(min=0)
        return between * (others > 0), squares

    between, _ = spread(results - modelled)
    trust = between * precisions / (1 + between * precisions)
    moved, weights = trust * (results - modelled), torch.tensor([[found.sites[site].mass] for site in names]).double()
    moved = modelled + moved - (weights * moved).sum(0) / max(found.mass, float(weights.sum()))
    # How far the model sets a site apart is itself an estimate, though no worse a one than the site's own evidence.
    apart = (modelled - found.results).square()
    errors = errors + torch.where(variances > 0, apart.minimum((variances - errors).clamp(min=0)), apart)
    doubt = errors.maximum((1 - trust) ** 2 * (errors + between) + trust**2 * variances)
    sites = {
        site: replace(found.sites[site], results=moved[index], variances=doubt[index])
        for index, site in enumerate(names)
    }
    evidence = {
        site: replace(sites[site], results=results[index], variances=variances[index])
        for index, site in enumerate(names)
        if variances[index].all()
    }
    between, squares = spread(results)
    differing = (math.sqrt(between[0]), float(chdtrc(int(others[0]), float(squares[0])))) if others[0] > 0 else None
    return replace(found, sites=sites, evidence=evidence, heterogeneity=differing)

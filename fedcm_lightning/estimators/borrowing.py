"""How far a site's answer borrows from the other sites' rows."""

import math
from dataclasses import replace

import torch
from scipy.special import chdtrc
from torch import Tensor

from fedcm_lightning.estimators.estimate import Estimate
from fedcm_lightning.gate.statistic import BySite

CLEAR = 2.5  # standard errors


def from_elsewhere(model: Estimate, own: Estimate, share: float) -> Estimate:
    """For a `share` of the study's rows. The shared proxies know the absent sites' rows too, so their answer moves
    toward the rows' `own` only by the part of their gap that chance doesn't explain."""
    gaps = (own.results - model.results).square() / own.variances.clamp(min=1e-300)
    trust = float((1 - CLEAR**2 / gaps.nan_to_num(0.0).max()).clamp(min=0).sqrt())
    found = replace(
        model,
        results=model.results.lerp(own.results, trust),
        variances=model.variances.maximum(share * own.variances).lerp(own.variances, trust),
        means=model.means.lerp(own.means, trust),
    )
    sites = {
        site: replace(
            each,
            results=each.results + found.results - model.results,
            means=each.means + found.means - model.means,
            variances=each.variances.maximum(trust * own.variances),
        )
        for site, each in model.sites.items()
    }
    return replace(found, sites=sites if len(sites) > 1 else dict.fromkeys(sites, found))


def with_evidence(found: Estimate, own: BySite) -> Estimate:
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

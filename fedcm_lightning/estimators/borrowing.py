"""The answer for a few of a study's sites, which borrows from the others through the shared proxies."""

from dataclasses import replace

from fedcm_lightning.estimators.estimate import Estimate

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

"""From an estimate to the `Effect` that a user reads. Each number's means, sentence and E-value are made from it."""

import math
from dataclasses import replace

from fedcm_lightning.diagnostics.soundness import impossible, require_possible
from fedcm_lightning.errors import QueryError
from fedcm_lightning.estimands import wording
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimands.results import Effect, as_risk_ratio, e_value
from fedcm_lightning.estimators.estimate import Estimate
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.tables import Schema


def reported(
    federation: Federation, estimand: Estimand, measure: Measure, found: Estimate, index: int = 0, kind: str = "Effect"
) -> Effect:
    """Result `index` of the estimate, for all sites and for each."""
    schema = federation.agreement.schema
    if measure.is_ratio and estimand.scale != "hazard_ratio" and not (found.means > 0).all():
        means = " and ".join(f"{each:.4g}" for each in found.means[:, 0])
        raise QueryError(f"A ratio needs means above zero, and these are {means}. Ask for the difference.")
    require_possible(overall := _line(schema, estimand, measure, found, index, kind), estimand)
    spread, chance = found.heterogeneity if found.heterogeneity and not index else (None, None)
    sites, evidence = (
        {site: line(schema, estimand, measure, each, index, kind) for site, each in own.items()}
        for own in (found.sites, found.evidence)
    )
    return replace(
        overall,
        sites=sites,
        evidence={site: replace(each, means=None, reading="", e_value=None) for site, each in evidence.items()},
        heterogeneity=spread,
        heterogeneity_p=chance,
        assumptions=wording.assumptions(
            federation.agreement, estimand, federation.settings.federation.site_effects == "auto"
        ),
    )


def line(
    schema: Schema, estimand: Estimand, measure: Measure, found: Estimate, index: int = 0, kind: str = "Effect"
) -> Effect:
    """One that stands beside the answer, and is left empty if it is impossible."""
    effect = _line(schema, estimand, measure, found, index, kind)
    return Effect(effect.query, None, None, True, scale=estimand.scale) if impossible(effect, estimand) else effect


def _line(schema: Schema, estimand: Estimand, measure: Measure, found: Estimate, index: int, kind: str) -> Effect:
    query, limit = (
        wording.describe(schema, estimand, kind),
        1.0 if estimand.is_risk and not measure.is_ratio else math.inf,
    )
    value, low, high = (float(each[index].clamp(-limit, limit)) for each in (found.results, *found.limits()))
    middle = float(found.means[[*measure.pairs[index]], 0].mean())
    if not math.isfinite(value + middle) or (estimand.scale == "ratio" and middle <= 0):
        return Effect(query, None, None, True, scale=estimand.scale)
    before, after = means = measure.around(middle, value)
    ratio = after / before if estimand.is_risk and min(means) > (0.5 / found.mass if found.mass else 0) else None
    if estimand.scale == "hazard_ratio":
        ratio = as_risk_ratio(min(1e3, max(1e-3, measure.reported(value))), max(means))
    return Effect(
        query,
        measure.reported(value),
        (measure.reported(low), measure.reported(high)) if math.isfinite(high - low) else None,
        True,
        scale=estimand.scale,
        means=means,
        reading=wording.reading(schema, estimand, means)
        if measure.pairs[index] == (0, len(estimand.worlds) - 1)
        else "",
        method=found.method,
        e_value=e_value(ratio) if ratio else None,
    )

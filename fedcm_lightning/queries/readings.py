"""An effect under both readings of a covariate's gaps, where they differ."""

from dataclasses import replace

from fedcm_lightning.diagnostics.missingness import as_stated, tied
from fedcm_lightning.errors import some
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.estimators.estimate import Estimate
from fedcm_lightning.estimators.table import estimate
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.queries.reporting import reported

MATERIAL = 0.25  # of the margin: half a standard error


def under_both(federation: Federation, estimand: Estimand, measure: Measure, found: Estimate, effect: Effect) -> Effect:
    """The estimate stays that of cells missing at random, and every interval is widened to hold the other's."""
    if found.influence and estimand.population is not None:
        return _for_others(federation, replace(estimand, population=None), effect)
    if not found.influence or not (names := tied(federation, estimand)):
        return effect
    marked = replace(estimand, marked=(*estimand.marked, *names))
    second = estimate(federation, marked, measure, True)
    if abs(second.results[0] - found.results[0]) < MATERIAL * found.margin()[0]:
        return effect
    other = reported(federation, marked, measure, second)
    note = Finding(
        "two_readings",
        f"Whether {some(names)} is missing goes with both the treatment and the outcome. If the cells are missing at "
        f"random, the effect is {effect.summary}. If the gap itself tells of the person, as with a test that is "
        f"ordered for those who look ill, it is {other.summary}. No data can tell which, so the interval holds both. "
        "Choose with dataset.missingness=random or dataset.missingness=informative.",
        names,
    )
    sites = {site: _holding(each, other.sites.get(site, each)) for site, each in effect.sites.items()}
    readings = {"random": effect, "informative": other}
    return replace(_holding(effect, other), sites=sites, readings=readings, warnings=(*effect.warnings, note))


def _for_others(federation: Federation, own: Estimand, effect: Effect) -> Effect:
    """Another population has no gaps to adjust for."""
    if not (names := [*as_stated(federation, own).marked, *tied(federation, own)]):
        return effect
    note = Finding(
        "two_readings",
        f"Whether {some(names)} is missing may itself confound this effect. An answer for another population takes the "
        "cells to be missing at random, and its interval doesn't cover the other reading. Ask without population= to "
        "see how far that moves it.",
        names,
    )
    return replace(effect, warnings=(*effect.warnings, note))


def _holding(effect: Effect, other: Effect) -> Effect:
    ends = (*(effect.interval or ()), *(other.interval or ()))
    return replace(effect, interval=effect.interval and (min(ends), max(ends)))

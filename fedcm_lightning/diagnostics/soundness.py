"""The last check of an effect: whether it is possible, and whether adjustment can explain its gap to the counts."""

import math

from fedcm_lightning.errors import QueryError
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import Formula
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.estimators.crude import is_dose
from fedcm_lightning.estimators.estimate import Estimate
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding

CLEAR = 4.0  # standard errors
ROUNDING = 1e-9


def impossible(effect: Effect, estimand: Estimand) -> str | None:
    """What is wrong with an estimated effect, if it can't be right."""
    low, high = effect.interval or (-1e300, 1e300)
    value, means = math.nan if effect.estimate is None else effect.estimate, effect.means or ()
    faults = {
        "it has no finite value": not all(map(math.isfinite, (value, low, high, *means))),
        "its interval has no width": not high > low,
        "it lies outside its own interval": not low <= value <= high,
        "a risk lies outside 0 to 1": estimand.is_risk and not all(-ROUNDING <= each <= 1 + ROUNDING for each in means),
    }
    return next(filter(faults.get, faults), None)


def require_possible(effect: Effect, estimand: Estimand) -> None:
    if fault := impossible(effect, estimand):
        raise QueryError(
            f"{effect.query} has no sound answer: {fault}. The question lies too far outside the data, or the outcome "
            "doesn't vary."
        )


def unexplained(federation: Federation, estimand: Estimand, found: Estimate, crude: Estimate | None) -> list[Finding]:
    """Adjustment can move an answer only as far as its weights differ from the crude ones (Cauchy and Schwarz).

    That holds where both read the same rows, and the arms' means are compared. The weights don't balance scores.
    """
    if (
        federation.agreement.schema.scores
        or crude is None
        or crude.leverage is None
        or found.leverage is None
        or not found.influence
    ):
        return []
    formula, agreement = Formula.of(estimand, federation.variables), federation.agreement
    whole = estimand.population is None and not (estimand.given or estimand.mediators or estimand.treatments[1:])
    adjusts = {*formula.sources}.isdisjoint(estimand.treatments) and not is_dose(estimand, federation.variables)
    if not (whole and adjusts) or formula.reduced(estimand, agreement).steps[1:] or agreement.incomplete & formula.read:
        return []
    if (counted := federation.settings.dataset.counts) and federation.settings.dataset.exposures:
        return []  # no sum says how many people there are
    rows = found.mass if counted else sum(agreement.sites[site].rows for site in federation.sites)
    distance = math.sqrt(rows * max(0.0, float(found.leverage[0] / crude.leverage[0].clamp(min=1e-300)) - 1))
    gap, error = float(found.results[0] - crude.results[0]), float(crude.variances[0].sqrt())
    if not abs(gap) > (CLEAR + distance) * error:
        return []
    return [
        Finding(
            "unexplained",
            f"This answer lies {abs(gap) / error:.0f} standard errors from the crude one, and the arms are too alike "
            "in their covariates and sites for adjustment to explain that. Don't rely on it: see effect.crude.",
            [*estimand.treatments, estimand.outcome.column],
        )
    ]

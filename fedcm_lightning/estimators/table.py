"""The estimators of an identified effect, in the order in which they are preferred."""

from collections.abc import Callable
from typing import NamedTuple

from fedcm_lightning.errors import SMALLEST_COUNT, QueryError
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import Formula, NoFormula
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimators.doubly_robust import doubly_robust, supports
from fedcm_lightning.estimators.estimate import Estimate
from fedcm_lightning.estimators.plug_in import of_causal_model, of_proxies
from fedcm_lightning.federation.base import Federation


class Estimator(NamedTuple):
    """`estimate` also gives each site's answer where its last argument asks for that."""

    supports: Callable[[Federation, Estimand, Formula | None], bool]
    estimate: Callable[[Federation, Estimand, Measure, bool], Estimate]


DOUBLY_ROBUST = Estimator(supports, doubly_robust)
PROXIES = Estimator(
    lambda _, estimand, formula: bool(formula and (estimand.times or not estimand.is_plain)), of_proxies
)
CAUSAL_MODEL = Estimator(lambda _, estimand, formula: estimand.is_plain, of_causal_model)


def estimator_for(federation: Federation, estimand: Estimand) -> Estimator:
    formula, reason = None, None
    if estimand.withheld:
        raise QueryError(
            f"The answer would rest on fewer people than the smallest count, since hardly anyone has that event of "
            f'"{estimand.outcome.column}". {SMALLEST_COUNT}'
        )
    try:
        formula = Formula.of(estimand, federation.variables)
    except NoFormula as error:
        reason = error
    for each in (DOUBLY_ROBUST, PROXIES, CAUSAL_MODEL):
        if each.supports(federation, estimand, formula):
            return each
    raise QueryError(f"The graph doesn't identify this by any formula that is implemented: {reason}.")


def estimate(federation: Federation, estimand: Estimand, measure: Measure, by_site: bool = False) -> Estimate:
    return estimator_for(federation, estimand).estimate(federation, estimand, measure, by_site)

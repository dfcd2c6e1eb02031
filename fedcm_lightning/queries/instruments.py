"""The effect among those whom an instrument moves: its effect on the outcome over its effect on the treatment."""

import math
from dataclasses import replace

import numpy as np

from fedcm_lightning.diagnostics.questions import support_warnings
from fedcm_lightning.errors import QueryError
from fedcm_lightning.estimands.estimand import Assignment, Estimand, Outcome
from fedcm_lightning.estimands.formula import Formula, NoFormula
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimands.results import Effect, Range
from fedcm_lightning.estimators.table import estimate
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.graph import ADMG
from fedcm_lightning.tables import Discrete, Numeric

WEAK = 10.0  # the first stage's F (Staiger and Stock, 1997)
REACH = 0.75  # standard deviations, on either side of a numeric instrument's mean


def effect(federation: Federation, graph: ADMG, estimand: Estimand, measure: Measure, query: str) -> Effect:
    (treatment, *others), instrument, outcome = estimand.treatments, str(estimand.instrument), estimand.outcome.column
    before, after = (each[treatment] for each in estimand.worlds)
    if others or before.when or after.when or before == after or measure.is_ratio:
        raise QueryError("An instrument gives a difference between two values of one treatment.")
    _require_instrument(graph, instrument, treatment, outcome)
    column = federation.agreement.schema[treatment]
    if isinstance(column, Discrete) and column.scores is None and len(column.levels) > 2:
        raise QueryError(f'One instrument can\'t tell the levels of "{treatment}" apart. Recode it to two.')
    worth = (column.scores or (0.0, 1.0)) if isinstance(column, Discrete) else ()
    step = worth[int(after.value)] - worth[int(before.value)] if worth else after.value - before.value
    offer = replace(
        estimand,
        worlds=tuple({instrument: Assignment(each)} for each in _two_values(federation, instrument)),
        instrument=None,
    )
    both = replace(offer.under(graph), uptake=Outcome(treatment, worth))
    try:
        Formula.of(both, federation.variables)
    except NoFormula as reason:
        raise QueryError(f'"{instrument}" is no instrument in the graph: {reason}.') from None
    found = estimate(federation, both, replace(measure, per_dose=1 / step))
    (reduced, first, _), (of_reduced, of_first, of_sum) = found.results.tolist(), found.variances.tolist()
    covariance = (of_sum - of_reduced - measure.unit**2 * of_first) / (2 * measure.unit)
    quantile = float(found.margin()[0]) / math.sqrt(of_reduced or 1)
    interval = _fieller(reduced, first, (of_reduced, covariance, of_first), quantile)
    notes = support_warnings(federation, graph, offer)
    if (strength := first**2 / (of_first or 1e-300)) < WEAK:
        notes.append(
            Finding(
                "weak_instrument",
                f'"{instrument}" is a weak instrument: it barely moves "{treatment}" (first-stage F {strength:.1f}). '
                "The estimate may be far off, and "
                f"{'the interval allows for that' if interval else 'no interval is finite'}.",
                [instrument, treatment],
            )
        )
    formula = f"{instrument} is an instrument: the answer is its effect on {outcome} over that on {treatment}."
    formula += f" The latter is {first:.3g}."
    return Effect(
        query,
        reduced / first,
        interval,
        True,
        identification=formula,
        warnings=tuple(notes),
        scale=estimand.scale,
        method=found.method,
    )


def _require_instrument(graph: ADMG, instrument: str, treatment: str, outcome: str) -> None:
    z, t, y = map(graph.node_of, (instrument, treatment, outcome))
    faults = {
        "it is the treatment or the outcome": z in (t, y),
        f'no path leads from it to "{treatment}"': t not in graph.descendants([z]),
        f'a path leads from it to "{outcome}" around "{treatment}"': y in graph.without_incoming([t]).descendants([z]),
    }
    for fault in filter(faults.get, faults):
        raise QueryError(f'"{instrument}" is no instrument in the graph: {fault}.')


def _two_values(federation: Federation, name: str) -> tuple[float, float]:
    column = federation.agreement.schema[name]
    if isinstance(column, Numeric):
        return -REACH, REACH
    if not isinstance(column, Discrete) or (column.scores is None and len(column.levels) > 2) or not column.levels[1:]:
        raise QueryError(f'An instrument needs two levels or an order, and "{name}" is {column.describe()}.')
    low, high = np.searchsorted(np.cumsum(federation.agreement.shares[name]), [0.15, 0.85]).tolist()
    return (low, high) if low < high else (0, len(column.levels) - 1)


def _fieller(top: float, bottom: float, covariances: tuple[float, float, float], quantile: float) -> Range | None:
    """The ratios that a test doesn't reject, if they are bounded. It holds for weak instruments too."""
    a, b, c = (
        each - quantile**2 * own for each, own in zip((top**2, top * bottom, bottom**2), covariances, strict=True)
    )
    if not c > 0:
        return None
    reach = math.sqrt(max(0.0, b**2 - a * c))
    return (b - reach) / c, (b + reach) / c

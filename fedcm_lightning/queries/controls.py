"""Negative controls: the same question about outcomes that the treatment can't cause, and what their answers imply.

The outcome's bias is taken to be one more draw from the controls' biases (Schuemie et al., 2014 and 2018). An outcome
such as being alive goes against the controls' events, and so does its bias.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from scipy.special import stdtrit

from fedcm_lightning.config.settings import Query
from fedcm_lightning.diagnostics.ties import Ties
from fedcm_lightning.errors import QueryError, some
from fedcm_lightning.estimands import questions
from fedcm_lightning.estimands.estimand import Estimand, Outcome
from fedcm_lightning.estimands.pooling import Pooled, pooled
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.estimators.follow_up import measure_of
from fedcm_lightning.estimators.table import estimate
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.queries.reporting import line
from fedcm_lightning.tables import ColumnType, Numeric

SAME_UNIT = 3.0  # numbers whose spreads lie within this factor are taken to have one unit
CLEAR = 0.01  # the p-value of a bias that is warned of
USUAL = 2.0  # the z-score that it takes to show that a rare event, a time or a number goes against the controls


def with_controls(federation: Federation, estimand: Estimand, effect: Effect) -> Effect:
    names, graph = federation.settings.dataset.negative_controls or [], federation.agreement.graph
    if (
        estimand.outcome.column in names
        or effect.method in ("", "withheld")
        or not effect.linked
        or estimand.instrument
    ):
        return effect
    if graph.siblings(graph.node_of(estimand.outcome.column)):
        text = "The graph gives the outcome a hidden confounder that the controls lack, so they calibrate nothing."
        return replace(effect, warnings=(*effect.warnings, Finding("no_calibration", text)))
    asked = {name: _control(federation, estimand, name) for name in names}
    controls, notes = {name: own for name, own in asked.items() if own and own.linked and own.standard_error}, []
    schema, biases = federation.agreement.schema, []
    goes_with = not controls or _goes_with(federation, estimand, effect, controls.values())
    for name, own in controls.items():
        assert own.linked and own.standard_error
        factor = _factor(schema[estimand.outcome.column], estimand, effect, schema[name], own)
        factor *= _as_event(own) * (1 if goes_with else -1)
        biases.append((factor * own.linked[1], abs(factor) * own.standard_error))
    null = pooled(*zip(*biases, strict=True)) if biases[1:] else None
    if unused := [name for name in names if name not in controls]:
        text = (
            f"The negative controls {some(unused)} give no answer like this one: they have too few events, too short a "
            "follow-up or another type. Those of a rate are declared as rates too. "
            f"{'The others calibrate it.' if null else 'Calibrating takes two that do.'}"
        )
        notes.append(Finding("controls_unused", text, [estimand.outcome.column]))
    found = calibrated(effect, null)
    if (
        null
        and found
        and (null.p_value < CLEAR or abs(null.mean) > stdtrit(null.size - 1, 1 - CLEAR / 2) * math.sqrt(null.variance))
    ):
        text = (
            "The treatment seems to affect the negative controls, so this study is biased beyond its interval. "
            f"Allowing for that bias, the answer is {found.summary}: see effect.calibrated."
        )
        notes.append(Finding("systematic_error", text, [estimand.outcome.column]))
    return replace(effect, controls=controls, calibrated=found, _null=null, warnings=(*effect.warnings, *notes))


def calibrated(effect: Effect, null: Pooled | None) -> Effect | None:
    """Student's t allows for the controls being few."""
    if null is None or effect.linked is None:
        return None
    (low, value, high), doubt = effect.linked, float(stdtrit(null.size - 1, 0.975)) * null.spread
    middle = value - null.mean
    ends = (
        effect.unlinked(middle - math.hypot(value - low, doubt)),
        effect.unlinked(middle + math.hypot(high - value, doubt)),
    )
    query = effect.query.replace("Effect", "Calibrated effect", 1)
    return Effect(query, effect.unlinked(middle), ends, True, scale=effect.scale, method="calibrated")


def _control(federation: Federation, estimand: Estimand, name: str) -> Effect | None:
    """It shares the treatment's proxy with the outcome. An event that has no time stands in with its ratio of risks."""
    agreement = federation.agreement
    column = agreement.schema[name]
    if (timed := column.kind == "survival") and not estimand.times:
        return None
    scale = "ratio" if estimand.scale == "hazard_ratio" and not timed else estimand.scale
    query = Query(outcome=name, scale=scale, at=estimand.times[0] if timed else None)
    try:
        asked = Estimand(estimand.worlds, Outcome(name), estimand.given, scale=scale, population=estimand.population)
        own = questions.with_outcome(agreement, asked, query)
        outcome = agreement.schema[estimand.outcome.column]
        are_alike = _counts_events(column, own) == _counts_events(outcome, estimand)
        if not (are_alike if scale.endswith("ratio") else own.is_risk == estimand.is_risk):
            return None
        measure = replace(measure_of(federation, own), halves=False)
        found = estimate(federation, own.under(agreement.graph), measure)
        return replace(line(agreement.schema, own, measure, found), _estimand=own)
    except QueryError:
        return None


def _share(estimand: Estimand | None, effect: Effect) -> float:
    """Of the people in the state that a label's risk counts. An event in time is never taken for its own absence."""
    is_state = estimand and estimand.is_risk and not estimand.times
    return sum(effect.means) / 2 if is_state and effect.means else 0.0


def _as_event(control: Effect) -> int:
    """A control's event is the rarer of its two states."""
    return -1 if _share(control._estimand, control) > 0.5 else 1


def _goes_with(federation: Federation, estimand: Estimand, effect: Effect, controls: Collection[Effect]) -> bool:
    """A confounder that they share ties their residuals. Rare events show little of that, and are taken to agree."""
    events = [
        replace(own.outcome, worth=tuple(_as_event(each) * worth for worth in own.outcome.worth))
        for each in controls
        if (own := each._estimand)
    ]
    shown = Ties(outcome=estimand.outcome, controls=tuple(events)).z_score(federation)
    return shown + USUAL * (1 - 2 * _share(estimand, effect)) > 0


def _counts_events(column: ColumnType, estimand: Estimand) -> bool:
    return estimand.is_risk or column.kind in ("rate", "count", "survival")


def _factor(outcome: ColumnType, estimand: Estimand, effect: Effect, control: ColumnType, own: Effect) -> float:
    """What carries a control's bias over to the outcome: by their odds, their rates, or the spreads of two numbers."""
    if effect.scale in ("odds_ratio", "rmst") or not (effect.means and own.means and own._estimand):
        return 1.0
    ours, theirs = (sum(each) / 2 for each in (effect.means, own.means))
    if effect.scale == "hazard_ratio":
        return 1 / max(1e-3, 1 - theirs) if _as_event(own) < 0 else 1.0
    if min(ours, theirs) <= 0 and effect.scale == "ratio":
        return 1.0
    relative = theirs / ours if effect.scale == "ratio" else 1.0
    are_numbers = isinstance(outcome, Numeric) and isinstance(control, Numeric) and outcome.kind != "rate"
    if are_numbers and not (effect.scale == "ratio" and _counts_events(outcome, estimand)):
        ratio = outcome.std / control.std  # type: ignore[attr-defined]
        return relative * (1.0 if 1 / SAME_UNIT < ratio < SAME_UNIT else ratio)
    ours, theirs = (mean * (1 - mean * asked.is_risk) for mean, asked in ((ours, estimand), (theirs, own._estimand)))
    return relative * ours / theirs if min(ours, theirs) > 0 else 1.0

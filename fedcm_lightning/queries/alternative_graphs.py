"""Widening an effect's interval until it covers the answers of the graphs that fit about as well."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from fedcm_lightning.errors import FedcmError
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimands.results import Effect, Range
from fedcm_lightning.estimators.follow_up import measure_of
from fedcm_lightning.estimators.partially_linear import PartialMoments
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.graph import ADMG, PartialGraph
from fedcm_lightning.graph.alternatives import Adjustment, Discovery, Rival, adjustments, deciding_edges
from fedcm_lightning.tables import Numeric, Schema

MOST_NAMED = 3
LEAST_MEAN = 1e-4  # on a ratio's scale, as a share of the two means' middle


class _Way(NamedTuple):
    """One orientation of one graph."""

    adjustment: Adjustment
    graph: ADMG
    noise: dict[str, float]  # encoded


class _Answer(NamedTuple):
    estimate: float
    low: float
    high: float
    way: _Way


def uncovered(federation: Federation) -> list[Finding]:
    """The warning for an answer that takes a discovered graph as known."""
    note = Finding(
        "discovered",
        "The graph was discovered, and this answer takes it as known. Only the intervals of effect() for two fixed "
        "values also cover the graphs that fit about as well.",
    )
    return [note] if federation.agreement.discovery else []


def covering(federation: Federation, estimand: Estimand, effect: Effect) -> Effect:
    """The trained graph's `effect` with the doubt of a discovered graph. That of a stated graph is left as it is."""
    if (discovery := federation.agreement.discovery) is None or estimand.worlds[0] == estimand.worlds[-1]:
        return effect
    ruled = any(each.when for world in estimand.worlds for each in world.values())
    if ruled or estimand.times or estimand.instrument or estimand.mediators or federation.settings.private:
        return _widened(effect, lambda ends: ends, uncovered(federation))
    answers, notes = _answers(federation, discovery, estimand, effect)
    own = effect.interval or effect.bounds or (effect.estimate or 0.0, effect.estimate or 0.0)
    covers = ", and the interval covers both" if effect.interval else ""
    doubts = [
        Finding(
            "rival_graph",
            f"The discovered graph is in doubt: under one that fits about as well the effect is {each.estimate:.3g}"
            f"{covers}. {_turns_on(federation, each.way, estimand)}",
        )
        for each in _decisive(answers, own)
    ]
    if effect.interval and own[0] == own[1] and not doubts:
        allows = " The interval allows for one." * any(each.low < each.high for each in answers)
        doubts.append(
            Finding("rival_graph", f"The discovered graph gives no effect, but a weak edge can be missed.{allows}")
        )
    low, high = min((own[0], *(each.low for each in answers))), max((own[1], *(each.high for each in answers)))

    def widen(ends: Range) -> Range:
        if estimand.scale == "difference":
            return ends[0] + low - own[0], ends[1] + high - own[1]
        return min(ends[0], low), max(ends[1], high)

    return _widened(effect, widen, [*doubts, *notes])


def _answers(
    federation: Federation, discovery: Discovery, estimand: Estimand, effect: Effect
) -> tuple[list[_Answer], list[Finding]]:
    """The answers that the trained graph's own doesn't stand for, and a warning if some graph gives none."""
    schema, measure = federation.agreement.schema, measure_of(federation, estimand)
    own, notes = list(_ways(schema, discovery.own, estimand)), []
    trained = [(way.adjustment, _encoded(schema, federation.agreement.noise)) for way in own if way.adjustment.has_path]
    ways = list(own)
    for rival in discovery.rivals:
        try:
            ways += _ways(schema, rival, estimand)
        except FedcmError:
            notes = [
                Finding(
                    "rival_uncovered",
                    "A graph that fits about as well leaves too many directions open for the interval to cover it.",
                )
            ]
    regressions = PartialMoments(
        estimand=replace(estimand, population=None),
        covariates=sorted({way.adjustment.covariates for way in ways}),
        noisy=sorted({name for way in ways for name in way.noise}),
        curved=discovery.model != "linear",
    )
    sums = federation.total(regressions)
    fits = [regressions.effect(sums, schema, way.adjustment.covariates, way.noise) for way in ways]
    # A regression says how far a rival moves the answer. Through noise it is itself the more exact answer.
    shift, alike = 0.0, len(own) == len(trained) == 1 and own[0].adjustment.valid
    if alike and effect.means and fits[0] and (estimand.given or estimand.population or not own[0].noise):
        shift = (effect.means[1] - effect.means[0]) / measure.unit - fits[0][0]
    total, rows = sums["outcome"].tolist()
    middle = sum(effect.means) / 2 if effect.means else total / max(rows, 1) * measure.unit + measure.zero

    def answer(centre: float, margin: float, way: _Way) -> _Answer:
        estimate, low, high = (_on_scale(measure, middle, centre + side * margin) for side in (0, -1, 1))
        return _Answer(estimate, low, high, way)

    answers, unknown = [], []
    for way, fit in zip(ways, fits, strict=True):
        adjustment = way.adjustment
        if not adjustment.has_path:
            centre, margin = fit or (0.0, 0.0)
            missed = centre if adjustment.valid and not adjustment.reversed else 0.0
            answers += [answer(0.0, 0.0, way), answer(missed, margin, way)]
        elif (adjustment, way.noise) in trained:
            continue
        elif fit and adjustment.valid:
            answers.append(answer(fit[0] + shift, fit[1], way))
        else:
            unknown.append(way)
    if unknown and all(way.adjustment.valid for way in own if way.adjustment.has_path):
        notes.append(
            Finding(
                "rival_uncovered",
                "Under a graph that fits about as well, no regression gives this effect, so the interval doesn't cover "
                f"it. {_turns_on(federation, unknown[0], estimand)}",
            )
        )
    return answers, notes


def _on_scale(measure: Measure, middle: float, difference: float) -> float:
    """From an encoded difference. A ratio is that of two means which lie so far apart around the user's `middle`."""
    if not measure.is_ratio:
        return difference * measure.unit
    least = LEAST_MEAN * abs(middle) or LEAST_MEAN
    means = middle + torch.tensor([-0.5, 0.5], dtype=torch.float64) * difference * measure.unit
    means = means.clamp(least, 1 - least if measure.scale == "odds_ratio" else None)
    return measure.reported(float(replace(measure, unit=1.0, zero=0.0)(means[:, None])))


def _ways(schema: Schema, rival: Rival, estimand: Estimand) -> Iterator[_Way]:
    for adjustment, graph in adjustments(
        PartialGraph.parse(rival.graph), [*estimand.settings[0]], estimand.outcome.column
    ):
        yield _Way(adjustment, graph, _encoded(schema, rival.noise))


def _encoded(schema: Schema, noise: Mapping[str, float]) -> dict[str, float]:
    return {
        name: noise[name] / each.std**2 for name, each in schema.items() if isinstance(each, Numeric) and name in noise
    }


def _decisive(answers: list[_Answer], own: Range) -> list[_Answer]:
    """On each side, the farthest answer that lies beyond the trained graph's by more than chance."""
    middle, width = (own[0] + own[1]) / 2, own[1] - own[0]
    below = [each for each in answers if each.estimate < own[0] - width / 4 and each.high < middle]
    above = [each for each in answers if each.estimate > own[1] + width / 4 and each.low > middle]
    return [max(side, key=lambda each: abs(each.estimate - middle)) for side in (below, above) if side]


def _turns_on(federation: Federation, way: _Way, estimand: Estimand) -> str:
    agreement, treatments = federation.agreement, [*estimand.settings[0]]
    edges = deciding_edges(agreement.partial, way.graph, treatments, estimand.outcome.column)
    if not edges and way.adjustment.has_path:
        return "It turns on the noise in the readings. If you know its variance, state anchored.error_variance."
    edges = edges or [(treatments[0], estimand.outcome.column)]
    hidden = {*way.graph.bidirected_edges} - {*agreement.partial.known.bidirected_edges}
    named = ", ".join(f"{a} {'<->' if {(a, b), (b, a)} & hidden else '-'} {b}" for a, b in edges[:MOST_NAMED])
    return (
        f"It turns on the edge{'s' * (len(edges) > 1)} {named}. Settle that with anchored.required, forbidden or tiers."
    )


def _widened(effect: Effect, widen: Callable[[Range], Range], notes: list[Finding]) -> Effect:
    """An interval that would still have no width is left out."""
    ends = effect.interval and widen(effect.interval)
    return replace(
        effect,
        interval=ends if ends and ends[0] < ends[1] else None,
        sites={site: _widened(each, widen, []) for site, each in effect.sites.items()},
        orientations={way: _widened(each, lambda ends: ends, []) for way, each in effect.orientations.items()},
        warnings=(*notes, *effect.warnings),
    )

"""Effects and dose-response curves: identified first, then estimated or bounded, for each site and for all."""

import math
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch
from scipy.special import stdtrit
from torch import Tensor

from fedcm_lightning.errors import QueryError
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.graph import ADMG, Identification, Orientation, identify
from fedcm_lightning.queries.answers import Effect, Range
from fedcm_lightning.queries.expectation import Question, relevant_graph
from fedcm_lightning.queries.overlap import overlap_warnings
from fedcm_lightning.queries.plug_in import PlugIn
from fedcm_lightning.queries.questions import Asked
from fedcm_lightning.queries.support import check_outcome_range, condition_support, outside_the_data, spell

MOST_ORIENTATIONS = 16
MOST_NAMED = 5
POOR_FIT = 0.15  # the paper's limit on the total variation distance at a bound


def effect(federation: Federation, asked: Asked) -> Effect:
    question = asked.question
    identify(
        federation.agreement.graph, question.treatments, question.outcome, question.given
    )  # refuses a malformed question
    orientations = _orientations(federation, question)
    if len(orientations) == 1:
        return _under(federation, federation.agreement.graph, asked)
    each = {
        ", ".join(f"{a} -> {b}" for a, b in way.edges): _under(federation, way.graph, asked) for way in orientations
    }
    ways = list(each.values())
    notes = (
        f"The answer depends on {undecided(federation, question)}",
        *(note for way in ways for note in way.warnings),
    )
    sites = {site: _envelope([way.sites[site] for way in ways]) for site in federation.sites}
    return replace(_envelope(ways), sites=sites, orientations=each, warnings=tuple(dict.fromkeys(notes)))


def curve(federation: Federation, asked: Asked) -> tuple[pd.DataFrame, list[str]]:
    """E[outcome | do(setting)] with its interval for each setting, and warnings."""
    question, graph = asked.question, federation.agreement.graph
    verdict = identify(graph, question.treatments, question.outcome, question.given)
    if len(_orientations(federation, question)) > 1:
        raise QueryError(f"The curve depends on {undecided(federation, question)}")
    if not verdict.identifiable:
        raise QueryError(f"{verdict} There is no curve to draw; effect() bounds the contrast of two values.")
    counts, notes = condition_support(federation, question)
    found = federation.by_site(PlugIn(graph=graph.to_text(), asked=asked))
    mixed = _mix(found["values"], found["weights"]) * asked.unit + asked.zero
    table = pd.DataFrame(
        [(float(each[0]), *(_interval(each, each) or (math.nan, math.nan))) for each in mixed],
        columns=["estimate", "low", "high"],
    )
    extremes = replace(asked, settings=(asked.settings[0], asked.settings[-1]))
    outside = outside_the_data(federation, asked.settings)
    return table, [*notes, *outside[:MOST_NAMED], *overlap_warnings(federation, graph, extremes, float(counts.sum()))]


def undecided(federation: Federation, question: Question) -> str:
    edges = federation.agreement.partial.edges_that_matter(question.treatments, [question.outcome, *question.given])
    listed = ", ".join(f"{a} -- {b}" for a, b in edges)
    return f"the direction of {listed}, which the data can't tell. Settle it in the graph, or with anchored.required."


def _orientations(federation: Federation, question: Question) -> Sequence[Orientation]:
    return federation.agreement.partial.orientations_for(
        question.treatments, [question.outcome, *question.given], MOST_ORIENTATIONS
    )


def _under(federation: Federation, graph: ADMG, asked: Asked) -> Effect:
    """The effect if the graph is `graph`."""
    question, sites, query = asked.question, federation.sites, _describe(federation, asked)
    verdict = identify(graph, question.treatments, question.outcome, question.given)
    counts, notes = condition_support(federation, question)
    distances = None
    if reason := _why_zero(graph, asked):
        ends, weights = torch.zeros(len(sites), 2, 1), counts[:, None]
        explanation = f"{reason}, so the effect is exactly zero."
    else:
        explanation = str(verdict)
        notes += outside_the_data(federation, asked.settings)
        notes += overlap_warnings(federation, graph, asked, float(counts.sum()))
        if not verdict.identifiable:
            _require_range(verdict, asked)
            check_outcome_range(federation, question)
        found = federation.by_site(PlugIn(graph=graph.to_text(), asked=asked, bounds=not verdict.identifiable))
        ends, weights, distances = found["values"] * asked.unit, found["weights"], found.sums.get("distances")
        if distances is None:
            ends = ends.diff(dim=1).expand(-1, 2, -1)
        else:
            notes += _poor_fit(federation, distances)
    each = {
        site: _answer(query, ends[index], None if distances is None else distances[index])
        if counts[index]
        else Effect(query, None, None, verdict.identifiable)
        for index, site in enumerate(sites)
    }
    overall = _answer(query, _mix(ends, weights), None if distances is None else distances.amax(0))
    return replace(overall, sites=each, identification=explanation, warnings=tuple(dict.fromkeys(notes)))


def _why_zero(graph: ADMG, asked: Asked) -> str | None:
    question, (before, after) = asked.question, asked.settings
    if before == after:
        return "The two settings are the same"
    if {*question.treatments}.isdisjoint(relevant_graph(graph, question).all_columns):
        return f"No path in the graph leads from {', '.join(question.treatments)} to {question.outcome}"
    return None


def _require_range(verdict: Identification, asked: Asked) -> None:
    if not math.isfinite(asked.span):
        raise QueryError(
            f'{verdict} It can be bounded, but "{asked.question.outcome}" is continuous, so state the lowest and the '
            "highest value that it could take: outcome_range=[low,high]."
        )


def _poor_fit(federation: Federation, distances: Tensor) -> list[str]:
    poor = [site for site, each in zip(federation.sites, distances.amax(1), strict=True) if each > POOR_FIT]
    worst = f"total variation distance up to {float(distances.max()):.2f}"
    return (
        [f"The models at the bounds fit the data of {', '.join(poor)} poorly ({worst}): the graph may be wrong."]
        if poor
        else []
    )


def _mix(values: Tensor, weights: Tensor) -> Tensor:
    """`(sites, ..., copies)` to `(..., copies)`: each site counts by its rows that meet the condition."""
    return (values * weights[:, None]).sum(0) / weights.sum(0).clamp(min=1e-30)


def _answer(query: str, ends: Tensor, distances: Tensor | None) -> Effect:
    """`ends` is `(2, copies)`. They coincide for an identifiable effect, which has no `distances`."""
    low, high = sorted(ends[:, 0].tolist())
    if not math.isfinite(low + high):
        raise QueryError(f"{query} has no finite value under the model: the question lies too far outside the data.")
    if distances is None:
        return Effect(query, low, _interval(*ends), True)
    # Each end is set by the tightest of several noisy constraints, so it leans inward by about its standard error.
    errors = ends[:, 1:].std(1).tolist() if ends.shape[1] > 2 else (0.0, 0.0)
    bounds, fit = (low - errors[0], high + errors[1]), (float(distances[0]), float(distances[1]))
    return Effect(query, None, _interval(*ends), False, bounds, fit)


def _interval(low: Tensor, high: Tensor) -> Range | None:
    """Copy 0 is the answer and the others are its replicas. Student's t allows for their being few."""
    if (replicas := len(low) - 1) < 2:
        return None
    factor = float(stdtrit(replicas - 1, 0.975))
    return float(low[0]) - factor * float(low[1:].std()), float(high[0]) + factor * float(high[1:].std())


def _envelope(effects: Sequence[Effect]) -> Effect:
    """The range of several orientations' answers."""
    values = [value for each in effects for value in each.bounds or (each.estimate,) if value is not None]
    ends = [end for each in effects for end in each.interval or ()]
    return Effect(
        effects[0].query,
        None,
        (min(ends), max(ends)) if ends else None,
        False,
        (min(values), max(values)) if values else None,
    )


def _describe(federation: Federation, asked: Asked) -> str:
    schema, question = federation.agreement.schema, asked.question
    outcome = question.outcome
    if sorted(question.worth)[-2:] == [0, 1] and sum(question.worth) == 1:
        outcome = f"P({spell(schema, {outcome: question.worth.index(1)})})"
    before, after = (spell(schema, each) for each in asked.settings)
    return f"Effect on {outcome} of {after} against {before}" + (
        f", given {spell(schema, question.given)}" if question.given else ""
    )

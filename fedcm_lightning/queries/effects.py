"""Effects and dose-response curves: identified first, then estimated or bounded, for each site and for all."""

import math
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch
from scipy.stats import t as student
from torch import Tensor

from fedcm_lightning.errors import QueryError
from fedcm_lightning.graph import ADMG, Identification, Orientation, identify
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.queries.answers import Effect, Range
from fedcm_lightning.queries.bounds import Bounding
from fedcm_lightning.queries.expectation import Question, expect, relevant_graph
from fedcm_lightning.queries.overlap import overlap_warnings
from fedcm_lightning.queries.questions import Asked
from fedcm_lightning.queries.support import check_outcome_range, condition_support, outside_the_data, spell
from fedcm_lightning.training.causal_model import CausalModelTraining
from fedcm_lightning.training.simulation import Trained
from fedcm_lightning.training.stages import Stages

MOST_ORIENTATIONS = 16
MOST_NAMED = 5
POOR_FIT = 0.15  # the paper's limit on the total variation distance at a bound


def effect(trained: Trained, asked: Asked) -> Effect:
    question = asked.question
    identify(trained.study.graph, question.treatments, question.outcome, question.given)  # refuses a malformed question
    orientations = _orientations(trained, question)
    if len(orientations) == 1:
        return _under(trained, trained.study.graph, asked)
    each = {", ".join(f"{a} -> {b}" for a, b in way.edges): _under(trained, way.graph, asked) for way in orientations}
    ways = list(each.values())
    notes = (f"The answer depends on {undecided(trained, question)}", *(note for way in ways for note in way.warnings))
    sites = {site: _envelope([way.sites[site] for way in ways]) for site in trained.sites}
    return replace(_envelope(ways), sites=sites, orientations=each, warnings=tuple(dict.fromkeys(notes)))


def curve(trained: Trained, asked: Asked) -> tuple[pd.DataFrame, list[str]]:
    """E[outcome | do(setting)] with its interval for each setting, and warnings."""
    question, graph = asked.question, trained.study.graph
    verdict = identify(graph, question.treatments, question.outcome, question.given)
    if len(_orientations(trained, question)) > 1:
        raise QueryError(f"The curve depends on {undecided(trained, question)}")
    if not verdict.identifiable:
        raise QueryError(f"{verdict} There is no curve to draw; effect() bounds the contrast of two values.")
    supported, notes = condition_support(trained, question)
    means, masses = expect(graph, trained.dcm, question, trained.rows, asked.settings)
    mixed = _mix(means, masses * supported[:, None], trained.rows.counts) * asked.unit + asked.zero
    table = pd.DataFrame(
        [(float(each[0]), *(_interval(each, each) or (math.nan, math.nan))) for each in mixed],
        columns=["estimate", "low", "high"],
    )
    extremes = replace(asked, settings=(asked.settings[0], asked.settings[-1]))
    outside = [note for each in asked.settings for note in outside_the_data(trained, each)]
    return table, [*notes, *outside[:MOST_NAMED], *overlap_warnings(trained, graph, extremes)]


def undecided(trained: Trained, question: Question) -> str:
    edges = trained.study.partial.edges_that_matter(question.treatments, [question.outcome, *question.given])
    listed = ", ".join(f"{a} -- {b}" for a, b in edges)
    return f"the direction of {listed}, which the data can't tell. Settle it in the graph, or with anchored.required."


def _orientations(trained: Trained, question: Question) -> Sequence[Orientation]:
    return trained.study.partial.orientations_for(
        question.treatments, [question.outcome, *question.given], MOST_ORIENTATIONS
    )


def _under(trained: Trained, graph: ADMG, asked: Asked) -> Effect:
    """The effect if the graph is `graph`."""
    question = asked.question
    verdict = identify(graph, question.treatments, question.outcome, question.given)
    supported, notes = condition_support(trained, question)
    distances = None
    if reason := _why_zero(graph, asked):
        ends, masses = torch.zeros(2, *trained.rows.weights.shape[:2]), torch.ones(len(trained.sites), 1)
        explanation = f"{reason}, so the effect is exactly zero."
    else:
        explanation, dcm = str(verdict), _model(trained, graph)
        notes += [note for each in asked.settings for note in outside_the_data(trained, each)]
        notes += overlap_warnings(trained, graph, asked)
        if verdict.identifiable:
            (before, after), masses = expect(graph, dcm, question, trained.rows, asked.settings)
            ends = (after - before).expand(2, -1, -1)
        else:
            _require_range(verdict, asked)
            check_outcome_range(trained, question)
            ends, masses, distances = Bounding(trained, graph, dcm, asked).ends()
            notes += _poor_fit(trained, distances)
    query, ends = _describe(trained, asked), ends * asked.unit
    sites = {
        site: _answer(query, ends[:, index], None if distances is None else distances[:, index])
        if supported[index]
        else Effect(query, None, None, verdict.identifiable)
        for index, site in enumerate(trained.sites)
    }
    mixed = _mix(ends, masses * supported[:, None], trained.rows.counts)
    overall = _answer(query, mixed, None if distances is None else distances.amax(1))
    return replace(overall, sites=sites, identification=explanation, warnings=tuple(dict.fromkeys(notes)))


def _why_zero(graph: ADMG, asked: Asked) -> str | None:
    question, (before, after) = asked.question, asked.settings
    if before == after:
        return "The two settings are the same"
    if {*question.treatments}.isdisjoint(relevant_graph(graph, question).all_columns):
        return f"No path in the graph leads from {', '.join(question.treatments)} to {question.outcome}"
    return None


def _model(trained: Trained, graph: ADMG) -> DCM:
    """Another orientation's model is put together from the proxies, which were trained for all of them."""
    if graph == trained.study.graph:
        return trained.dcm
    settings = trained.settings
    training = CausalModelTraining(trained.study, graph, trained.dcm.variables, trained.proxies, trained.rows, settings)
    with torch.enable_grad():
        return training.by_likelihood(Stages(settings.trainer.model_copy(update={"accelerator": "cpu"}), settings.seed))


def _require_range(verdict: Identification, asked: Asked) -> None:
    if not math.isfinite(asked.span):
        raise QueryError(
            f'{verdict} It can be bounded, but "{asked.question.outcome}" is continuous, so state the lowest and the '
            "highest value that it could take: outcome_range=[low,high]."
        )


def _poor_fit(trained: Trained, distances: Tensor) -> list[str]:
    poor = [site for site, each in zip(trained.sites, distances.amax(0), strict=True) if each > POOR_FIT]
    worst = f"total variation distance up to {float(distances.max()):.2f}"
    return (
        [f"The models at the bounds fit the data of {', '.join(poor)} poorly ({worst}): the graph may be wrong."]
        if poor
        else []
    )


def _mix(values: Tensor, masses: Tensor, rows: Tensor) -> Tensor:
    """`(..., sites, replicas)` to `(..., replicas)`: each site counts by its rows that meet the condition."""
    weights = rows[:, None] * masses
    return (values * weights).sum(-2) / weights.sum(0).clamp(min=1e-30)


def _answer(query: str, ends: Tensor, distances: Tensor | None) -> Effect:
    """`ends` is `(2, replicas)`. They coincide for an identifiable effect, which has no `distances`."""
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
    """Replica 0 is the answer and the others are its bootstrap. Student's t allows for their being few."""
    if (replicas := len(low) - 1) < 2:
        return None
    factor = float(student.ppf(0.975, replicas - 1))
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


def _describe(trained: Trained, asked: Asked) -> str:
    schema, question = trained.study.schema, asked.question
    outcome = question.outcome
    if sorted(question.worth)[-2:] == [0, 1] and sum(question.worth) == 1:
        outcome = f"P({spell(schema, {outcome: question.worth.index(1)})})"
    before, after = (spell(schema, each) for each in asked.settings)
    return f"Effect on {outcome} of {after} against {before}" + (
        f", given {spell(schema, question.given)}" if question.given else ""
    )

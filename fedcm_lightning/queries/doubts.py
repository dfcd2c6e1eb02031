"""The warnings of one question: before it is answered, and about its result."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from fedcm_lightning.agreement import Agreement
from fedcm_lightning.data import Numeric
from fedcm_lightning.errors import some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.graph import ADMG
from fedcm_lightning.queries.estimation import Estimate, copies_of, corrected
from fedcm_lightning.queries.formula import Formula
from fedcm_lightning.queries.measures import Measure
from fedcm_lightning.queries.overlap import overlap_warnings
from fedcm_lightning.queries.questions import Request
from fedcm_lightning.queries.support import (
    OutsideRange,
    condition_support,
    fixed_by_sites,
    outside_the_data,
    population_support,
)
from fedcm_lightning.queries.wording import AT_RANDOM

MOST_NAMED = 5
CLEAR = 3.0  # standard errors
MATERIAL = 0.1  # of the outcome's standard deviation
FEW_UNITS = 10
WILD = 8.0  # standard deviations


def support_warnings(federation: Federation, graph: ADMG, request: Request) -> list[str]:
    """Whether the rows can say anything about what is asked."""
    settings = [*filter(None, request.settings)]
    if request.population is None:
        rows, notes = condition_support(federation, request.given)
    else:
        rows, notes = float(federation.agreement.rows), population_support(federation, request.population)
    notes += outside_the_data(federation, settings)[:MOST_NAMED] if settings else []
    return [*notes, *fixed_by_sites(federation, request), *overlap_warnings(federation, graph, request, rows)]


def result_warnings(
    federation: Federation, graph: ADMG, request: Request, measure: Measure, found: Estimate, formula: Formula | None
) -> list[str]:
    column, notes = federation.agreement.schema[request.outcome.column], []
    if found.corrections is not None and _is_large(found.corrections, found, request, measure):
        notes.append(
            f"The doubly robust correction moved this answer by {float(found.corrections.abs().max()):.3g}, far "
            "beyond its interval. The answer allows for that, but samples, counterfactuals and individual effects "
            "come from the model as it stands, and are off by about as much. More federation.rounds may help."
        )
    elif (
        formula
        and not copies_of(federation).folds
        and copies_of(federation).replicas
        and not federation.settings.private
    ):
        notes += _audit(federation, graph, request, measure, found, formula)
    if found.unscreened:
        notes.append(
            f"Every site has too few rows to send the sums that show whether two covariates act on "
            f"{some(found.unscreened)} together. If they do, and on the treatment too, the answer may be biased."
        )
    if measure.is_ratio and isinstance(column, Numeric) and (column.low is None or column.low < 0):
        notes.append(
            f'"{column.name}" may be negative, so a ratio of its means depends on where its zero lies. '
            "Prefer the difference."
        )
    if request.scale == "hazard_ratio" and len(found.results) == 3:
        early, late = found.results[1:].tolist()
        if early * late < 0 and abs(early - late) > 2.5 * math.sqrt(found.variances[1:].sum()):
            notes.append(
                f"The hazards cross: their ratio is {math.exp(early):.2f} early in the follow-up and "
                f'{math.exp(late):.2f} late, so one hazard ratio misleads. Ask for risks with at=, or for scale="rmst".'
            )
    if federation.settings.dataset.cluster and found.influence and found.freedom.max() < FEW_UNITS - 1:
        notes.append(
            f'The answer rests on few clusters of "{federation.settings.dataset.cluster}", so its interval is rough.'
        )
    return notes


def bearing_on(agreement: Agreement, request: Request, notes: Iterable[str]) -> list[str]:
    """Those of a run's warnings that name no variable, or one on which this answer may depend."""
    graph = agreement.graph
    named = (*request.treatments, request.outcome.column, *(each.column for each in request.given))
    nodes = {*graph.nodes} if agreement.partial.undirected_edges else graph.ancestors(map(graph.node_of, named))
    nodes = {other for node in nodes for other in graph.c_component(node)}
    relevant, known = nodes.union(*map(graph.columns, nodes)), {*graph.nodes, *agreement.schema}
    quoted = {note: known.intersection(re.findall(r'"([^"]+)"', note)) for note in notes if AT_RANDOM not in note}
    return [note for note, names in quoted.items() if not names or names & relevant or " more" in note]


def _is_large(gaps: Tensor, found: Estimate, request: Request, measure: Measure) -> bool:
    worth = request.outcome.worth
    spread = (
        1.0
        if measure.is_ratio
        else request.times[0] / 3
        if measure.scale == "rmst"
        else 0.3
        if request.times
        else measure.unit * ((max(worth) - min(worth)) / 3 if worth else 1)
    )
    return bool(((gaps.abs() > CLEAR * found.variances.sqrt()) & (gaps.abs() > MATERIAL * spread)).any())


def _audit(
    federation: Federation, graph: ADMG, request: Request, measure: Measure, found: Estimate, formula: Formula
) -> list[str]:
    """A run without folds gives the model's own answer. Its residuals can still show that this is biased."""
    read = dict.fromkeys(name for step in formula.steps for name in step.conditional.inputs)
    if not federation.agreement.noise.keys().isdisjoint((*read, request.outcome.column)) or request.population:
        return []
    advice = (
        "This run has no folds to correct that, as none of release 0.1.0 has. Train it again with today's defaults."
    )
    numbers = [
        name for name in read if isinstance(column := federation.agreement.schema[name], Numeric) and not column.knots
    ]
    if wild := [name for name in numbers if federation.total(OutsideRange(column=name, limits=(-WILD, WILD)))["rows"]]:
        return [
            f"A long tail or a wild value flattens {some(wild)} in this model, which may bias the answer "
            f"beyond its interval. {advice}"
        ]
    other = corrected(federation, formula, request.target(graph), replace(measure, halves=False), None, False)
    gaps = (other.results - found.results[: len(other.results)]).abs()
    if not (gaps > 2 * other.variances.maximum(found.variances[: len(gaps)]).sqrt()).any():
        return []
    return [
        f"The model's residuals show a bias of about {float(gaps.max()):.3g} in this answer, which its interval "
        f"doesn't cover. The sites may differ, a curve may be missed, or missing cells may be filled badly. {advice}"
    ]

"""The warnings of one question: before it is answered, and about its result."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from fedcm_lightning.diagnostics.overlap import overlap_warnings
from fedcm_lightning.diagnostics.plans import plan_warnings
from fedcm_lightning.diagnostics.support import (
    OutsideRange,
    condition_support,
    fixed_by_sites,
    outside_the_data,
    population_support,
)
from fedcm_lightning.errors import some
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import Formula, NoFormula
from fedcm_lightning.estimands.measures import Measure, Timeline
from fedcm_lightning.estimators.doubly_robust import corrected
from fedcm_lightning.estimators.estimate import Estimate, copies_of
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding, abridged
from fedcm_lightning.graph import ADMG
from fedcm_lightning.tables import Numeric
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.declared import declared_type
from fedcm_lightning.tables.expressions import columns_of
from fedcm_lightning.tables.labels import name_key
from fedcm_lightning.tables.protocol import behind, criteria
from fedcm_lightning.tables.representation import sources
from fedcm_lightning.tables.types.period import period_of

MOST_NAMED = 5
CLEAR = 3.0  # standard errors
MATERIAL = 0.1  # of the outcome's standard deviation
FEW_UNITS = 10
FEW_AT_RISK, THIN_SHARE = 1.5, 0.2  # rows, and a share of the intervals
WILD = 8.0  # standard deviations


def support_warnings(federation: Federation, graph: ADMG, estimand: Estimand) -> list[Finding]:
    """Whether the rows can say anything about what is asked."""
    settings = [*filter(None, estimand.settings)]
    if estimand.population is None:
        notes = condition_support(federation, estimand.given)
    else:
        notes = population_support(federation, estimand.population)
    notes += outside_the_data(federation, settings)[:MOST_NAMED] if settings else []
    period = period_of(federation.agreement.schema)
    overlap = (
        plan_warnings(federation, period, graph, estimand) if period else overlap_warnings(federation, graph, estimand)
    )
    return [*notes, *fixed_by_sites(federation, estimand), *overlap, *_selected_after(federation, graph, estimand)]


def _selected_after(federation: Federation, graph: ADMG, estimand: Estimand) -> list[Finding]:
    """The criteria that read what the treatment can affect. A long table's are judged in its first period."""
    dataset, nodes = federation.settings.dataset, {*map(graph.node_of, estimand.treatments)}
    affected = [name for node in graph.descendants(nodes) - nodes for name in graph.columns(node)]
    affected = sources(federation.agreement.schema, affected)
    parts = [each for name in affected for each in declared_type(name, dataset.types).sources or [name]]
    parts += [dataset.exposures[name] for name in affected if name in dataset.exposures]
    # A column that the treatment's causes or the treatment itself rest on was known before it.
    known = [name for node in graph.ancestors(nodes) for name in graph.columns(node)]
    after = {*map(name_key, behind(dataset, parts))} - {*map(name_key, behind(dataset, known))}
    return [
        Finding(
            "selected_after_treatment",
            f'The criterion "{each.sql("duckdb")}" reads what the treatment can affect. Choosing people by it can bias '
            "the answer beyond its interval. Choose them by what was known before the treatment.",
            estimand.treatments,
        )
        for each in criteria(dataset)
        if not after.isdisjoint(map(name_key, behind(dataset, columns_of(each))))
    ]


def result_warnings(federation: Federation, estimand: Estimand, measure: Measure, found: Estimate) -> list[Finding]:
    column, notes = federation.agreement.schema[estimand.outcome.column], []
    # Under informative gaps the correction is meant to be large, since the model takes them to be random.
    # A long table has no samples to doubt.
    is_expected = estimand.marked or estimand.periods
    if found.corrections is not None and not is_expected and _is_large(found.corrections, found, estimand, measure):
        notes.append(
            Finding(
                "large_correction",
                f"The doubly robust correction moved this answer by {float(found.corrections.abs().max()):.3g}, far "
                "beyond its interval. The answer allows for that, but samples, counterfactuals and individual effects "
                "come from the model as it stands, and are off by about as much. More federation.rounds may help.",
            )
        )
    elif not copies_of(federation).folds and copies_of(federation).replicas and not federation.settings.private:
        notes += _audit(federation, estimand, measure, found)
    if measure.is_ratio and isinstance(column, Numeric) and (column.low is None or column.low < 0):
        notes.append(
            Finding(
                "negative_ratio",
                f'"{column.name}" may be negative, so a ratio of its means depends on where its zero lies. '
                "Prefer the difference.",
                [column.name],
            )
        )
    if found.no_events and measure.is_ratio:
        notes.append(
            Finding(
                "no_events",
                f'One arm has no event of "{column.name}", so half an event stands in for none. Only the end of the '
                "interval that lies toward 1 rests on the data.",
                [column.name],
            )
        )
    if measure.timeline and estimand.scale != "hazard_ratio" and measure.pairs:
        notes += _thin_risk_sets(estimand, measure.timeline, found)
    if measure.halves and found.halves is not None:
        early, late = found.halves[0].tolist()
        if early * late < 0 and abs(early - late) > 2.5 * math.sqrt(found.halves[1].sum()):
            notes.append(
                Finding(
                    "crossing_hazards",
                    f"The hazards cross: their ratio is {math.exp(early):.2f} early in the follow-up and "
                    f"{math.exp(late):.2f} late, so one hazard ratio misleads. Ask for risks with at=, or for "
                    'scale="rmst".',
                    [column.name],
                )
            )
    if federation.settings.dataset.cluster and found.influence and found.freedom.max() < FEW_UNITS - 1:
        notes.append(
            Finding(
                "few_clusters",
                f'The answer rests on few clusters of "{federation.settings.dataset.cluster}", so its interval is '
                "rough.",
            )
        )
    return notes


def _thin_risk_sets(estimand: Estimand, timeline: Timeline, found: Estimate) -> list[Finding]:
    """Unless nearly everyone has had the event by then."""
    thin = torch.tensor(timeline.followed).amin(0) < FEW_AT_RISK
    closed = (1 - torch.tensor(timeline.open)) * torch.tensor(timeline.edges).diff()
    has_gap, thin = closed[:-1].sum() > THIN_SHARE / 2 * (timeline.edges[-1] - timeline.edges[0]), thin | (closed > 0)
    thin[-1] = min(each[-1] for each in timeline.followed) < FEW_AT_RISK
    spent = estimand.is_risk and estimand.cause is None and float(found.means.max()) > 0.95
    if spent or not (has_gap or (thin[-1] and estimand.is_risk) or thin.float().mean() > THIN_SHARE):
        return []
    start, end = timeline.edges[int(thin.nonzero()[0])], timeline.edges[int(thin.nonzero()[-1]) + 1]
    text = (
        f"Between the times {start:.4g} and {end:.4g}, hardly anyone in one arm is at risk. The hazard there is the "
        "model's extrapolation, or zero where nobody is at risk at all, and the interval doesn't cover that."
    )
    return [Finding("few_at_risk", text, [estimand.outcome.column])]


def bearing_on(agreement: Agreement, estimand: Estimand, notes: Iterable[Finding]) -> list[Finding]:
    """Those of a run's warnings that are about no variable, or about one on which this answer may depend.

    Missing cells stand among its assumptions instead. A few stray labels matter only in a column that it names.
    """
    graph = agreement.graph
    named = (*estimand.treatments, estimand.outcome.column, *(each.column for each in estimand.given))
    nodes = {*graph.nodes} if agreement.partial.undirected_edges else graph.ancestors(map(graph.node_of, named))
    nodes = {other for node in nodes for other in graph.c_component(node)}
    relevant = nodes.union(*map(graph.columns, nodes))
    bearing = (each for each in notes if not each.variables or not relevant.isdisjoint(each.variables))
    aside = ("missing_cells", "rare_cells")
    return abridged(
        each
        for each in bearing
        if each.code not in aside and (each.code != "stray_labels" or each.variables[0] in named)
    )


def _is_large(gaps: Tensor, found: Estimate, estimand: Estimand, measure: Measure) -> bool:
    worth = estimand.outcome.worth
    spread = (
        1.0
        if measure.is_ratio
        else estimand.times[0] / 3
        if measure.scale == "rmst"
        else 0.3
        if estimand.times
        else measure.unit * ((max(worth) - min(worth)) / 3 if worth else 1)
    )
    return bool(((gaps.abs() > CLEAR * found.variances.sqrt()) & (gaps.abs() > MATERIAL * spread)).any())


def _audit(federation: Federation, estimand: Estimand, measure: Measure, found: Estimate) -> list[Finding]:
    """A run without folds gives the model's own answer. Its residuals can still show that this is biased."""
    try:
        formula = Formula.of(estimand, federation.variables)
    except NoFormula:
        return []
    read = dict.fromkeys(name for step in formula.steps for name in step.conditional.inputs)
    if not federation.agreement.noise.keys().isdisjoint((*read, estimand.outcome.column)) or estimand.population:
        return []
    advice = (
        "This run has no folds to correct that, as none of release 0.1.0 has. Train it again with today's defaults."
    )
    numbers = [
        name for name in read if isinstance(column := federation.agreement.schema[name], Numeric) and not column.knots
    ]
    if wild := [name for name in numbers if federation.total(OutsideRange(ranges=[(name, -WILD, WILD)]))["rows"]]:
        return [
            Finding(
                "wild_values",
                f"A long tail or a wild value flattens {some(wild)} in this model, which may bias the answer "
                f"beyond its interval. {advice}",
                wild,
            )
        ]
    other = corrected(federation, estimand, replace(measure, halves=False), None)
    gaps = (other.results - found.results[: len(other.results)]).abs()
    if not (gaps > 2 * other.variances.maximum(found.variances[: len(gaps)]).sqrt()).any():
        return []
    return [
        Finding(
            "residual_bias",
            f"The model's residuals show a bias of about {float(gaps.max()):.3g} in this answer, which its interval "
            "doesn't cover. The sites may differ, a curve may be missed, or missing cells may be filled badly. "
            f"{advice}",
        )
    ]

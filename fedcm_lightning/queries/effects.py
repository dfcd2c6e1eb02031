"""Effects and curves: identified first, then estimated or bounded, for each site and for all."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch

from fedcm_lightning.diagnostics import subgroups
from fedcm_lightning.diagnostics.missingness import as_stated
from fedcm_lightning.diagnostics.questions import result_warnings, support_warnings
from fedcm_lightning.diagnostics.scores import allowing_for_scores
from fedcm_lightning.diagnostics.soundness import require_possible, unexplained
from fedcm_lightning.diagnostics.support import check_outcome_range, condition_support
from fedcm_lightning.errors import SMALLEST_COUNT, QueryError, some
from fedcm_lightning.estimands import wording
from fedcm_lightning.estimands.estimand import Condition, Estimand
from fedcm_lightning.estimands.formula import NoFormula
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimands.results import Effect, Mediation
from fedcm_lightning.estimators import crude, plug_in
from fedcm_lightning.estimators.estimate import Estimate, copies_of
from fedcm_lightning.estimators.expectation import relevant_graph
from fedcm_lightning.estimators.follow_up import measure_of
from fedcm_lightning.estimators.table import CAUSAL_MODEL, estimate, estimator_for
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.graph import ADMG, Orientation, identify
from fedcm_lightning.queries import alternative_graphs, instruments
from fedcm_lightning.queries.controls import calibrated, with_controls
from fedcm_lightning.queries.readings import under_both
from fedcm_lightning.queries.reporting import line, reported
from fedcm_lightning.tables.representation import sources
from fedcm_lightning.tables.types.period import period_of
from fedcm_lightning.tables.visits import periods

MOST_ORIENTATIONS = 16


def effect(federation: Federation, estimand: Estimand) -> Effect:
    measure = measure_of(federation, estimand)
    if estimand.withheld and (answer := _withheld(federation, estimand, measure)):
        return answer
    counted = crude.crude(federation, estimand, measure)
    answer = alternative_graphs.covering(
        federation, estimand, _in_all_orientations(federation, estimand, measure, counted)
    )
    answer = replace(answer, crude=_crude(federation, estimand, measure, counted))
    return with_controls(federation, estimand, answer) if federation.settings.dataset.negative_controls else answer


def _crude(federation: Federation, estimand: Estimand, measure: Measure, found: Estimate | None) -> Effect | None:
    given = estimand.given_in_both_arms
    estimand, measure = replace(crude.plain(estimand), given=given), replace(measure, pairs=((0, 1),))
    effect = found and line(federation.agreement.schema, estimand, measure, found, kind="Crude association")
    return replace(effect, e_value=None) if effect and effect.estimate is not None else None


def _withheld(federation: Federation, estimand: Estimand, measure: Measure) -> Effect | None:
    if (found := crude.withheld(federation, estimand, measure)) is None:
        return None
    note = Finding(
        "few_events",
        f'Fewer people than the smallest count have that event of "{estimand.outcome.column}", so the study never saw '
        f"in which arm. The estimate is no effect, and the interval allows for any such count. {SMALLEST_COUNT}",
        [estimand.outcome.column],
    )
    answer = replace(
        reported(federation, estimand, measure, found), means=None, reading="", e_value=None, warnings=(note,)
    )
    return replace(answer, crude=answer, _estimand=estimand)


def _in_all_orientations(
    federation: Federation, estimand: Estimand, measure: Measure, counted: Estimate | None
) -> Effect:
    orientations = _orientations(federation, estimand)
    if len(orientations) == 1:
        return _under(federation, federation.agreement.graph, estimand, measure, counted)
    each = {
        ", ".join(f"{a} -> {b}" for a, b in way.edges): _under(federation, way.graph, estimand, measure, counted)
        for way in orientations
    }
    ways = list(each.values())
    notes = (
        Finding("undirected", f"The answer depends on {undecided(federation, estimand)}"),
        *(note for way in ways for note in way.warnings),
    )
    sites = {site: _envelope([way.sites[site] for way in ways]) for site in ways[0].sites}
    return replace(_envelope(ways), sites=sites, orientations=each, warnings=tuple(dict.fromkeys(notes)))


def for_sites(federation: Federation, estimand: Estimand, chosen: Federation) -> Effect:
    """One site's answer borrows from all sites' rows. Several sites answer together from their own."""
    if len(chosen.sites) == 1 < len(federation.sites) and copies_of(federation).folds:
        (site,), whole = chosen.sites, effect(federation, estimand)
        own = whole.sites.get(site)
        if whole.method == "doubly robust" and own and own.estimate is not None and own.means:
            notes = condition_support(chosen, estimand.given)
            measure = measure_of(federation, estimand)
            counted = crude.crude(chosen, estimand, measure) if chosen.has_totals else None
            evidence = {name: each for name, each in whole.evidence.items() if name == site}
            kept = {name: getattr(whole, name) for name in ("identification", "assumptions")}
            return replace(
                own,
                sites={site: own},
                evidence=evidence,
                controls=whole.controls,
                calibrated=calibrated(own, whole._null),
                crude=_crude(chosen, estimand, measure, counted),
                warnings=tuple(dict.fromkeys([*notes, *whole.warnings])),
                **kept,
            )
    return effect(chosen, estimand)


def mediation(federation: Federation, estimand: Estimand) -> Mediation:
    graph, (treatment, *others) = settled_graph(federation, estimand, "mediation"), estimand.treatments
    before, after = (each[treatment] for each in estimand.worlds)
    if others or before.when or after.when or estimand.instrument or estimand.scale == "hazard_ratio":
        raise QueryError("A mediation takes two values of one treatment, and no rule, instrument or hazard ratio.")
    ends = [graph.node_of(name) for name in (treatment, estimand.outcome.column)]
    between = graph.descendants(ends[:1]) & graph.ancestors(ends[1:]) - {*ends}
    if astray := [name for name in estimand.mediators if graph.node_of(name) not in between]:
        raise QueryError(
            f'{some(astray)} lies on no path from "{treatment}" to "{estimand.outcome.column}", so it is no mediator.'
        )
    crossed = {treatment: replace(after, for_mediators=before.value)}
    estimand = replace(estimand, worlds=(estimand.worlds[0], crossed, estimand.worlds[1]))
    measure = replace(measure_of(federation, estimand), pairs=((0, 1), (1, 2), (0, 2)))
    found, notes = _estimated(federation, as_stated(federation, estimand.under(graph)), measure)
    unadjusted = crude.crude(federation, estimand, measure)
    found, doubts = allowing_for_scores(federation, estimand, found, unadjusted)
    via = ", ".join(sources(federation.agreement.schema, estimand.mediators))
    kinds = (f"Direct effect, not through {via},", f"Indirect effect, through {via},", "Total effect")
    formula = "The natural effects are identifiable, by the g-formula with the mediators under the other treatment."
    parts = (reported(federation, estimand, measure, found, index, kind) for index, kind in enumerate(kinds))
    parts = (replace(each, identification=formula, warnings=(*notes, *doubts)) for each in parts)
    direct, indirect, total = (alternative_graphs.covering(federation, estimand, each) for each in parts)
    counted = _crude(federation, estimand, measure, unadjusted)
    return Mediation(direct, indirect, replace(total, crude=counted))


def curve(federation: Federation, estimand: Estimand, supported: bool = False) -> tuple[pd.DataFrame, list[Finding]]:
    """The outcome's mean with its interval for each setting, and within that for each time; and warnings.

    An estimand that is known to be `supported` by the rows isn't checked for that again.
    """
    graph = settled_graph(federation, estimand, "curve")
    if (
        not estimand.periods
        and not (verdict := identify(graph, estimand.treatments, estimand.outcome.column, estimand.points)).identifiable
    ):
        raise QueryError(f"{verdict} There is no curve to draw; effect() bounds the contrast of two values.")
    measure = replace(measure_of(federation, estimand), pairs=())
    found, notes = _estimated(federation, as_stated(federation, estimand.under(graph)), measure, False, supported)
    lines, notes = torch.stack([found.results, *found.limits()]), [*alternative_graphs.uncovered(federation), *notes]
    if estimand.is_risk:
        lines = lines.clamp(0, 1)
        if estimand.times[1:]:  # a correction may leave a small dip
            order = torch.tensor(estimand.times).argsort()
            means = lines[0].view(len(estimand.worlds), -1)[:, order].cummax(1).values[:, order.argsort()].flatten()
            lines = torch.stack([means, lines[1], lines[2].maximum(means)])
    means, low, high = lines
    return pd.DataFrame({"estimate": means.numpy(), "low": low.numpy(), "high": high.numpy()}), notes


def adjusted(federation: Federation, estimand: Estimand) -> Estimate | None:
    """The estimate, if it is a doubly robust one by adjustment, which a review can look into."""
    if estimand.instrument or len(_orientations(federation, estimand)) > 1 or not copies_of(federation).folds:
        return None
    try:
        if not subgroups.adjusts(estimand := estimand.under(federation.agreement.graph), federation.variables):
            return None
    except NoFormula:
        return None
    found = estimate(federation, as_stated(federation, estimand), measure_of(federation, estimand))
    return found if found.influence else None


def undecided(federation: Federation, estimand: Estimand) -> str:
    edges = federation.agreement.partial.edges_that_matter(estimand.treatments, _read(estimand))
    listed = ", ".join(f"{a} -- {b}" for a, b in edges)
    return f"the direction of {listed}, which the data can't tell. Settle it in the graph, or with anchored.required."


def settled_graph(federation: Federation, estimand: Estimand, what: str) -> ADMG:
    if len(_orientations(federation, estimand)) > 1:
        raise QueryError(f"The {what} depends on {undecided(federation, estimand)}")
    return federation.agreement.graph


def _read(estimand: Estimand) -> list[str]:
    return [
        estimand.outcome.column,
        *(each.column for each in estimand.given_in_both_arms),
    ]


def _orientations(federation: Federation, estimand: Estimand) -> Sequence[Orientation]:
    return federation.agreement.partial.orientations_for(estimand.treatments, _read(estimand), MOST_ORIENTATIONS)


def _under(
    federation: Federation, graph: ADMG, estimand: Estimand, measure: Measure, counted: Estimate | None
) -> Effect:
    """The effect if the graph is `graph`."""
    query, read = wording.describe(federation.agreement.schema, estimand), estimand
    if estimand.periods:
        return _of_plans(federation, estimand.under(graph), measure)
    verdict = identify(graph, estimand.treatments, estimand.outcome.column, _read(estimand)[1:])
    if estimand.instrument:
        answer = instruments.effect(federation, graph, estimand, measure, query)
        require_possible(answer, estimand)
    elif reason := _why_zero(federation, graph, estimand):
        nothing = measure.reported(0.0)
        answer = Effect(
            query, nothing, (nothing, nothing) if len(copies_of(federation)) > 1 else None, True, scale=estimand.scale
        )
        notes = condition_support(federation, estimand.given)
        explanation = f"{reason}, so the effect is exactly zero."
        if reason.startswith("No path"):
            text = (
                f"{reason}, so this zero is the graph's assumption, and no row has tested it. To test it, add the "
                "edge, or list the outcome in dataset.negative_controls."
            )
            notes.append(Finding("assumed_zero", text, [*estimand.treatments, estimand.outcome.column]))
        answer = replace(
            answer, sites=dict.fromkeys(federation.sites, answer), identification=explanation, warnings=tuple(notes)
        )
    elif not verdict.identifiable:
        if not estimand.is_plain:
            raise QueryError(
                f"{verdict} It can be bounded for all rows or for single values of given=, but not as asked."
            )
        notes = support_warnings(federation, graph, estimand)
        check_outcome_range(federation, estimand)
        answer = plug_in.bounds(federation, graph, estimand, measure, verdict, query)
        answer = replace(answer, identification=str(verdict), warnings=(*notes, *answer.warnings))
    else:
        found, notes = _estimated(federation, read := as_stated(federation, estimand.under(graph)), measure)
        notes += unexplained(federation, read, found, counted)
        found, doubts = allowing_for_scores(federation, read, found, counted)
        notes += doubts
        answer = replace(reported(federation, read, measure, found), identification=str(verdict), warnings=tuple(notes))
        answer = under_both(federation, read, measure, found, answer)
        if (
            found.influence
            and not answer.readings
            and not estimand.times
            and not measure.is_ratio
            and subgroups.adjusts(estimand.under(graph), federation.variables)
        ):
            answer = replace(answer, sensitivity=subgroups.sensitivity(federation, found, found.influence))
    empty = Effect(query, None, None, verdict.identifiable)
    sites = {site: answer.sites.get(site, empty) for site in federation.sites} if answer.sites else {}
    assumed = wording.assumptions(federation.agreement, read, federation.settings.federation.site_effects == "auto")
    return replace(
        answer, sites=sites, warnings=tuple(dict.fromkeys(answer.warnings)), assumptions=assumed, _estimand=estimand
    )


def _of_plans(federation: Federation, estimand: Estimand, measure: Measure) -> Effect:
    if estimand.worlds[0] == estimand.worlds[1]:
        raise QueryError("The two plans are the same. Ask for one plan's outcome with survival or dose_response.")
    graph, period = federation.agreement.graph, period_of(federation.agreement.schema)
    affected = {
        name for node in graph.descendants(map(graph.node_of, estimand.treatments)) for name in graph.columns(node)
    }
    lasts = period and estimand.periods > 1 and not affected.isdisjoint(period.sources.values())
    if estimand.outcome.column not in affected and not lasts:
        raise QueryError(
            f'No path in the graph leads from {some(estimand.treatments)} to "{estimand.outcome.column}" by that time, '
            "so the graph assumes that it has no effect. Add an edge or a lag, or ask about a later time."
        )
    found, notes = _estimated(federation, estimand, measure)
    formula = "The effect is identifiable, by the g-formula over the periods."
    return replace(
        reported(federation, estimand, measure, found), identification=formula, warnings=tuple(dict.fromkeys(notes))
    )


def _estimated(
    federation: Federation,
    estimand: Estimand,
    measure: Measure,
    by_site: bool = True,
    supported: bool = False,
) -> tuple[Estimate, list[Finding]]:
    estimator = estimator_for(federation, estimand)
    notes = [] if supported else support_warnings(federation, ADMG.parse(estimand.graph), estimand)
    found = estimator.estimate(federation, estimand, measure, by_site)
    if estimand.times and estimator is CAUSAL_MODEL:
        notes.append(
            Finding(
                "censored_by_model",
                "No g-formula reaches this risk, so it comes from the causal model, whose hidden confounders may also "
                "act on censoring. Where many are censored before that time, it may be off by more than its interval "
                "allows.",
                [estimand.outcome.column],
            )
        )
    return found, notes + result_warnings(federation, estimand, measure, found)


def _why_zero(federation: Federation, graph: ADMG, estimand: Estimand) -> str | None:
    before, after = estimand.worlds
    if before == after:
        return "The two settings are the same"
    visits = periods(federation.agreement.schema, estimand.outcome.column)
    if {name for each in visits if each.edges[0] >= max(estimand.times) for name in each.visit} >= {
        *estimand.treatments
    }:
        return "The treatment comes at a later visit"
    read = replace(estimand, given=tuple(Condition(name, (0.0,)) for name in _read(estimand)[1:]))
    if {*estimand.treatments}.isdisjoint(relevant_graph(graph, read).all_columns):
        return f"No path in the graph leads from {', '.join(estimand.treatments)} to {estimand.outcome.column}"
    return None


def _envelope(effects: Sequence[Effect]) -> Effect:
    """The range of several orientations' answers."""
    values = [value for each in effects for value in each.bounds or (each.estimate,) if value is not None]
    ends = [end for each in effects for end in each.interval or ()]
    interval, bounds = ((min(each), max(each)) if each else None for each in (ends, values))
    return Effect(
        effects[0].query, None, interval, False, bounds, scale=effects[0].scale, assumptions=effects[0].assumptions
    )

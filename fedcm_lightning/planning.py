"""From the sites' summaries to the study that they train, in a simulation and at a coordinator alike."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import anchored
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.data.sources import configured_graph, stated_graph
from fedcm_lightning.errors import SMALLEST_COUNT, ConfigError, closest, some
from fedcm_lightning.estimands.private import obstacle
from fedcm_lightning.federation.withheld import Summaries
from fedcm_lightning.findings import Finding, joined
from fedcm_lightning.graph import ADMG, PartialGraph, agree_on_share
from fedcm_lightning.graph.lags import split
from fedcm_lightning.privacy.coverage import require_coverable
from fedcm_lightning.privacy.plan import Plan
from fedcm_lightning.tables import Numeric, check
from fedcm_lightning.tables.agreement import Agreement, Noise, agree_on_model, with_visits
from fedcm_lightning.tables.ambiguities import require_one_reading
from fedcm_lightning.tables.clusters import are_nested
from fedcm_lightning.tables.declared import entry_for, image_columns, require_known, wide_columns
from fedcm_lightning.tables.design import columns_to_read
from fedcm_lightning.tables.discovery import (
    NO_CONFOUNDERS,
    described,
    kept_in,
    kept_of,
    require_known_options,
    unheeded_advice,
)
from fedcm_lightning.tables.labels import name_key
from fedcm_lightning.tables.periods import with_periods
from fedcm_lightning.tables.settings import as_list

log = logging.getLogger(__name__)  # under secure aggregation, a site sends these messages to the coordinator

MATERIAL_SHARE = 0.02  # of a covariate's cells, whose rare labels then bear on the answers


def checked_graph(settings: Settings) -> PartialGraph | None:
    """The stated graph, after the checks that need no table. None if it is to be discovered."""
    require_known_options(settings)
    if (graph := configured_graph(settings)) is not None:
        agree_on_share(graph.extension(), settings.federation.share, settings.federation.accept_offer)
        _randomised(settings, graph.extension())
    later = {name_key(name) for name, time in (settings.dataset.measured_at or {}).items() if time}
    for name in (*image_columns(settings.dataset.types), *wide_columns(settings.dataset.types)):
        obstacles = {
            "a graph that is discovered or has undirected edges": graph is None or graph.undirected_edges,
            "privacy.epsilon": settings.private,
            "a long table": settings.dataset.unit,
            "a later time in dataset.measured_at": name_key(name) in later
            and name in wide_columns(settings.dataset.types),
        }
        for hindrance in filter(obstacles.get, obstacles):
            raise ConfigError(
                f'"{name}" is an image, a vector, a text or a set of codes, and those can\'t be trained with '
                f"{hindrance}."
            )
    for name in (each for each in (graph.all_columns if graph else ()) if split(each)[1]):
        raise ConfigError(f'"{name}" is a lag, which takes a long table. Set dataset.unit and dataset.time.')
    columns_to_read(settings.dataset, graph.all_columns if graph else None)
    require_coverable(settings, graph.all_columns if graph else settings.graph.columns)
    return graph


def settle(
    settings: Settings, graph: PartialGraph | anchored.Result, summaries: Summaries
) -> tuple[Agreement, list[Finding]]:
    """The study on a stated or a discovered `graph`, and its warnings."""
    types, noise = settings.dataset.types, settings.dataset.noise_variance

    for name, time in (settings.dataset.measured_at or {}).items():
        seen = (
            each.observed(own) for each in summaries.sites.values() for own in each.columns if entry_for(own, {name: 1})
        )
        if time and (counts := [*seen]) and not any(counts):
            raise ConfigError(
                f'dataset.measured_at puts "{name}" at {time:g}, and nobody who is still followed then has a value of '
                "it. State that time in the unit of the time to an event."
            )

    def agreed(partial: PartialGraph, noise: Noise = None) -> Agreement:
        sites, rest = summaries
        return agree_on_model(partial, sites, settings.federation, types, noise, settings.images.kinds, rest)

    if isinstance(graph, PartialGraph):
        agreement = agreed(graph, noise)
        notes, discovery = unheeded_advice(settings), kept_in(settings, graph)
    else:
        partial, notes = (
            PartialGraph.parse(graph.to_text()),
            [Finding("discovery", f"Discovery: {each}") for each in graph.warnings],
        )
        discovery = kept_of(graph, noisy=noise != 0)
        log.info("%s\n%s", described(graph), graph.to_text())
        agreement = agreed(partial)
        if noise != 0 and not settings.private:
            found = {str(name): each for name, each in graph.noise_variance.items()}
            variances = {name: each for name, each in found.items() if isinstance(agreement.schema[name], Numeric)}
            agreement = agreed(partial, variances)
    agreement = replace(agreement, discovery=discovery, randomised=_randomised(settings, agreement.graph))
    notes += [NO_CONFOUNDERS] * bool(discovery and not discovery.hidden)
    as_read, dataset = agreement, settings.dataset
    agreement = with_visits(agreement, dataset.measured_at) if dataset.measured_at else agreement
    require_known("missingness", dataset.missingness if isinstance(dataset.missingness, dict) else (), agreement.schema)
    if settings.private and settings.question:
        if reason := obstacle(agreement, settings, settings.question):
            notes.append(
                Finding(
                    "query_uncovered",
                    f"The budget can't cover the study's query, since {reason}. Only a run folder answers it.",
                )
            )
        agreement = replace(agreement, answers=not reason)
    # The check's tests would take the privacy noise for disagreements.
    unmeasured = sum(
        as_read.gaps(name) - agreement.gaps(name) for name, each in as_read.schema.items() if each.kind != "survival"
    )
    notes += Plan.of(agreement, settings).notes if settings.private else _check(as_read, summaries, unmeasured)
    if not settings.private:
        require_one_reading(summaries.sites, summaries.rest, as_read.schema, as_list(settings.dataset.as_is))
    if cluster := settings.dataset.cluster:
        nested, doubts = are_nested(summaries.sites, cluster) if dataset.nested is None else (dataset.nested, [])
        agreement, notes = replace(agreement, nested=nested), [*notes, *doubts]
    if dataset.unit and (stated := stated_graph(settings)):
        agreement = with_periods(agreement, stated, dataset, summaries.sites)
    shared = [node for node in agreement.graph.nodes if agreement.graph.columns(node)[0] in agreement.shared]
    log.info("Shared mechanisms: %s.", ", ".join(shared) or "none")
    if settings.holdout and agreement.noise:
        raise ConfigError(
            f'The model describes the true values of "{next(iter(agreement.noise))}", so it can\'t be scored on noisy '
            "readings. Set holdout=0, or train on the readings as they are with dataset.noise_variance=0."
        )
    return agreement, notes


def _randomised(settings: Settings, graph: ADMG) -> frozenset[str]:
    """Such a treatment's parents are the strata of its randomisation. It can have no cause that nobody measured."""
    names = settings.dataset.randomised or []
    for name in names:
        if name not in graph.all_columns:
            raise ConfigError(
                f'dataset.randomised names "{name}", which is no column of the graph{closest(name, graph.all_columns)}.'
            )
        if hidden := graph.siblings(node := graph.node_of(name)):
            raise ConfigError(
                f'dataset.randomised names "{name}", but the graph gives it a hidden common cause with {some(hidden)}. '
                "If it was assigned at random, remove that edge. If it is the treatment that people took, name the "
                "column of their assignment instead, which can be the question's instrument."
            )
        if others := [each for each in graph.columns(node) if each not in names]:
            raise ConfigError(
                f'dataset.randomised names "{name}", which the block "{node}" lets share hidden causes with '
                f"{some(others)}. Make it a node of its own."
            )
    return frozenset(names)


def _check(agreement: Agreement, summaries: Summaries, unmeasured: int) -> list[Finding]:
    checked = check(summaries.sites, agreement.schema)
    checked = replace(checked, missing_cells=max(0, checked.missing_cells - unmeasured))
    checked = replace(checked, flags=joined(checked.flags))
    log.info("%s", checked)
    cells = "1 cell is" if checked.missing_cells == 1 else f"{checked.missing_cells:,} cells are"
    missing = Finding(
        "missing_cells",
        f"{'' if checked.exact else 'Up to '}{cells} missing. Missing cells are taken to be missing at random, and all "
        f"{checked.rows:,} rows are used.",
    )
    return [*[missing] * bool(checked.missing_cells), *checked.flags, *_rare_labels(agreement, summaries)]


def _rare_labels(agreement: Agreement, summaries: Summaries) -> Iterator[Finding]:
    """A few numbers that are moved to their neighbours change no answer, and only their site is told."""
    for name, column in agreement.schema.items():
        merged = summaries.rest[name].merged if getattr(column, "coarse", False) else 0
        if merged or column.loses_cells:
            cells = f"about {merged / agreement.rows:.1%} of its cells" if merged else "a few cells"
            fate = "taken as missing" if column.loses_cells else "merged with others"
            yield Finding(
                "rare_labels" if merged >= MATERIAL_SHARE * agreement.rows else "stray_labels",
                f'"{name}" has labels that fewer people than the smallest count have, in {cells}. These are {fate}, so '
                f"the answers don't tell them apart, nor adjust for them. {SMALLEST_COUNT}",
                [name],
            )

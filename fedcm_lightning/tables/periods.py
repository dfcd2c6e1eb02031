"""The agreement of a long table. Each mechanism serves all periods, and reads its causes of that period and the past.

The past is one node: the time, the baseline covariates, the lags and the histories. Reading more of it than the graph
asks for does no harm. A hidden cause that lasts ties a period to all the earlier ones, for which the histories stand.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedcm_lightning.config.settings import Dataset
from fedcm_lightning.errors import SMALLEST_COUNT, ConfigError, DataError, some
from fedcm_lightning.graph import ADMG, PartialGraph
from fedcm_lightning.graph.lags import (
    confounded_in,
    history_of,
    lagged,
    lags_in,
    names_a_history,
    reading_the_past,
    within_period,
)
from fedcm_lightning.graph.sketch import Sketch
from fedcm_lightning.tables import Discrete, Numeric, Schema, SiteSummary
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.declared import declared_type
from fedcm_lightning.tables.types.period import CLIP, FIRST, Period

PAST = "the past"
MOST_LABELS = 8  # without an order, for each of which a column has a history


def with_periods(
    agreement: Agreement, stated: PartialGraph, dataset: Dataset, summaries: Mapping[str, SiteSummary]
) -> Agreement:
    period, schema = _period(agreement, stated, dataset, summaries), agreement.schema
    sources, flag = period.sources, Discrete(FIRST, "binary", (0, 1), (0.0, 1.0))
    lags = {name: replace(schema[sources[name]], name=name) for name in period.lags}
    histories = {name: Numeric(name, "continuous", 0.0, 1.0, None, None, False, False) for name in period.histories}
    columns, graph = {**schema, **lags, **histories, period.name: period, FIRST: flag}, graph_with_past(stated, period)
    shares = {name: agreement.shares[sources[name]] for name in lags if sources[name] in agreement.shares}
    shares[FIRST] = [1 - 1 / (period.count + 1), 1 / (period.count + 1)]
    sites = {
        name: replace(
            site, observed={each: site.observed.get(sources.get(each, each), site.rows) for each in graph.all_columns}
        )
        for name, site in agreement.sites.items()
    }
    past = {*graph.columns(PAST)}
    shares_past = agreement.shared and agreement.shared.issuperset([*period.baseline, *sources.values()])
    return replace(
        agreement,
        partial=PartialGraph(graph),
        schema=Schema(columns[name] for name in graph.all_columns),
        shares=agreement.shares | shares,
        shared=agreement.shared | past if shares_past else agreement.shared - past,
        sites=sites,
    )


def graph_with_past(stated: PartialGraph, period: Period) -> ADMG:
    graph, sketch = within_period(stated, period.name).known, Sketch()
    sketch.add_group(PAST, period.past)
    own = {node: [name for name in graph.columns(node) if name not in period.baseline] for node in graph.nodes}
    for node in filter(own.get, graph.nodes):
        sketch.add_group(node, own[node])
        for parent in (PAST, *filter(own.get, graph.parents(node))):
            sketch.add_edge(parent, "->", node)
    # A node with a hidden cause reads the earlier ones and their parents, as in a Markov pillow. One with no effects
    # comes last, and nothing needs it.
    lasting = {*period.sources.values()}
    hidden = [node for node in graph.nodes if not {*own[node]}.isdisjoint(period.confounded)]
    causes = [node for node in hidden if graph.children(node) or not lasting.isdisjoint(own[node])]
    for node in hidden:
        for earlier in causes[: causes.index(node)] if node in causes else causes:
            for parent in filter(own.get, (earlier, *graph.parents(earlier))):
                sketch.add_edge(parent, "->", node)
    return ADMG.from_sketch(sketch)


def _histories(agreement: Agreement, name: str) -> Iterator[tuple[str, list[Any]]]:
    """One of a number or of ordered levels, and else one for each label but the commonest."""
    if not isinstance(column := agreement.schema[name], Discrete):
        yield history_of(name), [name, []]
        return
    shares, worths = np.array(agreement.shares[name]), {name: column.scores}
    if column.scores is None:
        labels = np.argsort(-shares, kind="stable")[1:MOST_LABELS]
        worths = {f"{name} {column.levels[at]}": tuple(np.eye(len(shares))[at]) for at in labels}
    for title, worth in worths.items():
        centred = np.array(worth) - np.dot(np.array(worth), shares)
        spread = max(math.sqrt(centred**2 @ shares), np.abs(centred).max() / CLIP)
        yield history_of(title), [name, (centred / (spread or 1.0)).tolist()]


def _period(
    agreement: Agreement, stated: PartialGraph, dataset: Dataset, summaries: Mapping[str, SiteSummary]
) -> Period:
    clocks, graph, schema = (
        {site: each.clock or {} for site, each in summaries.items()},
        agreement.graph,
        agreement.schema,
    )
    for key, what in (("start", "start at"), ("step", "have the length")):
        if len(found := {round(each[key], 9): site for site, each in clocks.items() if each[key] is not None}) > 1:
            told = " but ".join(f'{value:g} at "{site}"' for value, site in found.items())
            raise DataError(
                f'The periods of "{dataset.time}" {what} {told}. Align them, with dataset.per_site or dataset.derive.'
            )
    (start,), count = {each["start"] for each in clocks.values()}, max(each["count"] for each in clocks.values())
    step = next((each["step"] for each in clocks.values() if each["step"]), None)
    if step is None or not count:
        raise DataError(f'No site has several periods of "{dataset.time}" for enough units. {SMALLEST_COUNT}')
    if {PAST, FIRST} & {*graph.nodes, *schema}:
        raise ConfigError(f'A long table can\'t have a node or a column called "{PAST}" or "{FIRST}". Rename it.')
    lags, confounded = lags_in(stated), confounded_in(stated)
    reads_past = reading_the_past(stated) | confounded
    event = next((name for name in schema if declared_type(name, dataset.types).sources), "")
    if event and (graph.children(graph.node_of(event)) or event in lags):
        raise ConfigError(f'"{event}" ends the follow-up, so it can have no effects. Remove its edges to other nodes.')
    causes = {name for name in schema if graph.children(graph.node_of(name)) or name in lags}
    varying = {name for each in clocks.values() for name in each["varying"]}
    baseline = tuple(name for name in schema if name in causes - varying)
    for name in baseline:
        parents = (each for node in graph.parents(graph.node_of(name)) for each in graph.columns(node))
        if changing := [each for each in parents if each not in baseline]:
            raise DataError(
                f'"{name}" is constant within each unit, so it is a baseline covariate, and can\'t follow from '
                f"{some(changing)}, which changes. If it follows from the first value, give that a column of its own, "
                "and draw the edge from there."
            )
    # One column's history says what is hidden only beside the others', the treatment's above all.
    remembers = names_a_history(stated) or not confounded.isdisjoint(varying & {*schema})
    remembered = [name for name in schema if name in causes & varying] * remembers
    lags = dict.fromkeys(remembered, 1) | lags
    upstream = (
        name
        for name in baseline
        if any(graph.columns(node)[0] in baseline for node in graph.children(graph.node_of(name)))
        or graph.columns(graph.node_of(name))[1:]
    )
    restarted = (
        name
        for name in schema
        if name in reads_past and graph.children(graph.node_of(name)) and isinstance(schema[name], Numeric)
    )
    return Period(
        *(str(dataset.time), "period", start + step * (count - 1) / 2, step * max(1.0, count / math.sqrt(12))),
        *(None, None, False, False),
        start=start,
        step=step,
        count=count,
        lags={
            lagged(name, back): [name, back]
            for name, most in lags.items()
            if name not in baseline
            for back in range(1, most + 1)
        },
        histories=dict(each for name in remembered for each in _histories(agreement, name)),
        confounded=tuple(name for name in schema if name in confounded),
        baseline=baseline,
        upstream=tuple(upstream),
        restarted=tuple(name for name in restarted if name not in baseline),
        event=event,
    )

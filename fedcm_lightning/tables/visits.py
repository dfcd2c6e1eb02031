"""`dataset.measured_at`: columns that exist only for those who are still followed at their visit.

The follow-up is cut at each visit into periods. Each is a time to an event of its own, whose causes are the columns
that exist by its start. So an early hazard can't read a later dose, and a later column is learned from those who had
it.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError, some
from fedcm_lightning.graph import ADMG, PartialGraph
from fedcm_lightning.tables.columns import ColumnType
from fedcm_lightning.tables.declared import entry_for, require_known
from fedcm_lightning.tables.time_grid import STEPS
from fedcm_lightning.tables.types.period import period_of
from fedcm_lightning.tables.types.survival import PLACES, Survival

MOST_VISITS = 24

Columns = Mapping[str, ColumnType]


def while_followed(table: pd.DataFrame, name: str, measured_at: Mapping[str, float]) -> pd.DataFrame:
    """Whatever stands in a visit's cells of those who had left by then is no measurement."""
    times = table[name].map(lambda cell: cell.time, na_action="ignore").astype(float)
    visits = {column: time for column in table if (time := entry_for(str(column), measured_at))}
    return table.assign(**{column: table[column].mask(times <= time) for column, time in visits.items()})


def periods(columns: Columns, name: str) -> list[Survival]:
    """Those of a time to an event, in order; none of any other column."""
    if not isinstance(last := columns[name], Survival):
        return []
    return [*(each for earlier in last.earlier for each in periods(columns, earlier)), last]


def edges_across(columns: Columns, name: str) -> tuple[float, ...]:
    if period := period_of(columns):
        return period.edges
    first, *others = periods(columns, name)
    return (*first.edges, *(edge for each in others for edge in each.edges[1:]))


def joined(columns: Columns) -> dict[str, ColumnType]:
    """The columns, with the periods of a time to an event as one again."""
    return {
        name: replace(each, edges=edges_across(columns, name), earlier=(), visit=())
        if isinstance(each, Survival)
        else each
        for name, each in columns.items()
        if each.source == name
    }


def in_periods(
    partial: PartialGraph, columns: Columns, measured_at: Mapping[str, float]
) -> tuple[PartialGraph, dict[str, ColumnType]]:
    """The graph and the columns, with one for each period."""
    graph, timed = partial.known, [each for each in columns.values() if isinstance(each, Survival)]
    require_known("measured_at", measured_at, columns)
    if not timed or (any(measured_at.values()) and (timed[1:] or partial.undirected_edges)):
        raise ConfigError("dataset.measured_at needs exactly one time to an event, and a direction for every edge.")
    found = {**columns, **{each.name: replace(each, has_visits=True) for each in timed}}
    whole = replace(timed[0], has_visits=True)
    times = _node_times(graph, whole, measured_at)
    if not (visits := sorted({each for each in times.values() if each > whole.edges[0]})):
        return partial, found
    names = [*(f"{whole.name} before {each:g}" for each in visits), whole.name]
    if len(visits) > MOST_VISITS or not columns.keys().isdisjoint(names[:-1]):
        raise ConfigError(
            f"dataset.measured_at takes at most {MOST_VISITS} times, and no column named like {names[0]}."
        )
    sketch, bounds = graph.to_sketch(), pairwise([whole.edges[0], *visits, whole.edges[-1]])
    for name, (start, end) in zip(names, bounds, strict=True):
        first = name == names[0]
        visit = [] if first else [node for node in graph.nodes if times[node] == start]
        found[name] = replace(
            whole,
            name=name,
            edges=(*[start] * (1 + (first and whole.edges[1] == start)), *_between(whole.edges, start, end), end),
            marks=_between(whole.marks, start, end),
            visit=tuple(column for node in visit for column in graph.columns(node)),
            earlier=tuple(names[:-1]) if name == whole.name else (),
            period_of="" if name == whole.name else whole.name,
        )
        if name != whole.name:
            later = frozenset(node for node in graph.nodes if times[node] > start) | {whole.name}
            causes = {each for node in graph.ancestors([whole.name], later) for each in graph.pillow(node)} - later
            # Among the survivors, a hidden cause of the event is tied to its other causes.
            readers = [name, *(each for each in graph.c_component(whole.name) & later - {whole.name})]
            sketch.nodes.add(name)
            sketch.directed.update((cause, reader) for cause in causes for reader in readers)
    return PartialGraph(ADMG.from_sketch(sketch)), found


def _between(times: tuple[float, ...], start: float, end: float) -> tuple[float, ...]:
    margin = 1e-3 * (end - start)
    return tuple(each for each in times if start + margin < each < end - margin)


def _node_times(graph: ADMG, event: Survival, measured_at: Mapping[str, float]) -> dict[str, float]:
    times = {}
    for node in graph.nodes:
        times[node], *others = {float(entry_for(name, measured_at) or 0) for name in graph.columns(node)}
        if others or (node == event.name and times[node]):
            raise ConfigError(
                f'dataset.measured_at must give "{node}" {"one time for all its columns" if others else "no time"}.'
            )
        if times[node] >= event.edges[-1]:
            raise ConfigError(
                f'dataset.measured_at puts "{node}" at {times[node]:g}, and the follow-up of "{event.name}" ends at '
                f'{event.edges[-1]:.6g}. State it in the unit of "{event.time}".'
            )
        if node != event.name and (late := [each for each in graph.parents(node) if times[each] > times[node]]):
            raise ConfigError(
                f'"{node}" follows from {some(late)}, so it can\'t be measured earlier. State its time in '
                "dataset.measured_at."
            )
    return times


def as_recorded(columns: Columns, encoded: Mapping[str, np.ndarray], table: pd.DataFrame) -> pd.DataFrame:
    """Samples whose follow-up ends in the first period that ends it, with no cells of the visits after that."""
    for name in (name for name, each in columns.items() if isinstance(each, Survival) and each.earlier):
        followed = np.full(len(table), True)
        for period in periods(columns, name):
            codes = encoded[period.name]
            own = {key: each.where(followed, table[key]) for key, each in period.decode_columns(codes).items()}
            table = table.assign(**own, **{each: table[each].where(followed) for each in period.visit})
            followed &= (codes < PLACES) & (codes == STEPS * (len(period.edges) - 1))
    return table

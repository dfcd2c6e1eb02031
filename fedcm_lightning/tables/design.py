"""The columns that a study reads besides the graph's: people, clusters, weights and the parts of a survival time."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.config.settings import Dataset, Inputs, Settings
from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.tables import long, protocol
from fedcm_lightning.tables.columns import COLUMN_TYPES, MARK, PERSON, UNIT, WEIGHT, Declared
from fedcm_lightning.tables.counts import in_pieces, people_in
from fedcm_lightning.tables.declared import Types, declared_type, entry_for
from fedcm_lightning.tables.episodes import as_people
from fedcm_lightning.tables.expressions import columns_of
from fedcm_lightning.tables.labels import level_key, name_key, text_column
from fedcm_lightning.tables.settings import TableSettings
from fedcm_lightning.tables.types.rate import person_time
from fedcm_lightning.tables.visits import while_followed

_WHO = "a person or a cluster"


def composites(types: Types) -> dict[str, Declared]:
    """The variables that are made of several of a file's columns."""
    declared = {name: declared_type(name, types) for name in types} if isinstance(types, dict) else {}
    return {name: each for name, each in declared.items() if each.sources}


def plain_types(types: Any) -> Any:
    """`dataset.types` for the columns of the files. What is no mapping stays, for the reader to refuse."""
    if not isinstance(types, dict):
        return types
    made = composites(types)
    rates = {name: "count" for name in types if declared_type(name, types).type == "rate"}
    return {name: entry for name, entry in (types | rates).items() if name not in made}


def types_to_read(dataset: Dataset) -> Any:
    """The same, without those of the derived columns."""
    types, derived = plain_types(dataset.types), dataset.derive
    return (
        {name: each for name, each in types.items() if entry_for(name, derived) is None}
        if isinstance(types, dict)
        else types
    )


def columns_to_read(dataset: Dataset, columns: Sequence[str] | None) -> list[str] | None:
    """The files' columns behind the graph's `columns`, and those that the protocol reads. None stands for all."""
    if (used := _columns_used(dataset, columns)) is None:
        return None
    read = [name for each in protocol.criteria(dataset) for name in columns_of(each)]
    feeding = {*read, *used, *(name for each in protocol.derivations(dataset).values() for name in columns_of(each))}
    for name in (each for each in dataset.derive or () if name_key(each) not in map(name_key, feeding)):
        raise ConfigError(f'dataset.derive makes "{name}", which is not in the graph, and which nothing else reads.')
    return protocol.behind(dataset, [*used, *read, *(dataset.derive or ())])


def for_protocol(settings: TableSettings, dataset: Dataset, columns: Sequence[str] | None) -> TableSettings:
    """With how the columns that its expressions read are to be cleaned."""
    used = {*map(name_key, _columns_used(dataset, columns) or ())} - {*map(name_key, dataset.derive or ())}
    unmodelled = [key for key in map(name_key, columns_to_read(dataset, columns) or ()) if key not in used]
    texts, values = (protocol.read_as(dataset, each) for each in (True, False))
    alone = [key for key in texts if key in unmodelled and key not in values]
    return replace(settings, texts=texts, texts_alone=alone, unmodelled=unmodelled)


def _columns_used(dataset: Dataset, columns: Sequence[str] | None) -> list[str] | None:
    made = composites(dataset.types)
    if columns is None:
        if made:
            raise ConfigError(f'Discovery can\'t use the survival time "{next(iter(made))}". State a graph.')
        return None
    for name in (each for each in (*made, *dataset.exposures) if name_key(each) not in map(name_key, columns)):
        raise ConfigError(f'dataset.types declares "{name}", which is not in the graph.')
    if dataset.unit and made and (len(made) > 1 or not next(iter(made.values())).discrete):
        raise ConfigError(
            "A long table takes one survival type, which names only its event: {type: survival, event: died}."
        )
    for name in (name for name, each in made.items() if each.discrete and not dataset.unit):
        raise ConfigError(
            f'dataset.types for "{name}": name the column of the event, and either that of the time or those of two '
            "dates, as in {type: survival, time: days, event: died}. In a long table, set dataset.unit and "
            "dataset.time."
        )
    if len({*map(name_key, dataset.exposures.values())}) > 1:
        raise ConfigError("A study's rows are weighted by one person-time, so its rates need the same exposure.")
    plain = [name for name in columns if entry_for(name, made) is None]
    roles = _roles(dataset, made)
    for name, role in roles:
        if name_key(name) in map(name_key, plain):
            raise ConfigError(
                f'"{name}" is {role}, so it can\'t be in the graph too. Take it out of the graph, or use a copy of the '
                "column under another name."
            )
        for other in (each for column, each in roles if name_key(column) == name_key(name) and each != role):
            raise ConfigError(f'"{name}" can\'t be both {role} and {other}.')
    return [*dict.fromkeys([*plain, *(name for name, _ in roles)])]


def _roles(dataset: Dataset, made: dict[str, Declared]) -> list[tuple[str, str]]:
    """The columns that are read beside the variables, each with what it is."""
    roles = [
        (source, f"{'the event' if source == str(each.options['event']) else 'a time'} of a survival type")
        for each in made.values()
        for source in each.sources
    ]
    named = [(dataset.cluster, _WHO), (dataset.person, _WHO), (dataset.weights, "a sampling weight")]
    named += [(dataset.counts, "a count of people"), (dataset.time, "a row's start"), (dataset.stop, "a row's end")]
    named += [(each, "an exposure") for each in dataset.exposures.values()]
    return roles + [(name, role) for name, role in named if name]


def assemble(
    site: str, table: pd.DataFrame, inputs: Inputs, columns: Sequence[str] | None, causes: Collection[str], fewest: int
) -> pd.DataFrame:
    """A site's table as it was read, with its variables alone and then those of `DESIGN` that are set.

    `causes` are the columns that have effects, and `fewest` is the smallest count.
    """
    dataset = inputs.dataset
    table = _cohort(site, table, dataset, columns)
    made, added, cells = composites(dataset.types), {}, partial(_cells, site, table)
    spelling, found = ({name_key(name): name for name in names} for names in (columns or (), table))
    for name, each in made.items():
        if any(name_key(source) in found for source in each.sources):
            parts = {source: cells(source, f'dataset.types for "{name}"') for source in each.sources}
            kind = long if dataset.unit else COLUMN_TYPES[str(each.type)]
            added[spelling.get(name_key(name), name)] = kind.assemble(parts, each, site)
    timed = [*added]
    if dataset.cluster:
        added[UNIT] = _identifiers(
            site, cells(dataset.cluster, "dataset.cluster"), "unit" if dataset.unit else "cluster"
        )
    if dataset.person:
        added[PERSON] = _identifiers(site, cells(dataset.person, "dataset.person"), "person")
    elif dataset.cluster and dataset.person is None:
        added[PERSON] = added[UNIT]
    if dataset.weights:
        added[WEIGHT] = _weights(site, cells(dataset.weights, "dataset.weights"))
    if rates := [found[name_key(name)] for name in dataset.exposures if name_key(name) in found]:
        time = person_time(site, cells(next(iter(dataset.exposures.values())), "dataset.types"), table[rates])
        added |= {name: table[name] / time for name in rates} | {WEIGHT: added.get(WEIGHT, 1.0) * time}
    spent = {found[name_key(name)] for name, _ in _roles(dataset, made) if name_key(name) in found}
    table = table.drop(columns=[*spent]).assign(**added)
    if dataset.time:
        stops = cells(dataset.stop, "dataset.stop") if dataset.stop else None
        table = long.in_periods(site, table, cells(dataset.time, "dataset.time"), stops, dataset.period, timed)
        undeclared = (name for name in columns or () if name in table and entry_for(name, dataset.types) is None)
        long.require_no_event(site, table, [name for name in undeclared if name not in causes])
        table = long.filled(site, table, causes, timed)
    elif dataset.counts:
        folds = inputs.intervals.folds if isinstance(inputs, Settings) else 1
        table = in_pieces(table, people_in(site, cells(dataset.counts, "dataset.counts")), folds, fewest)
    elif len(timed) == 1:
        if (who := added.get(PERSON, added.get(UNIT))) is not None:
            state = table.drop(columns=[*timed, MARK], errors="ignore")
            table = as_people(table, timed[0], who, state, site)
        if dataset.measured_at:
            table = while_followed(table, timed[0], dataset.measured_at)
    return table[table[WEIGHT] > 0].reset_index(drop=True) if WEIGHT in table else table


def _cohort(site: str, table: pd.DataFrame, dataset: Dataset, columns: Sequence[str] | None) -> pd.DataFrame:
    """With the derived columns and the eligible people. A long table's unit is judged by its first row."""
    if not (dataset.where or dataset.derive):
        return table
    table = protocol.with_derived(site, table, dataset)
    first, people, cells = np.arange(len(table)), np.ones(len(table)), partial(_cells, site, table)
    if dataset.unit and dataset.time:
        units, times = (
            _identifiers(site, cells(dataset.unit, "dataset.unit"), "unit"),
            cells(dataset.time, "dataset.time"),
        )
        order = pd.DataFrame({"unit": units.to_numpy(), "time": times.to_numpy(), "row": first}).sort_values("time")
        first = order.groupby("unit").row.transform("first").sort_index().to_numpy()
        people = 1.0 * (first == np.arange(len(table)))
    elif dataset.counts:
        people = people_in(site, cells(dataset.counts, "dataset.counts"))
    table = protocol.eligible(site, table, dataset, first, people)
    texts = {text_column(str(name)) for name in table}
    used = _columns_used(dataset, columns) or [str(name) for name in table if name not in texts]
    table = protocol.cleaned(site, table, dataset, plain_types(dataset.types), used)
    spelling = {name_key(name): name for name in (*used, MARK)}
    kept = {name: spelling[name_key(name)] for name in table if name_key(name) in spelling}
    table = table[[*kept]].rename(columns=kept)
    return table.assign(
        **{str(name): each.cat.remove_unused_categories() for name, each in table.select_dtypes("category").items()}
    )


def _cells(site: str, table: pd.DataFrame, name: str, key: str) -> pd.Series:
    for each in (each for each in table if name_key(each) == name_key(name)):
        return table[each]
    raise DataError(f'Site "{site}" has no column "{name}", which {key} names.')


def _identifiers(site: str, cells: pd.Series, what: str) -> pd.Series:
    """Spelt alike at every site."""
    if cells.isna().any():
        raise DataError(f'Site "{site}" has {cells.isna().sum():,} rows without a {what} in "{cells.name}".')
    codes, labels = pd.factorize(cells)
    return pd.Series(np.array([str(level_key(each)) for each in labels], dtype=object)[codes], cells.index)


def _weights(site: str, cells: pd.Series) -> pd.Series:
    weights = pd.to_numeric(cells, errors="coerce").astype(float)
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any() or not weights.any():
        raise DataError(
            f'The weights in "{cells.name}" must be numbers from 0 up, and not all 0. At site "{site}", '
            f"{bad.sum() or len(weights):,} rows break that."
        )
    return weights

"""The columns that a study reads besides the graph's: people, clusters, weights and the parts of a survival time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.config.settings import Dataset
from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.tables.columns import COLUMN_TYPES, DESIGN, MARK, PERSON, UNIT, WEIGHT, Declared
from fedcm_lightning.tables.declared import Types, declared_type, entry_for
from fedcm_lightning.tables.episodes import as_people
from fedcm_lightning.tables.labels import level_key, name_key
from fedcm_lightning.tables.visits import while_followed

_WHO = "a person or a cluster"


def composites(types: Types) -> dict[str, Declared]:
    """The variables that are made of several of a file's columns."""
    declared = {name: declared_type(name, types) for name in types} if isinstance(types, dict) else {}
    return {name: each for name, each in declared.items() if each.sources}


def plain_types(types: Any) -> Any:
    """`dataset.types` for the columns of the files. What is no mapping stays, for the reader to refuse."""
    made = composites(types)
    return {name: entry for name, entry in types.items() if name not in made} if made else types


def columns_to_read(dataset: Dataset, columns: Sequence[str] | None) -> list[str] | None:
    """The files' columns behind the graph's `columns`. None stands for all."""
    made = composites(dataset.types)
    if columns is None:
        if made:
            raise ConfigError(f'Discovery can\'t use the survival time "{next(iter(made))}". State a graph.')
        return None
    for name in (each for each in made if name_key(each) not in map(name_key, columns)):
        raise ConfigError(f'dataset.types declares "{name}", which is not in the graph.')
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
    return roles + [(name, role) for name, role in named if name]


def assemble(site: str, table: pd.DataFrame, dataset: Dataset, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """A site's table as it was read, with its variables alone and then those of `DESIGN` that are set."""
    made, added = composites(dataset.types), {}
    spelling = {name_key(name): name for name in columns or ()}
    found = {name_key(name): name for name in table}

    def cells(name: str, key: str) -> pd.Series:
        if name_key(name) not in found:
            raise DataError(f'Site "{site}" has no column "{name}", which {key} names.')
        return table[found[name_key(name)]]

    for name, each in made.items():
        if any(name_key(source) in found for source in each.sources):
            parts = {source: cells(source, f'dataset.types for "{name}"') for source in each.sources}
            added[spelling.get(name_key(name), name)] = COLUMN_TYPES[str(each.type)].assemble(parts, each, site)
    if dataset.cluster:
        added[UNIT] = _identifiers(site, cells(dataset.cluster, "dataset.cluster"), "cluster")
    if dataset.person:
        added[PERSON] = _identifiers(site, cells(dataset.person, "dataset.person"), "person")
    elif dataset.cluster and dataset.person is None:
        added[PERSON] = added[UNIT]
    if dataset.weights:
        added[WEIGHT] = _weights(site, cells(dataset.weights, "dataset.weights"))
    spent = {found[name_key(name)] for name, _ in _roles(dataset, made) if name_key(name) in found}
    table = table.drop(columns=[*spent]).assign(**added)
    if len(timed := [name for name in added if name not in DESIGN]) == 1:
        if (who := added.get(PERSON, added.get(UNIT))) is not None:
            state = table.drop(columns=[*timed, MARK], errors="ignore")
            table = as_people(table, timed[0], who, state, site)
        if dataset.measured_at:
            table = while_followed(table, timed[0], dataset.measured_at)
    return table[table[WEIGHT] > 0].reset_index(drop=True) if dataset.weights else table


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

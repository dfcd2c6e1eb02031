"""The columns that a study reads besides the graph's: clusters, sampling weights and the parts of a survival time."""

import zlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

from fedcm_lightning.data.columns import COLUMN_TYPES, Declared
from fedcm_lightning.data.declared import Types, declared_type, entry_for
from fedcm_lightning.data.labels import level_key, name_key
from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.settings import Dataset

UNIT, WEIGHT = "\0unit", "\0weight"  # no user's column has these names


def composites(types: Types) -> dict[str, Declared]:
    """The variables that are made of several of a file's columns."""
    declared = {name: declared_type(name, types) for name in types} if isinstance(types, dict) else {}
    return {name: each for name, each in declared.items() if each.sources}


def plain_types(types: Types) -> dict[str, Any] | None:
    """`dataset.types` for the columns of the files."""
    made = composites(types)
    if not isinstance(types, dict):
        return cast(None, types)  # whatever else it is, the reader refuses it
    return {name: entry for name, entry in types.items() if name not in made}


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
    extra = [*(source for each in made.values() for source in each.sources), dataset.cluster, dataset.weights]
    for name in (each for each in extra if each and name_key(each) in map(name_key, plain)):
        raise ConfigError(
            f'"{name}" is a cluster, a weight or part of a survival time, so it can\'t be in the graph too. Take it '
            "out of the graph, or use a copy of the column under another name."
        )
    return [*dict.fromkeys([*plain, *filter(None, extra)])]


def assemble(site: str, table: pd.DataFrame, dataset: Dataset, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """A site's table as it was read, with its variables alone and then `UNIT` and `WEIGHT` where they are set."""
    made, added = composites(dataset.types), {}
    spelling = {name_key(name): name for name in columns or ()}
    used = [*(source for each in made.values() for source in each.sources), dataset.cluster, dataset.weights]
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
        added[UNIT] = _units(site, cells(dataset.cluster, "dataset.cluster"))
    if dataset.weights:
        added[WEIGHT] = _weights(site, cells(dataset.weights, "dataset.weights"))
    spent = {found[name_key(name)] for name in used if name and name_key(name) in found}
    table = table.drop(columns=[*spent]).assign(**added)
    return table[table[WEIGHT] > 0].reset_index(drop=True) if dataset.weights else table


def _units(site: str, cells: pd.Series) -> pd.Series:
    """A cluster has the same number at every site."""
    if cells.isna().any():
        raise DataError(f'Site "{site}" has {cells.isna().sum():,} rows without a cluster in "{cells.name}".')
    codes, labels = pd.factorize(cells)
    return pd.Series(np.array([zlib.crc32(str(level_key(each)).encode()) for each in labels])[codes], cells.index)


def _weights(site: str, cells: pd.Series) -> pd.Series:
    weights = pd.to_numeric(cells, errors="coerce").astype(float)
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any() or not weights.any():
        raise DataError(
            f'The weights in "{cells.name}" must be numbers from 0 up, and not all 0. At site "{site}", '
            f"{bad.sum() or len(weights):,} rows break that."
        )
    return weights

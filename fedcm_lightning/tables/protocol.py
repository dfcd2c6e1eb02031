"""`dataset.derive` and `dataset.where`: the columns that every site works out, and the people whom it keeps."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedcm_lightning.config.settings import Dataset
from fedcm_lightning.errors import DataError
from fedcm_lightning.tables.cleaning import clean
from fedcm_lightning.tables.declared import entry_for
from fedcm_lightning.tables.expressions import columns_of, conjuncts, evaluated, parsed, readings_of
from fedcm_lightning.tables.labels import name_key, text_column
from fedcm_lightning.tables.layout import RawTable
from fedcm_lightning.tables.settings import TableSettings, as_list

if TYPE_CHECKING:
    from sqlglot import exp

# In a table's `attrs`: how many each criterion removed, of those whom the earlier ones left, and how many stayed. Below
# those numbers are the same in clusters, where the gate counts these.
REMOVED = "removed"


def derivations(dataset: Dataset) -> dict[str, "exp.Expr"]:
    return {name: parsed(text, f'dataset.derive for "{name}"') for name, text in (dataset.derive or {}).items()}


def criteria(dataset: Dataset) -> list["exp.Expr"]:
    return [each for text in as_list(dataset.where) for each in conjuncts(parsed(text, "dataset.where"))]


def read_as(dataset: Dataset, text: bool) -> list[str]:
    """The keys of the columns that its expressions read as `text`, or else of those that they read as values."""
    trees = (*criteria(dataset), *derivations(dataset).values())
    return [name_key(name) for each in trees for name, is_text in readings_of(each) if is_text == text]


def behind(dataset: Dataset, names: Iterable[str]) -> list[str]:
    """The files' own columns that these rest on. An expression reads the derived columns that come before it."""
    found = [*names]
    for name, tree in reversed(derivations(dataset).items()):
        found = [own for each in found for own in (columns_of(tree) if name_key(each) == name_key(name) else [each])]
    return [*{name_key(each): each for each in reversed(found)}.values()][::-1]


def with_derived(site: str, table: pd.DataFrame, dataset: Dataset) -> pd.DataFrame:
    for name, tree in derivations(dataset).items():
        found = value_of(tree, table, site, f'dataset.derive for "{name}"')
        replaced = name_key(name), name_key(text_column(name))
        table = table.drop(columns=[each for each in table if name_key(each) in replaced]).assign(**{name: found})
    return table


def cleaned(site: str, table: pd.DataFrame, dataset: Dataset, types: object, used: Sequence[str]) -> pd.DataFrame:
    """With the derived columns that are `used` read as a file's would be, under their declared `types`."""
    if not (names := [name for name in dataset.derive or () if name_key(name) in map(name_key, used)]):
        return table
    stated = {name: entry for name in names if (entry := entry_for(name, types)) is not None}  # type: ignore[arg-type]
    settings = TableSettings(types=stated, cluster=dataset.cluster, person=dataset.person)
    found = clean(RawTable(f'dataset.derive at site "{site}"', table[names]), settings)
    return table.assign(**{name: found[name].set_axis(table.index) for name in names})


def persons_in(table: pd.DataFrame, dataset: Dataset) -> pd.Series | None:
    """The column that says whom the gate counts as one person, in a table as it was read."""
    key = name_key(str(dataset.person or dataset.cluster))
    return next((table[each] for each in table if name_key(each) == key), None)


def eligible(site: str, table: pd.DataFrame, dataset: Dataset, first: np.ndarray, people: np.ndarray) -> pd.DataFrame:
    """`first` has, for each row, the position of the one that decides for it; and `people` those whom it counts.

    A criterion whose cells are missing isn't met.
    """

    def counted(rows: np.ndarray) -> list[float]:
        """One who has several rows is removed with the last of them."""
        distinct = people[rows].sum() if who is None else who[rows].nunique()
        return [float(distinct if dataset.person else people[rows].sum()), float(distinct)]

    kept, who = np.ones(len(table), bool), persons_in(table, dataset)
    left = [counted(kept)]
    for tree in criteria(dataset):
        met = value_of(tree, table, site, "dataset.where")
        if met.dtype.kind != "b":
            raise DataError(
                f'dataset.where: "{tree.sql("duckdb")}" is neither true nor false. Compare it with something.'
            )
        left.append(counted(kept := kept & met.fillna(False).to_numpy(bool)[first]))
        if not kept.any():
            raise DataError(
                f'Nobody at site "{site}" is left after "{tree.sql("duckdb")}" in dataset.where, so its cohort is '
                "empty. Check how the site codes those columns, or leave it out."
            )
    if left[1:]:
        table = table[kept].reset_index(drop=True)
        table.attrs[REMOVED] = (-np.diff(left, axis=0, append=0)).T.tolist()
    return table


def value_of(tree: "exp.Expr", table: pd.DataFrame, site: str, key: str) -> pd.Series:
    known = {name_key(name) for name in table}
    for name in (each for each in columns_of(tree) if name_key(each) not in known):
        raise DataError(f'Site "{site}" has no column "{name}", which {key} reads. Text goes in single quotes.')
    found = evaluated(tree, dict(table.items()), len(table), where := f'At site "{site}", {key}').set_axis(table.index)
    if found.isna().all():
        raise DataError(
            f'{where} has no value in any row: "{tree.sql("duckdb")}". Do its columns hold text, or nothing?'
        )
    return found

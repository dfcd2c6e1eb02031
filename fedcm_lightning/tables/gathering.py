"""A vector that is saved with a column for each of its numbers."""

import re
from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError
from fedcm_lightning.tables.declared import wide_columns
from fedcm_lightning.tables.labels import BLANKS, is_placeholder, listing, name_key
from fedcm_lightning.tables.layout import RawTable, header_names
from fedcm_lightning.tables.settings import TableSettings, as_list


def gathered(
    table: RawTable, settings: TableSettings, taken: Collection[str], allowed: Collection[str] | None = None
) -> RawTable:
    """With a column of arrays for each such vector. The columns that are `taken` for themselves are part of none.

    The numbers are in the order of their columns' names, so that the sites' files needn't be in the same order.
    """
    names, apart = header_names(table, settings), {*map(name_key, taken)}
    for name, declared in wide_columns(settings.types).items():
        if "columns" not in declared.options or name_key(name) in map(name_key, names):
            continue
        patterns = [str(each).casefold() for each in as_list(declared.options["columns"])]
        wild = [each for each in patterns if not {*each}.isdisjoint("*?[")]
        listed = {name_key(each): each for each in patterns if each not in wild}
        matching = [
            at
            for at, each in enumerate(names)
            if name_key(each) in listed
            or each.casefold() in wild
            or any(fnmatchcase(each.casefold(), own) for own in wild)
        ]
        if matching and (absent := listed.keys() - map(name_key, names)):
            raise DataError(
                f'{table.origin} lacks {listing(sorted(map(listed.__getitem__, absent)))}, of the vector "{name}".'
            )
        places = [at for at in matching if name_key(names[at]) not in apart]
        places = [at for at in places if allowed is None or name_key(names[at]) in map(name_key, allowed)]
        places.sort(key=lambda at: name_key(re.sub(r"\d+", lambda digits: digits[0].zfill(9), names[at])))
        if places:
            where = f'{table.origin}: the vector "{name}" gathers the column'
            numbers = np.column_stack([_numbers(table.cells.iloc[:, at], f'{where} "{names[at]}"') for at in places])
            cells = pd.Series([*numbers], table.cells.index, object, name)
            parts = {**table.parts, name_key(name): "\n".join(names[at] for at in places)}
            table = replace(table, cells=pd.concat([table.cells, cells], axis=1), parts=parts)
    return table


def _numbers(cells: pd.Series, where: str) -> np.ndarray:
    if cells.dtype.kind in "fiub":
        return cells.to_numpy(np.float32, na_value=np.nan)
    texts = cells.astype(object).fillna("").astype(str).str.strip()
    numbers = pd.to_numeric(texts.str.replace(",", "."), errors="coerce")
    if any(each.casefold() not in BLANKS and not is_placeholder(each) for each in texts[numbers.isna()].unique()):
        raise DataError(f"{where}, which holds more than numbers. Narrow its `columns` in dataset.types.")
    return numbers.to_numpy(np.float32)

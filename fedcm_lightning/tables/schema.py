"""The columns that all sites agreed on."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.tables.columns import COLUMN_TYPES, ColumnType
from fedcm_lightning.tables.types.discrete import Discrete
from fedcm_lightning.tables.types.image import Image
from fedcm_lightning.tables.types.scores import Score
from fedcm_lightning.tables.visits import as_recorded


class Schema(Mapping[str, ColumnType]):
    """Columns by name, in the order of the encoded array."""

    def __init__(self, columns: Iterable[ColumnType]) -> None:
        self._columns = {column.name: column for column in columns}

    def __getitem__(self, name: str) -> ColumnType:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {column.describe()}" for name, column in self.items())

    @property
    def images(self) -> dict[str, Image]:
        return {name: column for name, column in self.items() if isinstance(column, Image)}

    @property
    def scores(self) -> dict[str, Score]:
        return {name: column for name, column in self.items() if isinstance(column, Score)}

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """`table` as float32 (rows, columns); missing cells and absent columns are NaN."""
        encoded = np.full((len(table), len(self)), np.nan, dtype=np.float32)
        for position, column in enumerate(self.values()):
            if column.source in table:
                encoded[:, position] = column.encode_table(table)
        return encoded

    def admitted(self, table: pd.DataFrame) -> dict[str, pd.Series]:
        """The columns with labels that too few people have, without those. An image's cells are no labels yet."""
        own = {name: table[name] for name, column in self.items() if name in table and not isinstance(column, Image)}
        return {name: kept for name, cells in own.items() if (kept := self[name].admitted(cells)) is not cells}

    def decode(self, encoded: np.ndarray) -> pd.DataFrame:
        """A (rows, columns) array in the user's own labels and units."""
        values = dict(zip(self, np.asarray(encoded).T, strict=True))
        decoded = (self[name].decode_columns(each) for name, each in values.items() if self[name].source == name)
        table = pd.DataFrame({name: cells for each in decoded for name, cells in each.items()}, copy=False)
        return as_recorded(self, values, table)

    def to_dict(self) -> dict[str, Any]:
        """The schema as plain containers, for JSON."""
        return {"columns": [_recast(asdict(column), tuple, list) for column in self.values()]}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Schema":
        """The inverse of `to_dict`."""
        return cls(_class_of(each)(**_recast(each, list, tuple)) for each in saved["columns"])


def _class_of(fields: Mapping[str, Any]) -> type[ColumnType]:
    """A count with few values is agreed as levels."""
    return Discrete if fields["kind"] == "count" and "levels" in fields else COLUMN_TYPES[fields["kind"]]


def _recast(fields: Mapping[str, Any], old: type, new: type) -> dict[str, Any]:
    return {name: new(value) if isinstance(value, old) else value for name, value in fields.items()}

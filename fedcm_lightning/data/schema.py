"""The columns that all sites agreed on."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.data.columns import Column, Discrete, Image, Numeric


class Schema(Mapping[str, Column]):
    """Columns by name, in the order of the encoded array."""

    def __init__(self, columns: Iterable[Column] | Mapping[str, Column]) -> None:
        listed = columns.values() if isinstance(columns, Mapping) else columns
        self._columns = {column.name: column for column in listed}

    def __getitem__(self, name: str) -> Column:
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

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """`table` as float32 (rows, columns); missing cells and absent columns are NaN."""
        encoded = np.full((len(table), len(self)), np.nan, dtype=np.float32)
        for position, (name, column) in enumerate(self.items()):
            if name in table:
                encoded[:, position] = column.encode(table[name])
        return encoded

    def decode(self, encoded: np.ndarray) -> pd.DataFrame:
        """A (rows, columns) array in the user's own labels and units."""
        pairs = zip(self.values(), np.asarray(encoded).T, strict=True)
        return pd.DataFrame({column.name: column.decode(values) for column, values in pairs}, copy=False)

    def to_dict(self) -> dict[str, Any]:
        """The schema as plain containers, for JSON."""
        return {"columns": [_recast(asdict(column), tuple, list) for column in self.values()]}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Schema":
        """The inverse of `to_dict`."""
        return cls(_class_of(each)(**_recast(each, list, tuple)) for each in saved["columns"])


def _class_of(fields: Mapping[str, Any]) -> type[Column]:
    return Image if fields["kind"] == "image" else Discrete if "levels" in fields else Numeric


def _recast(fields: Mapping[str, Any], old: type, new: type) -> dict[str, Any]:
    return {name: new(value) if isinstance(value, old) else value for name, value in fields.items()}

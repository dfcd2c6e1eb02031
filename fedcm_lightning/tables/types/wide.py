"""What vectors, codes and texts have in common. The study reads such a column through its `scores.Score`s."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.tables.columns import ColumnType
from fedcm_lightning.tables.labels import listing


@dataclass(frozen=True)
class Wide(ColumnType):
    """A column of too many dimensions to have a density. It stands in an agreement until its scores are learned."""

    levels = ()

    name: str
    kind: str
    width: int = 0  # of a vector
    parts: str = ""  # the columns that it is gathered from, a line each

    def encode(self, series: pd.Series) -> np.ndarray:
        raise NotImplementedError

    def decode(self, encoded: np.ndarray) -> pd.Series:
        raise NotImplementedError

    def encode_value(self, value: Any) -> float:
        raise NotImplementedError

    def describe(self) -> str:
        gathered = f": {listing(self.parts.splitlines(), most=20)}" * bool(self.parts)
        return f"{self.kind} ({self.width:,} numbers{gathered})" if self.width else self.kind

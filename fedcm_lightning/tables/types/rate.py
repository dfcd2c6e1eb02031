"""Events in person-time. A cell is its count over its exposure, and its row weighs as much as that exposure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.tables.columns import ColumnType, Declared, Extents, Parts
from fedcm_lightning.tables.types.numeric import Numeric


@dataclass(frozen=True)
class Rate(Numeric):
    declared_as = {"rate": ("exposure",)}  # noqa: RUF012

    exposure: str = ""

    @classmethod
    def declare(cls, kind: str, options: Mapping[str, Any], where: str) -> Declared:
        if options.keys() != {"exposure"}:
            raise ConfigError(f"{where}: a rate names its person-time alone, as in {{type: count, exposure: years}}.")
        return Declared("rate", low=0.0, options=options)

    @classmethod
    def agree(cls, name: str, parts: Parts, declared: Declared) -> ColumnType:
        if not isinstance(found := super().agree(name, parts, replace(declared, type="positive")), Numeric):
            raise DataError(f'"{name}" has the same rate in every row. Check its counts.')
        return replace(cls(**vars(found)), kind="rate", exposure=str(declared.options["exposure"]))

    def flags(self, parts: Parts, alpha: float) -> Iterator[str]:
        """Its zeros, heaps and tails come from the person-time, and say nothing about its coding."""
        return iter(())

    def ambiguities(self, parts: Parts, sites: Extents, alpha: float) -> Iterator[str]:
        return iter(())

    def describe(self) -> str:
        return f"rate (for each unit of {self.exposure})"


def person_time(site: str, cells: pd.Series, events: pd.DataFrame) -> pd.Series:
    time = cells / pd.Timedelta(days=1) if cells.dtype.kind == "m" else pd.to_numeric(cells, errors="coerce")
    if (bad := ~(np.isfinite(time) & (time >= 0)) | ((time == 0) & (events > 0).any(axis=1))).any():
        raise DataError(
            f'The person-time in "{cells.name}" must be a number from 0 up, and above 0 where there are events. At '
            f'site "{site}", {bad.sum():,} rows break that.'
        )
    return time.astype(float)

"""Reading a site's table under a budget: each cell by itself, and none can make the reading fail.

A refusal would answer a question for free. A study that declares `high: 96` and one that declares `high: 97` would
tell the oldest patient's age.
"""

from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import PolicyError
from fedcm_lightning.findings import Finding
from fedcm_lightning.tables import ColumnType, Discrete, Numeric, Schema, TableSettings
from fedcm_lightning.tables.cells import Cells
from fedcm_lightning.tables.columns import Declared
from fedcm_lightning.tables.declared import Types, declared_type
from fedcm_lightning.tables.design import composites
from fedcm_lightning.tables.labels import as_level, level_key
from fedcm_lightning.tables.layout import RawTable
from fedcm_lightning.tables.numerals import read_numbers
from fedcm_lightning.tables.summary import ColumnSummary
from fedcm_lightning.tables.types.survival import Survival, censoring

CLIPPED = "clipped"  # in a table's `attrs`: how many cells of each column were
_NARROWEST = 1e-6  # standard deviation, as a share of the declared range


def conform(table: RawTable, settings: TableSettings) -> tuple[pd.DataFrame, list[Finding]]:
    """The table with its numbers clipped to the declared ranges and other misfits missing, and what was changed."""
    columns, notes, outside = {}, [], {}
    mark = settings.decimal or ("," if table.separator == ";" else ".")
    for name, saved in table.cells.items():
        cells = Cells(str(name), saved.astype(float) if saved.dtype == np.float32 else saved, table.origin, settings)
        numbers, ambiguous = _numbers(cells.values, mark, stated=bool(settings.decimal))
        numbers = numbers * settings.factor(cells.name)
        if (declared := cells.declared).discrete:
            values, clipped = _levels(cells.values, numbers, declared), np.zeros(len(numbers), bool)
        else:
            values = np.clip(numbers.round() if declared.type == "count" else numbers, declared.low, declared.high)
            clipped = (values != numbers) & ~np.isnan(numbers)
        columns[name] = pd.Series(values[cells.codes]).infer_objects()
        outside[name] = int(cells.counts[clipped].sum())
        changes = {
            "lie outside its declared type, and are moved to its nearest value": clipped,
            "don't fit its declared type, and are taken as missing": cells.is_present & pd.isna(values),
            f'are read with "{mark}" as the decimal mark, which dataset.decimal can change': ambiguous,
        }
        counts = {change: cells.counts[which].sum() for change, which in changes.items()}
        notes += [
            Finding("reading", f"{cells.where}: {count:,} cells {change}.", [cells.name], public="")
            for change, count in counts.items()
            if count
        ]
    (conformed := pd.DataFrame(columns)).attrs[CLIPPED] = outside
    return conformed, notes


def part_types(types: Types) -> Types:
    """Of the columns behind each survival time, such that no row that conforms to them can be refused."""
    parts: dict[str, Any] = {}
    for each in (each.options for each in composites(types).values()):
        parts[str(each["time"])] = {"type": "bounded", "low": 0}
        others = parts.get(str(each["event"]), {}).get("levels", ())  # of another type that reads the same column
        levels = {level_key(level): as_level(level) for level in (*others, *censoring(each), *each["causes"])}
        parts[str(each["event"])] = {"type": "categorical", "levels": [*levels.values()]}
    return {**(types or {}), **parts} if parts else types


def declared_column(name: str, types: Types) -> ColumnType:
    """As far as it is known without any row. A number is left as it is."""
    if (declared := declared_type(name, types)).discrete:
        return Discrete(name, "categorical", declared.levels or (0, 1), None)
    if declared.numeric:
        return Numeric(name, "continuous", 0.0, 1.0, declared.low, declared.high, False, False)
    return Survival.agree(name, {"": ColumnSummary(1, type=declared.type)}, declared)


def require_declared(schema: Schema, types: Types) -> None:
    """With any other schema than the declared one, whether a row can be encoded would depend on what it holds."""
    for name, column in schema.items():
        declared = declared_type(name, types)
        if declared.discrete:
            fits = isinstance(column, Discrete) and None not in map(column.index, declared.levels or (0, 1))
        elif not declared.numeric:
            fits = column == declared_column(name, types)
        else:
            low, high = declared.low or 0.0, declared.high or 0.0
            fits = (
                isinstance(column, Numeric) and low <= column.mean <= high and column.std >= _NARROWEST * (high - low)
            )
        if not fits:
            raise PolicyError(f'the schema of "{name}" isn\'t the one that the study declared')


def _numbers(values: np.ndarray, mark: str, stated: bool) -> tuple[np.ndarray, np.ndarray]:
    """Unless the decimal mark is `stated`, a cell that only the other one can read is read by that."""
    read = read_numbers(values)
    numbers, other = (read.point, read.comma) if mark == "." else (read.comma, read.point)
    ambiguous = ((numbers < other) | (numbers > other)) & (not stated)
    if mark == ".":
        ambiguous &= np.array(["," in str(each) for each in values])
    numbers = numbers if stated else np.where(np.isnan(numbers), other, numbers)
    return np.where(np.isfinite(numbers) & (read.limits == ""), numbers, np.nan), ambiguous


def _levels(values: np.ndarray, numbers: np.ndarray, declared: Declared) -> np.ndarray:
    column = Discrete("", "categorical", declared.levels or (0, 1), None)

    def level(value: object, number: float) -> object:
        indices = (column.index(each) for each in (value, number) if not pd.isna(each))
        return next((column.levels[index] for index in indices if index is not None), np.nan)

    return np.array([*map(level, values, numbers)], dtype=object)

"""One table in, from any frame or file, and one table out."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.tables.cleaning import clean
from fedcm_lightning.tables.gathering import gathered
from fedcm_lightning.tables.labels import level_key
from fedcm_lightning.tables.layout import from_frame, read_table, select
from fedcm_lightning.tables.readers.frames import PARQUET
from fedcm_lightning.tables.settings import TableSettings

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def as_frame(
    table: object, columns: Sequence[str] | None = None, name: str = "The table", types: dict[str, Any] | None = None
) -> pd.DataFrame:
    """A user's table as pandas, cleaned as a site's is. A DataFrame keeps its index, and is left unchanged.

    Args:
        table: A frame of pandas, polars or Arrow, or the path of a file in any format that a site's can have.
        columns: Those to keep, under these spellings; one that the table lacks is left out. None keeps all.
        name: What messages call a frame.
        types: As `dataset.types`.

    >>> as_frame(pd.DataFrame({"Age": ["61", "?"], "id": [7, 8]}, index=["a", "b"]), ["age", "sex"])
        age
    a  61.0
    b   NaN
    """
    settings = TableSettings(types=types)
    if isinstance(table, str | os.PathLike):
        raw = read_table(Path(table).expanduser(), settings, columns)
        index = pd.RangeIndex(len(raw.cells))
    else:
        raw = from_frame(table, name)
        index = raw.cells.index
    return clean(select(gathered(raw, settings, columns or ()), settings, columns), settings).set_axis(index)


def write_table(frame: pd.DataFrame, path: str | Path) -> None:
    """Write CSV, TSV or Parquet, by suffix. In text, a label that a spreadsheet would run gets a leading apostrophe."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", *PARQUET):
        raise ConfigError(f"{path.name}: a table is written as .csv, .tsv or .parquet.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix in PARQUET:
            frame.to_parquet(path, index=False)
        else:
            inert = frame.apply(lambda cells: cells if pd.api.types.is_numeric_dtype(cells) else cells.map(_as_text))
            inert.rename(columns=_as_text).to_csv(path, index=False, sep="\t" if suffix == ".tsv" else ",")
    except OSError as error:
        raise ConfigError(f"{path} can't be written: {error.strerror or error}.") from error


def _as_text(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and isinstance(level_key(cell), str)
    return f"'{cell}" if is_formula else cell

"""Tables that bring their own header and types: the frames of other libraries, and Parquet and Arrow files."""

from pathlib import Path
from typing import Any

import pandas as pd

from fedcm_lightning.errors import DataError
from fedcm_lightning.tables.limits import enforce_size

PARQUET = (".parquet", ".pq")
ARROW = (".feather", ".arrow")


def as_narwhals(table: Any) -> Any:
    """A frame of polars, Arrow or any other library that narwhals knows; None if `table` is none."""
    import narwhals

    frame = narwhals.from_native(table, pass_through=True)
    if isinstance(frame, narwhals.DataFrame | narwhals.LazyFrame):
        return frame
    is_batch = hasattr(table, "__arrow_c_stream__") and hasattr(getattr(table, "schema", None), "names")
    return narwhals.from_arrow(table, backend="pyarrow") if is_batch else None


def to_pandas(table: object, origin: str) -> pd.DataFrame:
    """A frame of any library. A lazy one is computed."""
    if isinstance(table, pd.DataFrame):
        return table
    if (frame := as_narwhals(table)) is None:
        raise DataError(f"{origin} is a {type(table).__name__}, not a pandas DataFrame or a polars or Arrow table.")
    frame = frame.collect() if hasattr(frame, "collect") else frame
    enforce_size(origin, *frame.shape)
    return frame.to_pandas()


def read_arrow(path: Path) -> pd.DataFrame:
    """The table in a Parquet or Feather file, or in a folder of Parquet parts."""
    from pyarrow import ArrowException, parquet

    is_parquet = path.suffix.lower() in PARQUET
    try:
        if not is_parquet:
            return pd.read_feather(path)
        parts = parquet.ParquetDataset(path)
        enforce_size(path.name, sum(each.count_rows() for each in parts.fragments), len(parts.schema))
        return pd.read_parquet(path)
    except (ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path.name} can't be read as {'Parquet' if is_parquet else 'Arrow'}: {error}") from error

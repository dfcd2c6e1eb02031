"""Text files as grids of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.tables.limits import enforce_size
from fedcm_lightning.tables.readers.compressed import read_bytes, unpacked
from fedcm_lightning.tables.settings import TableSettings

HEAD_ROWS = 100  # the separator and the header are looked for in this many rows

_SEPARATORS = "\t;|,"  # the comma comes last, so that it loses a tie with what separates decimal commas
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def read_delimited(path: Path, settings: TableSettings) -> tuple[pd.DataFrame, pd.Series, str]:
    """A text file's cells and how many each row has, both indexed by row number, and its separator."""
    text = _decode(path, settings.encoding)
    enforce_size(path.name, rows=text.count("\n") - 1)
    separator = _given_separator(settings.separator) or _find_separator(text, path)
    if separator == " ":
        text = re.sub(r"(?m)^ +| +$", "", text)
    widths = _widths(text, separator, path.name)
    if not widths.any():
        return pd.DataFrame(), widths, separator
    enforce_size(path.name, columns=widths.max())
    try:
        grid = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=separator,
            names=range(widths.max()),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise DataError(f"{path.name} can't be read as a table: {error}") from error
    return grid.set_axis(grid.index + 1), widths, separator


def _decode(path: Path, encoding: str) -> str:
    advice = "Save it as UTF-8, or name its encoding, such as dataset.encoding=cp1252 or utf-16."
    try:
        text = io.TextIOWrapper(io.BytesIO(read_bytes(path)), encoding).read()
    except UnicodeError as error:
        raise DataError(f"{path.name} is not {encoding.removesuffix('-sig')} text ({error}). {advice}") from error
    except LookupError as error:
        raise ConfigError(f'dataset.encoding: "{encoding}" is no text encoding.') from error
    if "\0" in text:
        raise DataError(f"{path.name} holds null characters, so it is not {encoding} text. {advice}")
    return text


def _given_separator(given: str | None) -> str | None:
    separator = _SEPARATOR_NAMES.get(str(given), given)
    if separator is not None and (len(str(separator).encode()) != 1 or separator in '"\r\n'):
        raise ConfigError(f'dataset.separator must be one character, "tab" or "space", not {given!r}.')
    return separator


def _records(text: str, separator: str) -> Iterator[list[str]]:
    lines = (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_separator(text: str, path: Path) -> str:
    """The separator that cuts the most rows into the same number of cells."""

    def regular_rows(separator: str) -> int:
        try:
            widths = Counter(len(row) for row in islice(_records(text, separator), HEAD_ROWS) if row)
        except csv.Error:
            return 0
        return next((rows for width, rows in widths.most_common(1) if width > 1), 0)

    best = max(_SEPARATORS, key=regular_rows)
    if regular_rows(best):
        return best
    return " " if unpacked(path).suffix.lower() not in (".csv", ".tsv") and regular_rows(" ") else ","


def _widths(text: str, separator: str, name: str) -> pd.Series:
    """The number of cells in each row, which pandas hides by padding short rows."""
    widths: list[int] = []
    try:
        widths.extend(map(len, _records(text, separator)))
    except csv.Error as error:
        raise DataError(f"{name}, row {len(widths) + 1}: {error}. Look for a quote that is never closed.") from error
    return pd.Series(widths, index=np.arange(len(widths)) + 1, dtype=int)

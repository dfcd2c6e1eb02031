"""Finding the table in a file: its header, its rows and the columns that the study needs."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.tables.declared import entry_for
from fedcm_lightning.tables.labels import as_level, level_key, listing, name_key, tidy
from fedcm_lightning.tables.limits import enforce_size
from fedcm_lightning.tables.readers.compressed import TEXT
from fedcm_lightning.tables.readers.databases import DUCKDB, read_database
from fedcm_lightning.tables.readers.delimited import HEAD_ROWS, read_delimited
from fedcm_lightning.tables.readers.frames import ARROW, PARQUET, read_arrow, to_pandas
from fedcm_lightning.tables.readers.statistical import STATISTICAL, ValueLabels, read_statistical
from fedcm_lightning.tables.readers.workbooks import WORKBOOKS, Sheet, read_workbook
from fedcm_lightning.tables.settings import TableSettings, as_list

SUFFIXES = (*TEXT, *WORKBOOKS, *PARQUET, *ARROW, *STATISTICAL, *DUCKDB)

_RULER = " \t\n-=\N{NO-BREAK SPACE}\N{EN DASH}\N{EM DASH}\N{IDEOGRAPHIC SPACE}"
_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average)\W*", re.IGNORECASE)
_NO_HEADER = "If it has no header, list the columns in dataset.names; if the header is lower, set dataset.header_row."


@dataclass(frozen=True)
class RawTable:
    """Cells as they were saved, under their header. The index holds the row numbers that the user sees."""

    origin: str
    cells: pd.DataFrame
    separator: str | None = None
    folder: Path = Path()  # that the paths of pictures start from
    labels: Mapping[str, ValueLabels] = field(default_factory=dict)  # by column
    parts: Mapping[str, str] = field(default_factory=dict)  # the columns of each gathered vector, a line each


def read_table(path: Path, settings: TableSettings, wanted: Sequence[str] | None) -> RawTable:
    """The table in a file, without what lies above its header and without empty rows."""
    if (suffix := path.suffix.lower()) in DUCKDB:
        return replace(from_frame(read_database(str(path), settings.query), path.name), folder=path.parent)
    if settings.query:
        raise ConfigError(f"dataset.query is for a database, and {path.name} is a table. Unset it for that site.")
    if suffix in (*PARQUET, *ARROW, *STATISTICAL):
        frame, labels = read_statistical(path, settings) if suffix in STATISTICAL else (read_arrow(path), {})
        unnamed = isinstance(frame.index, pd.RangeIndex) and frame.index.name is None
        numbered = frame.set_axis(frame.index + 1) if unnamed else frame
        return replace(from_frame(numbered, path.name), folder=path.parent, labels=labels)
    sheet, widths, separator = None, None, None
    if suffix in WORKBOOKS:
        sheet = _find_sheet(read_workbook(path, settings.sheet), settings, wanted, path.name)
        grid = sheet.unmerged(across=False)[~_all_blank(sheet.cells)]  # a title stays narrower than the header
    else:
        grid, widths, separator = read_delimited(path, settings)
        grid = grid[~_all_blank(grid)]
    if grid.empty:
        raise DataError(f"{path.name} is empty. Remove it, or export it again.")
    if sheet is not None and sheet.merged and settings.header_row is None and settings.names is None:
        top = _find_header(grid.head(HEAD_ROWS), settings, wanted, path.name)
        settings = replace(settings, header_row=int(grid.loc[: sheet.foot_of(top)].index[-1]))
    header, body = _split_header(grid, settings, wanted, path.name)
    _require_no_footer(body, path.name)
    if sheet is not None:
        body = sheet.unmerged(across=True).loc[body.index]
    if widths is not None:
        _require_aligned(header, body, widths, path.name)
    return RawTable(path.name, body.set_axis(header, axis="columns"), separator, path.parent)


def from_frame(table: object, origin: str) -> RawTable:
    """A frame of any library as a table; named index levels count as columns."""
    frame = to_pandas(table, origin)
    enforce_size(origin, *frame.shape)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return RawTable(origin, frame.reset_index(level=levels).set_axis(frame.index) if levels else frame)


def header_names(table: RawTable, settings: TableSettings) -> list[str]:
    """The table's column names after `dataset.rename`."""
    return [_renamed(name, settings) for name in table.cells.columns]


def select(table: RawTable, settings: TableSettings, wanted: Sequence[str] | None) -> RawTable:
    """The columns of `wanted` that the table has, under that spelling; all named columns if `wanted` is None."""
    names = header_names(table, settings)
    if wanted is None:
        excluded = {"", *map(name_key, as_list(settings.exclude))}
        wanted = [name for name in names if name_key(name) not in excluded and not name.startswith("Unnamed: ")]
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    claimed = {tidy(name) for name in wanted}
    for position, name in enumerate(names):
        exact.setdefault(name, []).append(position)
        if name not in claimed:
            loose.setdefault(name_key(name), []).append(position)
    alike = Counter(name_key(name) for name in set(wanted) if tidy(name) not in exact)
    found = {}
    for name in wanted:
        positions = exact.get(tidy(name)) or loose.get(name_key(name), [])
        if len(positions) > 1:
            raise DataError(
                f'{table.origin} has "{name}" more than once, as columns {listing(each + 1 for each in positions)}. '
                "Remove or rename all but one."
            )
        if positions and tidy(name) not in exact and alike[name_key(name)] > 1:
            raise DataError(f'{table.origin}: "{names[positions[0]]}" fits several variables. Use dataset.rename.')
        if positions:
            found[name] = positions[0]
    cells = table.cells.iloc[:, list(found.values())]
    labels = {new: table.labels[old] for new, old in zip(found, cells, strict=True) if old in table.labels}
    return replace(table, cells=cells.set_axis(list(found), axis="columns"), labels=labels)


def _renamed(name: object, settings: TableSettings) -> str:
    new = entry_for(str(name), settings.rename)
    return tidy(str(name if new is None else new))


def _all_blank(grid: pd.DataFrame) -> np.ndarray:
    """Which rows hold nothing but spaces and dashes."""
    rows = np.arange(len(grid))
    for _, cells in grid.items():
        rows = rows[[not str(cell).strip(_RULER) for cell in cells.to_numpy()[rows]]]
        if not len(rows):
            break
    return np.isin(np.arange(len(grid)), rows)


def _matches(grid: pd.DataFrame, settings: TableSettings, wanted: Sequence[str] | None) -> np.ndarray:
    """How many of the wanted names each of the first rows holds."""
    keys = set(map(name_key, wanted or ()))
    rows = grid.head(HEAD_ROWS).to_numpy()
    return np.array([len(keys & {name_key(_renamed(as_level(cell), settings)) for cell in row}) for row in rows])


def _find_sheet(
    sheets: Mapping[str, Sheet], settings: TableSettings, wanted: Sequence[str] | None, origin: str
) -> Sheet:
    """The only sheet with data or, among several, the only one with a header of wanted names."""
    scores = {name: _matches(each.cells, settings, wanted).max() for name, each in sheets.items() if each.cells.size}
    # A codebook has one name a row. Two sheets with several each may be two parts of the table.
    best = [name for name, score in scores.items() if score >= min(2, max(scores.values()))]
    if len(best) > 1:
        raise DataError(f"{origin} has data on the sheets {listing(best)}. Choose one with dataset.sheet.")
    return sheets[best[0]] if best else Sheet(pd.DataFrame(), [])


def _split_header(
    grid: pd.DataFrame, settings: TableSettings, wanted: Sequence[str] | None, origin: str
) -> tuple[list[str], pd.DataFrame]:
    """One name per column of the grid, and the rows below the header."""
    row = settings.header_row
    if row is not None and row not in grid.index:
        raise DataError(f"{origin} has nothing in row {row}, which dataset.header_row names.")
    if settings.names is not None:
        header = [str(name) for name in as_list(settings.names)]
        if len(header) > grid.shape[1] or not _all_blank(grid.iloc[:, len(header) :].head(1)).all():
            raise DataError(f"{origin} has {grid.shape[1]} columns, but dataset.names lists {len(header)}.")
        header += [""] * (grid.shape[1] - len(header))
        body = grid.loc[(row or 0) + 1 :]
    else:
        row = row or _find_header(grid.head(HEAD_ROWS), settings, wanted, origin)
        header = [str(as_level(cell)) for cell in grid.loc[row]]
        body = grid.loc[row + 1 :]
    return header, _without_repeats(body, header)


def _find_header(head: pd.DataFrame, settings: TableSettings, wanted: Sequence[str] | None, origin: str) -> int:
    """The first row with the most wanted names or, failing that, the first that is as wide as the table."""
    cells = np.array([[str(as_level(cell)) for cell in row] for row in head.to_numpy()], dtype=object)
    filled = cells != ""
    filled = filled[:, filled.any(axis=0)]
    width = filled.sum(axis=1)
    matches = _matches(head, settings, wanted)
    # An index column has no name.
    wide = (width + ~filled[:, 0] >= np.quantile(width, 0.75, method="lower")) & (width >= min(2, width.max() - 1))
    first_wide = int(wide.argmax())
    if matches.max() > 1 or (matches.any() and matches[: first_wide + 1].any()):
        return int(head.index[np.argmax(2 * matches + wide)])
    names = [level_key(cell) for cell in cells[first_wide] if cell]
    numbers = [name for name in names if isinstance(name, float)]
    if 2 * len(numbers) > len(names) and not (np.diff(numbers) == 1).all():
        raise DataError(f"{origin}, row {head.index[first_wide]} holds numbers, not column names. {_NO_HEADER}")
    return int(head.index[first_wide])


def _without_repeats(body: pd.DataFrame, header: Sequence[str]) -> pd.DataFrame:
    """The rows that are not the header again, as in files that were joined end to end."""
    rows = np.arange(len(body))
    for name, (_, cells) in zip(header, body.items(), strict=True):
        values = cells.iloc[rows]
        spellings = [each for each in values.unique() if str(each).strip().casefold() == name.casefold()]
        rows = rows[values.isin(spellings).to_numpy()]
        if not len(rows):
            return body
    named_by_numbers = all(isinstance(level_key(name), float) for name in header if name)
    return body if named_by_numbers else body.drop(index=body.index[rows])


def _require_no_footer(body: pd.DataFrame, origin: str) -> None:
    """Refuse a last row of totals, or a note set off below the table: either would count as a person."""
    if len(body) < 2:
        return
    filled = [(position, cell) for position, cell in enumerate(body.iloc[-1]) if str(cell).strip()]
    position, first = filled[0]
    set_off = len(filled) == 1 < body.shape[1] and body.index[-1] > body.index[-2] + 1
    suspect = (set_off or _TOTAL.fullmatch(str(first).strip())) and isinstance(level_key(first), str)
    if suspect and (body.iloc[:, position] == first).sum() == 1:
        raise DataError(f'{origin}, row {body.index[-1]} ("{first}") looks like a total or a note. Remove it.')


def _require_aligned(header: Sequence[str], body: pd.DataFrame, widths: pd.Series, origin: str) -> None:
    """Refuse a row with more or fewer cells than the header, since its values may lie under the wrong names."""
    named = max((position + 1 for position, name in enumerate(header) if name), default=0)
    above = widths.loc[: body.index[0] - 1] if len(body) else widths
    header_width = next((width for width in reversed(above.tolist()) if width >= named), named)
    widths = widths.loc[body.index]
    long = ~_all_blank(body.iloc[:, header_width:]) | (widths > max(header_width, widths.median()))
    for wrong, advice in (
        (long, "Quote cells that hold the separator, or set dataset.separator."),
        (widths < named, "Give each row a cell for every column, and remove notes below the table."),
    ):
        if wrong.any():
            row = body.index[np.argmax(wrong)]
            raise DataError(f"{origin}, row {row} doesn't have {named} cells but {widths[row]}. {advice}")

"""Spreadsheets as grids of cells. calamine reads the values; the file's XML tells what it leaves out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError, closest
from fedcm_lightning.tables.labels import listing
from fedcm_lightning.tables.limits import enforce_size

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
UNCOMPUTED = object()  # stands for a formula that has no value yet

Cell = tuple[int, int]  # row and column, from 0
Range = tuple[Cell, Cell]  # both corners are in it

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"


@dataclass(frozen=True)
class Sheet:
    """`cells` is indexed by row number. A merged range has its value in its first cell alone."""

    cells: pd.DataFrame
    merged: list[Range]

    def foot_of(self, row: int) -> int:
        """The number of the last row that is merged with this one."""
        return max((bottom + 1 for (top, _), (bottom, _) in self.merged if top < row <= bottom), default=row)

    def unmerged(self, across: bool) -> pd.DataFrame:
        """With the value in every row of its range and, if `across`, in every column."""
        if not self.merged:
            return self.cells
        grid = self.cells.to_numpy(copy=True)
        for (top, left), (bottom, right) in self.merged:
            if top < grid.shape[0] and left < grid.shape[1]:
                grid[top : bottom + 1, left : (right if across else left) + 1] = grid[top, left]
        return pd.DataFrame(grid, self.cells.index, dtype=object)


def read_workbook(path: Path, sheet: int | str | None) -> dict[str, Sheet]:
    """The chosen sheet, or every sheet."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = [each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
            sheets = {}
            for name in names if sheet is None else [_chosen(sheet, names, path)]:
                read, known = _with_merged(book, name)
                enforce_size(path.name, *read.end or ())
                formulas, merged = _left_out(path, name)
                grid = _grid(read.to_python(skip_empty_area=False), formulas, path)
                sheets[name] = Sheet(grid, known or merged)
            return sheets
    except (CalamineError, OSError, ValueError, LookupError, BadZipFile, ElementTree.ParseError) as error:
        raise DataError(f"{path.name} can't be read as a workbook: {error}. Save it again as .xlsx or CSV.") from error


def _with_merged(book: Any, name: str) -> tuple[Any, list[Range] | None]:
    """calamine's sheet, and its merged ranges if calamine can read them in this format."""
    from python_calamine import MergedCellsNotSupported

    try:
        return (read := book.get_sheet_by_name(name, load_merged_cells=True)), read.merged_cell_ranges
    except MergedCellsNotSupported:
        return book.get_sheet_by_name(name, load_merged_cells=False), None


def _chosen(sheet: int | str, names: list[str], path: Path) -> str:
    numbered = {str(number): name for number, name in enumerate(names, start=1)}
    if (name := str(sheet) if str(sheet) in names else numbered.get(str(sheet))) is None:
        raise DataError(f'{path.name} has no sheet "{sheet}"{closest(sheet, names)}, only {listing(names)}.')
    return name


def _grid(rows: list[list], formulas: list[Cell], path: Path) -> pd.DataFrame:
    values = np.array(rows or [[]], dtype=object)
    shape = np.max([values.shape, *((row + 1, column + 1) for row, column in formulas)], axis=0)
    enforce_size(path.name, *shape)
    grid = np.full(shape, "", dtype=object)
    grid[: values.shape[0], : values.shape[1]] = values
    for cell in formulas:
        grid[cell] = UNCOMPUTED
    return pd.DataFrame(grid, np.arange(len(grid)) + 1, dtype=object)


def _left_out(path: Path, sheet: str) -> tuple[list[Cell], list[Range]]:
    """The formulas that were never computed and, in OpenDocument, the merged ranges."""
    if not is_zipfile(path):
        return [], []
    with ZipFile(path) as archive:
        if "content.xml" in archive.namelist():
            return _in_open_document(archive, sheet)
        return _in_excel(archive, sheet) if "xl/workbook.xml" in archive.namelist() else [], []


def _in_excel(archive: ZipFile, sheet: str) -> list[Cell]:
    """A library that writes a formula gives it no value, or gives each 0 and asks Excel to compute them on loading."""
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    entry = {each.get("name"): each for each in book.iterfind(".//{*}sheet")}[sheet]
    links = {each.get("Id"): each for each in ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))}
    target = links[{key.rpartition("}")[2]: value for key, value in entry.items()}["id"]].attrib["Target"]
    part = target[1:] if target.startswith("/") else f"xl/{target}"
    if not re.search(rb"[<:]f[ >/]", archive.read(part)):
        return []
    values = dict(_formulas(archive, part))
    stale = any(each.get("fullCalcOnLoad") in ("1", "true") for each in book.iterfind("{*}calcPr"))
    zeros = stale and set(values.values()) <= {"0", None}
    return [cell for cell, value in values.items() if zeros or value is None]


def _formulas(archive: ZipFile, part: str) -> Iterator[tuple[Cell, str | None]]:
    row = 0
    for _, line in ElementTree.iterparse(archive.open(part)):
        if line.tag.endswith("}row"):
            row = int(line.get("r", row + 1))
            for position, cell in enumerate(line):
                if cell.find("{*}f") is not None:
                    letters = cell.get("r", "").rstrip("0123456789")[::-1]
                    column = sum((ord(each) - 64) * 26**place for place, each in enumerate(letters)) or position + 1
                    yield (row - 1, column - 1), cell.findtext("{*}v") or ("" if cell.get("t") == "str" else None)
            line.clear()


def _in_open_document(archive: ZipFile, sheet: str) -> tuple[list[Cell], list[Range]]:
    """pandas 2 writes spans of no columns and of too many rows, so a span ends above the next value of its column."""
    formulas, row, name = [], 0, None
    merged: list[Range] = []
    last: dict[int, int] = {}  # each column's latest range, as its place in `merged`
    for event, line in ElementTree.iterparse(archive.open("content.xml"), ("start", "end")):
        if event == "start" and line.tag == f"{_TABLE}table":
            name = line.get(f"{_TABLE}name")
        elif event == "end" and line.tag == f"{_TABLE}table-row" and name == sheet:
            column = 0
            for cell in line:
                if column in last and cell.tag == f"{_TABLE}table-cell" and cell.get(_VALUE_TYPE):
                    first, (bottom, right) = merged[index := last.pop(column)]
                    merged[index] = first, (min(bottom, row - 1), right)
                down, across = (int(cell.get(f"{_TABLE}number-{way}-spanned", 1)) - 1 for way in ("rows", "columns"))
                if down > 0 or across > 0:
                    last[column] = len(merged)
                    merged.append(((row, column), (row + max(down, 0), column + max(across, 0))))
                if cell.get(f"{_TABLE}formula") and cell.get(_VALUE_TYPE) is None and not len(cell):
                    formulas.append((row, column))
                column += int(cell.get(f"{_TABLE}number-columns-repeated", 1))
            row += int(line.get(f"{_TABLE}number-rows-repeated", 1))
            line.clear()
    return formulas, merged

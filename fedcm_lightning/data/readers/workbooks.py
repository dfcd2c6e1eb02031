"""Spreadsheets as grids of cells."""

from pathlib import Path

import pandas as pd

from fedcm_lightning.data.labels import listing
from fedcm_lightning.errors import DataError, closest

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
UNCOMPUTED = object()  # stands for a formula that has no value yet


def read_workbook(path: Path, sheet: int | str | None) -> dict[str, pd.DataFrame]:
    """The cells of the chosen sheet, or of every sheet, indexed by row number."""
    from python_calamine import CalamineError

    try:
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    except (CalamineError, OSError, ValueError) as error:
        raise DataError(f"{path.name} can't be read as a workbook: {error}. Save it again as .xlsx or CSV.") from error
    names = list(sheets)
    if sheet is not None:
        numbered = {str(number): name for number, name in enumerate(names, start=1)}
        name = str(sheet) if str(sheet) in sheets else numbered.get(str(sheet))
        if name is None:
            raise DataError(f'{path.name} has no sheet "{sheet}"{closest(sheet, names)}, only {listing(names)}.')
        names = [name]
    return {name: sheets[name].set_axis(sheets[name].index + 1) for name in names}

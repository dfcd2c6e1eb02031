"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5 or 1 234,5."""

import re
from typing import Any

import numpy as np

from fedcm_lightning.data.labels import FULL_WIDTH

_ASCII = FULL_WIDTH | {ord("\N{MINUS SIGN}"): ord("-"), ord("\N{RIGHT SINGLE QUOTATION MARK}"): ord("'")}
_CURRENCY = re.compile(r"^([+-]?)[$€£¥] ?| ?[$€£¥]$")
# Nearly every numeral: digits with one mark at most, which can't be a thousands separator.
_SIMPLE = re.compile(r"-?(?![1-9][0-9]{0,2}[.,][0-9]{3}$)[0-9]+(?:([.,])[0-9]+)?")


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}([{group} '][0-9]{{3}})+"
    return re.compile(rf"[+-]?((({whole})([{decimal}][0-9]*)?|[{decimal}][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)", re.I)


_STYLES = (
    (_pattern(".", ","), str.maketrans("", "", ", '")),
    (_pattern(",", "."), str.maketrans(",", ".", ". '")),
)


def read_numbers(cells: np.ndarray) -> dict[str, np.ndarray]:
    """The number in each cell under either decimal mark; NaN where there is none.

    >>> readings = read_numbers(np.array(["1.234,5", "1.5", "1,234", "two", 3], dtype=object))
    >>> readings["."].tolist(), readings[","].tolist()
    ([nan, 1.5, 1234.0, nan, 3.0], [1234.5, nan, 1.234, nan, 3.0])
    """
    point, comma = np.fromiter(map(_read, cells), dtype=np.dtype((np.float64, 2)), count=len(cells)).T
    return {".": point, ",": comma}


def _read(cell: Any) -> tuple[float, ...]:
    if not isinstance(cell, str):
        return (np.nan, np.nan) if cell is None else (cell, cell)
    if simple := _SIMPLE.fullmatch(cell):
        number, mark = float(cell.replace(",", ".")), simple[1]
        return np.nan if mark == "," else number, np.nan if mark == "." else number
    text = _CURRENCY.sub(r"\1", cell.translate(_ASCII))
    return tuple(float(text.translate(plain)) if pattern.fullmatch(text) else np.nan for pattern, plain in _STYLES)

"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5 or 1 234,5."""

import re

import numpy as np

_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_CURRENCY = re.compile(r"^([+-]?)[$€£¥] ?| ?[$€£¥]$")
_PLAIN = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}([{group} '][0-9]{{3}})+"
    return re.compile(rf"[+-]?((({whole})([{decimal}][0-9]*)?|[{decimal}][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)", re.I)


_STYLES = {
    ".": (_pattern(".", ","), str.maketrans("", "", ", '")),
    ",": (_pattern(",", "."), str.maketrans(",", ".", ". '")),
}


def read_numbers(cells: np.ndarray, decimal: str) -> np.ndarray:
    """The number in each cell, given the decimal mark; NaN where there is none.

    >>> read_numbers(np.array(["1.234,5", "1.5", "two", 3], dtype=object), ",").tolist()
    [1234.5, nan, nan, 3.0]
    """
    return np.array([_read(cell, decimal) if isinstance(cell, str) else cell for cell in cells], dtype=np.float64)


def _read(text: str, decimal: str) -> float:
    if decimal == "." and _PLAIN.fullmatch(text):
        return float(text)
    pattern, plain = _STYLES[decimal]
    text = _CURRENCY.sub(r"\1", text.translate(_SIGNS))
    return float(text.translate(plain)) if pattern.fullmatch(text) else np.nan

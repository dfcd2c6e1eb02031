"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5 or 1 234,5; and as reports do: ($1,200), 51.3% or <0.14."""

import re
from typing import Any, NamedTuple

import numpy as np

from fedcm_lightning.tables.labels import FULL_WIDTH

CURRENCIES = "$€£¥₹₩₽₺₪₦₱฿"

_ASCII = FULL_WIDTH | str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}￥", "--'¥")
# Nearly every numeral: digits with one mark at most, which can't be a thousands separator.
_SIMPLE = re.compile(r"-?(?![1-9][0-9]{0,2}[.,][0-9]{3}$)[0-9]+(?:([.,])[0-9]+)?")
_PRINTED = re.compile(
    rf"(?P<limit>[<>]=?|[≤≥])? ?(?P<outer>[-+(])?(?P<before>[A-Z]{{0,2}}[{CURRENCIES}]|(?:USD|EUR|GBP|CHF)(?= ))? ?"
    r"(?P<inner>\()?(?P<number>[-+]?(?:[0-9.,](?:[0-9.,' ]*[0-9.,])?(?:[eE][-+]?[0-9]+)?|(?i:inf(?:inity)?)))"
    rf"(?P<closed>\))? ?(?P<after>[%‰{CURRENCIES}]|[^\W\d_][\w/]{{0,11}}|°[CF]?)?(?P<end>\))?"
)


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    lakhs = "|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3}" if group == "," else ""
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}([{group} '][0-9]{{3}})+{lakhs}"
    return re.compile(rf"[+-]?((({whole})([{decimal}][0-9]*)?|[{decimal}][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)", re.I)


_STYLES = (
    (_pattern(".", ","), str.maketrans("", "", ", '")),
    (_pattern(",", "."), str.maketrans(",", ".", ". '")),
)
_NONE = (np.nan, np.nan, "", "")


class Numerals(NamedTuple):
    """For each of some cells: its number under either decimal mark, or NaN, and what is printed around it."""

    point: np.ndarray
    comma: np.ndarray
    units: np.ndarray  # a currency, "%" or a word
    limits: np.ndarray  # "<", "≥" and the like


def read_numbers(cells: np.ndarray) -> Numerals:
    """
    >>> read = read_numbers(np.array(["1.234,5", "($1.5)", "<1,234 mg", "two", 3], dtype=object))
    >>> read.point.tolist(), read.comma.tolist()
    ([nan, -1.5, 1234.0, nan, 3.0], [1234.5, nan, 1.234, nan, 3.0])
    >>> read.units.tolist(), read.limits.tolist()
    (['', '$', 'mg', '', ''], ['', '', '<', '', ''])
    """
    read = np.fromiter(map(_read, cells), dtype="f8,f8,O,O", count=len(cells))
    return Numerals(*(read[name].copy() for name in ("f0", "f1", "f2", "f3")))


def _read(cell: Any) -> tuple[Any, ...]:
    if not isinstance(cell, str):
        return _NONE if cell is None else (cell, cell, "", "")
    if simple := _SIMPLE.fullmatch(cell):
        number, mark = float(cell.replace(",", ".")), simple[1]
        return np.nan if mark == "," else number, np.nan if mark == "." else number, "", ""
    if not (found := _PRINTED.fullmatch(cell.translate(_ASCII))) or (found["before"] and found["after"]):
        return _NONE
    opened, text = (found["outer"] == "(") + bool(found["inner"]), found["number"]
    signs = opened + (found["outer"] in ("+", "-")) + text.startswith(("+", "-"))
    if signs > 1 or opened != bool(found["closed"]) + bool(found["end"]):
        return _NONE
    sign = -1 if opened or found["outer"] == "-" else 1  # accountants put a loss in brackets
    numbers = (sign * float(text.translate(plain)) if each.fullmatch(text) else np.nan for each, plain in _STYLES)
    return *numbers, found["before"] or found["after"] or "", found["limit"] or ""

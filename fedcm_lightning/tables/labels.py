"""When two spellings are the same name or level, and the order of levels."""

import math
import re
import unicodedata
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

Level = bool | int | float | str

BOOLEANS = {"false": False, "true": True}
OTHER = "(other)"  # stands for the labels that too few people have
EXACT_INTEGERS = 2**53  # beyond this every float is whole

# Missing in any column.
BLANKS = frozenset(
    {"", "?", "nan", "<na>"}
    # A spreadsheet's errors, as its CSV files spell them in several languages.
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!"}
    | {"#nv", "#wert!", "#bezug!", "#zahl!", "#valeur!", "#nom?", "#nombre!", "#n/d", "#¡div/0!", "#¡valor!", "#¡ref!"}
    | {"#valor!", "#valore!", "#rif!", "#n/b", "#deel/0!", "#waarde!"}
    | {f"err:{number}" for number in range(501, 541)}
)
_PLACEHOLDERS = frozenset(
    {"na", "n/a", "n.a.", "null", "none", "missing", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
    | {"nat", *(f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")}  # of pandas, and of Stata and SAS
)

FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}  # as East Asian keyboards type ASCII

_REFERENCE_LABELS = frozenset(
    {"no", "n", "false", "control", "placebo", "untreated", "unexposed", "negative", "absent", "none", "never"}
    | {"off", "low", "before", "pre", "alive", "healthy", "failure", "fail", "standard", "usual care"}
)
_NEGATIONS = ("no ", "not ", "non", "un", "no_", "not_")
_GUARDED = re.compile(r"'[=+\-@][^']*")  # as `write_table` keeps a spreadsheet from running a label
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_INVISIBLE = dict.fromkeys(map(ord, "\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"))


def tidy(text: str) -> str:
    """`text` with composed accents and single spaces, and without the apostrophe of '+ve."""
    text = text[1:] if text.startswith("'") and _GUARDED.fullmatch(text) else text
    return " ".join((text if text.isascii() else unicodedata.normalize("NFC", text).translate(_INVISIBLE)).split())


def is_placeholder(value: object) -> bool:
    """Whether `value` is a word that stands for a missing cell among numbers, but may be a category among labels."""
    return isinstance(value, str) and value.casefold() in _PLACEHOLDERS


def name_key(name: object) -> str:
    """What spellings of one column name have in common.

    >>> name_key(" Blood  Pressure") == name_key("blood_pressure")
    True
    """
    return re.sub(r"[ _]", "", tidy(str(name)).translate(FULL_WIDTH).casefold())


def as_level(value: Any) -> Level:
    """A cell as a plain Python value; whole numbers become `int`."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Real):
        number = float(value)
        return int(number) if number.is_integer() and abs(number) < EXACT_INTEGERS else number
    return tidy(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value))


def text_column(name: str) -> str:
    """The name under which a cleaned table keeps a column's cells as they were saved."""
    return f"{name} (cells as saved)"


def factorized(cells: pd.Series) -> tuple[np.ndarray, np.ndarray | pd.Index]:
    """As `pd.factorize`, which takes longer to wrap a small site's distinct numbers than to find them."""
    return pd.factorize(cells.to_numpy() if cells.dtype == float else cells)


def level_key(value: Any) -> float | str:
    """What spellings of one level have in common.

    >>> {level_key(each) for each in (1, 1.0, "1", True, "TRUE")}
    {1.0}
    """
    level = as_level(value)
    if not isinstance(level, str):
        return float(level)
    text = level.translate(FULL_WIDTH).casefold()
    text = text.removesuffix(".") or text
    if _DECIMAL.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return float(BOOLEANS[text]) if text in BOOLEANS else text


def in_order(levels: Iterable[Level]) -> list[Level]:
    """Levels sorted; of two labels, the one that reads as the reference comes first.

    >>> in_order(["drug", "placebo"]), in_order(["ward 10", "ward 9", "ICU"])
    (['placebo', 'drug'], ['ICU', 'ward 9', 'ward 10'])
    """
    ordered = sorted(levels, key=_natural)
    if len(ordered) == 2:
        first, second = (str(each).casefold() for each in ordered)
        negated = second.startswith(_NEGATIONS) and second.endswith(first)
        if negated or (second in _REFERENCE_LABELS and first not in _REFERENCE_LABELS):
            ordered.reverse()
    return ordered


def _natural(level: Level) -> tuple[bool, float, str, str]:
    key = level_key(level)
    if isinstance(key, float):
        return False, key, "", ""
    return True, 0.0, re.sub(r"\d+", lambda digits: digits[0].zfill(20), key), str(level)


def listing(values: Iterable[object], most: int = 12) -> str:
    """Values for a message, shortened in the middle.

    >>> listing(range(100), most=4)
    '0, 1, 2, ..., 99'
    """
    shown = [_shown(each) for each in values]
    return ", ".join(shown if len(shown) <= most else [*shown[: most - 1], "...", shown[-1]])


def _shown(value: object) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    return f"{value:g}" if isinstance(value, float) else str(value)

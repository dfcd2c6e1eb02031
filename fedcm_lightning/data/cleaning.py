"""From cells as they were saved to columns of numbers or labels."""

import re
import warnings
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from fedcm_lightning.data.declared import declared_type, entry_for
from fedcm_lightning.data.labels import BLANKS, BOOLEANS, as_level, is_placeholder, level_key, listing, name_key, tidy
from fedcm_lightning.data.layout import RawTable
from fedcm_lightning.data.numerals import read_numbers
from fedcm_lightning.data.pictures import clean_pictures
from fedcm_lightning.data.settings import TableSettings, as_list
from fedcm_lightning.data.summary import refuse_identifier
from fedcm_lightning.errors import DataError, FedcmWarning

_PADDED_CODE = re.compile(r"0\d+")
_YAML_BOOLEANS = {True: ("yes", "on"), False: ("no", "off")}
_DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})([ T]\d.*)?")
_IS_DATE = "is a date or time. Turn the column into numbers, such as days, or declare it categorical"
_PICTURE = re.compile(r".+\.(png|jpe?g)", re.IGNORECASE)
_IS_PICTURE = "names a picture. Declare the column in dataset.types as image, or as categorical"
_PERCENTAGE = re.compile(r"[+-]?[\d.,]+ ?%")
_IS_PERCENTAGE = "is a percentage. Save it as a plain number, or declare the column categorical"


def clean(table: RawTable, settings: TableSettings) -> pd.DataFrame:
    """The table's columns as numbers, booleans, labels or pictures, with NaN where a cell is missing."""
    images = [name for name in table.cells if declared_type(name, settings.types).image]
    columns = [_Cells(name, table.cells[name], table.origin, settings) for name in table.cells if name not in images]
    marks = {column.decimal_mark for column in columns} - {None}
    # Between commas, one column's quoted "2,5" doesn't make another's 1.234 a thousand.
    common = marks.pop() if len(marks) == 1 and table.separator not in marks else None
    cleaned = {column.name: column.cleaned(common, table.separator) for column in columns}
    for name in images:
        markers = [*as_list(settings.missing), *as_list(entry_for(name, settings.missing_in))]
        cleaned[name] = clean_pictures(table.cells[name], markers, table.folder, f'{table.origin}, column "{name}"')
    return pd.DataFrame({name: cleaned[name] for name in table.cells}, index=pd.RangeIndex(len(table.cells)))


class _Cells:
    """One column, held as its distinct `values` (None where missing) and each row's index into them."""

    def __init__(self, name: str, cells: pd.Series, origin: str, settings: TableSettings) -> None:
        self.name, self.rows, self.settings = name, cells.index, settings
        self.where = f'{origin}, column "{name}"'
        self.declared = declared_type(name, settings.types)
        self.categories = cells.dtype if isinstance(cells.dtype, pd.CategoricalDtype) else None
        try:
            codes, values = (cells.cat.codes.to_numpy(), cells.cat.categories) if self.categories else cells.factorize()
        except (TypeError, NotImplementedError) as error:
            raise DataError(
                f"{self.where} holds lists or arrays. Give each value a column of its own, or if they are pictures, "
                f"set dataset.types={{{name}: image}}."
            ) from error
        self.codes = np.where(codes < 0, len(values), codes)
        self.counts = np.bincount(self.codes, minlength=len(values) + 1)
        plain = (
            values.tolist()
            if values.dtype.kind in "iufb"
            else [self._plain(*each) for each in enumerate(values.tolist())]
        )
        self.values = np.array([*plain, None], dtype=object)
        self._recode()

    @cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark that this column proves; None where both read it equally well."""
        if self.settings.decimal:
            return self.settings.decimal
        point, comma = (self.counts[~np.isnan(self._readings[mark])].sum() for mark in ".,")
        if point == comma or self._is_labels(self._readings["." if point > comma else ","]):
            return None
        return "." if point > comma else ","

    def cleaned(self, common_mark: str | None, separator: str | None) -> pd.Series:
        """The column's rows; `common_mark` is the decimal mark of the table's other columns."""
        mark = self.decimal_mark or common_mark
        numbers = self._readings[mark or "."]
        if self._is_booleans():
            self.values = np.array([None if is_placeholder(each) else each for each in self.values])
            truths = pd.array([None if each is None else bool(level_key(each)) for each in self.values], "boolean")
            column = pd.Series(truths[self.codes])
            return column if column.hasnans else column.astype(bool)
        if self._is_labels(numbers):
            return self._labels()
        if mark is None:
            self._require_one_reading(separator)
        return self._numbers(numbers)

    def _plain(self, index: int, value: Any) -> Any:
        if isinstance(value, str):
            text = tidy(value)
            return None if text.casefold() in BLANKS and not (self.categories and text) else text
        if isinstance(value, date | time | timedelta):
            if not self.declared.discrete:
                self._refuse(index, f"{value} {_IS_DATE}")
            return str(value)
        return float(value) if isinstance(value, Decimal) else as_level(value)

    def _recode(self) -> None:
        markers = [*as_list(self.settings.missing), *as_list(entry_for(self.name, self.settings.missing_in))]
        changes = [*((marker, None) for marker in markers), *(entry_for(self.name, self.settings.recode) or {}).items()]
        # YAML reads a bare yes or no as a boolean.
        words = [(word, new) for old, new in changes if isinstance(old, bool) for word in _YAML_BOOLEANS[old]]
        lookup = {self._key(old): None if new is None else as_level(new) for old, new in [*words, *changes]}
        if lookup:
            self.values[:] = [None if each is None else lookup.get(self._key(each), each) for each in self.values]

    def _key(self, value: Any) -> float | str:
        """What a cell and the setting that names it have in common."""
        key = level_key(value)
        if isinstance(key, float):
            return key
        number = level_key(key.replace(",", "."))
        return number if isinstance(number, float) else tidy(str(value)) if self._keeps_case else key

    @cached_property
    def _keeps_case(self) -> bool:
        listed = self.declared.levels or ()
        named = name_key(self.name) in map(name_key, as_list(self.settings.keep_case))
        return named or len(set(map(level_key, listed))) < len(listed)

    @cached_property
    def _is_text(self) -> np.ndarray:
        """Which values are text other than a placeholder for a missing number."""
        return np.array([isinstance(each, str) and not is_placeholder(each) for each in self.values])

    @cached_property
    def _readings(self) -> Mapping[str, np.ndarray]:
        return read_numbers(self.values)

    def _is_booleans(self) -> bool:
        present = (each for each in self.values if each is not None and not is_placeholder(each))
        first = next(present, None)
        words = str(first).casefold() in BOOLEANS and all(str(each).casefold() in BOOLEANS for each in present)
        return words and not self.declared.numeric

    def _is_labels(self, numbers: np.ndarray) -> bool:
        if self.declared.numeric:
            return False
        words = self._is_text & np.isnan(self._readings["."]) & np.isnan(self._readings[","])
        numerals = self.counts[~np.isnan(numbers)].sum()
        if not numerals:
            return not self._is_text.any() or bool(words.any())
        if self.declared.discrete or self.categories:
            padded = any(_PADDED_CODE.fullmatch(each) for each in self.values[self._is_text])
            listed = any(map(is_placeholder, self.declared.levels or ()))
            return bool(words.any()) or padded or listed
        # Many different numbers beside one or two words are measurements, however often the words recur.
        measured = (~np.isnan(numbers)).sum() > 10 * words.sum()
        return bool(self.counts[words].sum() > numerals and not measured)

    def _require_one_reading(self, separator: str | None) -> None:
        point, comma = self._readings["."], self._readings[","]
        for index in np.flatnonzero((point < comma) | (point > comma)).tolist():
            if separator == ";" or "," in self.values[index]:
                self._refuse(
                    index,
                    f'"{self.values[index]}" may be {as_level(point[index])} or {as_level(comma[index])}. '
                    "Set dataset.decimal to '.' or ','",
                )

    def _numbers(self, numbers: np.ndarray) -> pd.Series:
        low, high = self.declared.low, self.declared.high
        mark_missing = "Correct it, or list it in dataset.missing"
        declared = f"which is impossible for its type in dataset.types. {mark_missing}"
        self._require(
            self._is_text & np.isnan(numbers),
            f"is not a number like the rest of the column. {mark_missing}; if the column holds categories, "
            f"set dataset.types={{{self.name}: categorical}}",
        )
        self._require(np.isinf(numbers), f"is infinite. {mark_missing}")
        if low is not None:
            self._require(numbers < low, f"is below {low:g}, {declared}")
        if high is not None:
            self._require(numbers > high, f"is above {high:g}, {declared}")
        if self.declared.type == "count":
            self._require(numbers % 1 > 0, f"is not whole, {declared}")
        if self.declared.discrete or (self.categories and not self.declared.numeric):
            return self._levels([None if np.isnan(each) else as_level(each) for each in numbers])
        return pd.Series(numbers[self.codes])

    def _labels(self) -> pd.Series:
        labels = [None if each is None else str(as_level(each)) for each in self.values]
        if not (self.declared.discrete or self.categories):
            for pattern, problem in ((_DATE, _IS_DATE), (_PERCENTAGE, _IS_PERCENTAGE), (_PICTURE, _IS_PICTURE)):
                self._require(np.array([bool(pattern.fullmatch(each or "")) for each in labels]), problem)
        return self._levels(labels if self._keeps_case or self.categories else self._one_spelling(labels))

    def _one_spelling(self, labels: list[str | None]) -> list[str | None]:
        """Labels that differ only in letter case or a final period, each under its commonest spelling."""
        totals = pd.Series(self.counts).groupby(pd.Series(labels, dtype=object)).sum()
        spellings: dict[float | str, list[str]] = {}
        for label in totals.sort_values(ascending=False, kind="stable").index:
            spellings.setdefault(level_key(label), []).append(label)
        if merged := next((each for each in spellings.values() if len(each) > 1), None):
            warnings.warn(
                f"{self.where}: {listing(merged)} are taken as one label. If they differ, set "
                f"dataset.keep_case=[{self.name}].",
                FedcmWarning,
                stacklevel=2,
            )
        return [None if label is None else spellings[level_key(label)][0] for label in labels]

    def _levels(self, levels: list[Any]) -> pd.Series:
        column = pd.Series(np.array(levels, dtype=object)[self.codes]).infer_objects()
        if self.declared.levels:
            listed = set(map(level_key, self.declared.levels))
            unlisted = np.array([each is not None and level_key(each) not in listed for each in levels])
            self._require(unlisted, f"is not among its levels in dataset.types, {listing(self.declared.levels)}")
        else:
            refuse_identifier(column, self.where)
        if self.categories:
            order = list(dict.fromkeys(each for each in levels if each is not None))
            return column.astype(pd.CategoricalDtype(order, self.categories.ordered))
        return column if any(isinstance(each, str) for each in levels) else column.astype(np.float64)

    def _require(self, wrong: np.ndarray, problem: str) -> None:
        """Refuse the first row whose value is marked in `wrong`."""
        if (rows := wrong[self.codes]).any():
            index = self.codes[rows.argmax()]
            self._refuse(index, f"{listing([self.values[index]])} {problem}")

    def _refuse(self, index: int, problem: str) -> NoReturn:
        raise DataError(f"{self.where}, row {self.rows[np.argmax(self.codes == index)]}: {problem}.")

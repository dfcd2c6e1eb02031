"""From cells as they were saved to columns of numbers, labels or times."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError
from fedcm_lightning.findings import Finding
from fedcm_lightning.tables.cells import MANY_LABELS, MEND, Cells
from fedcm_lightning.tables.columns import COLUMN_TYPES, Reading, span
from fedcm_lightning.tables.declared import declared_type
from fedcm_lightning.tables.histograms import has_few_levels
from fedcm_lightning.tables.labels import BOOLEANS, as_level, is_placeholder, level_key, listing, name_key, text_column
from fedcm_lightning.tables.layout import RawTable
from fedcm_lightning.tables.numerals import CURRENCIES, Numerals, read_numbers
from fedcm_lightning.tables.pictures import clean_pictures
from fedcm_lightning.tables.settings import TableSettings
from fedcm_lightning.tables.summary import PARTS, UNITS, refuse_identifier
from fedcm_lightning.tables.times import read_times, refuse_dates_among_labels
from fedcm_lightning.tables.value_labels import labelled, stray_codes

NOTES = "reading_notes"  # in a cleaned table's `attrs`
_PADDED_CODE = re.compile(r"0\d+")
_LIKE_A_NUMBER = re.compile(r"\W{0,3}\d")
_PICTURE = re.compile(r".+\.(png|jpe?g|dcm)", re.IGNORECASE)
_IS_PICTURE = "names a picture. Declare the column in dataset.types as image, or as categorical"
_SIGNS = ("%", "‰", *CURRENCIES, "USD", "EUR", "GBP", "CHF")
_MOST_UNITS = 4


def clean(table: RawTable, settings: TableSettings) -> pd.DataFrame:
    """The table's columns as numbers, booleans, labels, times or pictures, with NaN where a cell is missing."""
    images = [name for name in table.cells if declared_type(name, settings.types).image]
    wide = {name: declared for name in table.cells if (declared := declared_type(name, settings.types)).wide}
    naming = {name_key(each) for each in (settings.cluster, settings.person) if each}
    clusters = [name for name in table.cells if name_key(name) in naming]
    plain = [name for name in table.cells if name not in (*images, *wide)]
    texts = {name: _text(table, name, settings) for name in plain if name_key(name) in settings.texts}
    unread = {name: cells for name, cells in texts.items() if name_key(name) in settings.texts_alone}
    columns = [_column(table, name, settings) for name in plain if name not in (*clusters, *unread)]
    cleaned = {column.name: times for column in columns if (times := read_times(column)) is not None}
    cleaned |= unread
    others = [column for column in columns if column.name not in cleaned]
    marks = {column.decimal_mark for column in others} - {None}
    # Between commas, one column's quoted "2,5" doesn't make another's 1.234 a thousand.
    common = marks.pop() if len(marks) == 1 and table.separator not in marks else None
    cleaned |= {column.name: column.cleaned(common, table.separator) for column in others}
    for name in clusters:  # identifiers, which only have to be told apart
        cells = Cells(name, table.cells[name], table.origin, settings)
        cleaned[name] = pd.Series(np.where(cells.is_present, cells.values, np.array(None))[cells.codes])
    for name in images:
        where = f'{table.origin}, column "{name}"'
        cleaned[name] = clean_pictures(table.cells[name], settings.markers(name), table.folder, where)
    for name, declared in wide.items():
        markers = frozenset(str(each).casefold() for each in settings.markers(name))
        reading = Reading(f'{table.origin}, column "{name}"', table.folder, markers)
        cleaned[name] = COLUMN_TYPES[str(declared.type)].clean(table.cells[name], declared, reading)
    frame = pd.DataFrame({name: cleaned[name] for name in table.cells}, index=pd.RangeIndex(len(table.cells)))
    frame = frame.assign(**{text_column(name): cells for name, cells in texts.items()})
    if notes := [note for column in columns for note in column.notes]:
        frame.attrs[NOTES] = notes
    if units := {each.name: unit for each in others if frame[each.name].dtype.kind == "f" and (unit := each.unit)}:
        frame.attrs[UNITS] = units
    if table.parts:
        frame.attrs[PARTS] = {**table.parts}
    return frame


def reading_notes(tables: Mapping[str, pd.DataFrame]) -> list[Finding]:
    """The rules that cleaning applied to these tables and that can change an answer. It has warned of each."""
    return list(dict.fromkeys(note.at(site) for site, table in tables.items() for note in table.attrs.get(NOTES, ())))


def _text(table: RawTable, name: str, settings: TableSettings) -> pd.Series:
    """Among words, "none" is a label. Among numbers it is a missing cell."""
    cells = Cells(name, labelled(name, table.cells[name], table.labels.get(name), settings), table.origin, settings)
    are_numbers = not any(isinstance(level_key(each), str) for each in cells.values[cells.is_text])
    spelt = [
        None if each is None or (are_numbers and is_placeholder(each)) else str(as_level(each)) for each in cells.values
    ]
    return pd.Series(np.array(spelt, object)[cells.codes], dtype=object)


def _column(table: RawTable, name: str, settings: TableSettings) -> "_Column":
    cells = labelled(name, table.cells[name], table.labels.get(name), settings)
    column = _Column(name, cells, table.origin, settings)
    if not column.declared.discrete and (stray := stray_codes(column.values, table.labels.get(name))):
        column.note(stray)
    return column


class _Column(Cells):
    """Cells that are read as numbers or as labels."""

    @cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark that this column proves; None where both read it equally well."""
        if self.settings.decimal:
            return self.settings.decimal
        point, comma = (self.counts[~np.isnan(self._readings[mark])].sum() for mark in ".,")
        if point == comma or self._is_labels(self._readings["." if point > comma else ","]):
            return None
        return "." if point > comma else ","

    @property
    def unit(self) -> str:
        """The one that most rows are printed with, if any."""
        units = self._numerals.units
        printed = set(units) - {""} if self.settings.factor(self.name) == 1 else ()
        return next((each for each in printed if self.mostly(units == each)), "")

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
            if self.settings.factor(self.name) != 1:
                raise DataError(f"{self.where} holds labels, so dataset.multiply can't convert it.")
            return self._labels()
        if mark is None:
            self._require_one_reading(separator)
        return self._numbers(self._with_limits(numbers, mark or ".") * self.settings.factor(self.name))

    @cached_property
    def _numerals(self) -> Numerals:
        """Accounts write 1.5- for -1.5. Among a few labels, "65-" is a band and "2-" a grade."""
        if self.are_few and not self.declared.numeric:
            return read_numbers(self.values)
        trailing = (isinstance(each, str) and each.endswith("-") and each[0].isdecimal() for each in self.values)
        values = [f"-{each[:-1]}" if moved else each for each, moved in zip(self.values, trailing, strict=True)]
        return read_numbers(np.array(values, dtype=object))

    @cached_property
    def _is_numeral(self) -> np.ndarray:
        return ~(np.isnan(self._numerals.point) & np.isnan(self._numerals.comma))

    @cached_property
    def _readings(self) -> Mapping[str, np.ndarray]:
        """Each value under either decimal mark. A limit such as <5 is none, and 5 mg only if all are in mg."""
        point, comma, units, limits = self._numerals
        signed = np.array([unit.endswith(_SIGNS) for unit in units]) if units.any() else units != ""
        worded = (units != "") & ~signed
        alike = len({unit.casefold() for unit in units[self._is_numeral & (limits == "")]}) == 1
        measured = alike and (self.declared.numeric or not (self.are_few or self._is_stated_labels))
        labels = (limits != "") | (worded & (not measured)) | ((units == "%") & self._is_stated_labels)
        return {".": np.where(labels, np.nan, point), ",": np.where(labels, np.nan, comma)}

    @property
    def _is_stated_labels(self) -> bool:
        return bool(self.declared.discrete or self.categories) and not self.declared.numeric

    def _is_booleans(self) -> bool:
        present = (each for each in self.values if each is not None and not is_placeholder(each))
        first = next(present, None)
        words = str(first).casefold() in BOOLEANS and all(str(each).casefold() in BOOLEANS for each in present)
        return words and not self.declared.numeric

    def _is_labels(self, numbers: np.ndarray) -> bool:
        if self.declared.numeric:
            return False
        words = self.is_text & np.isnan(self._readings["."]) & np.isnan(self._readings[","])
        numerals = self.counts[~np.isnan(numbers) & ~self.is_filled].sum()
        if not numerals:
            return not self.is_text.any() or bool(words.any())
        if self._is_stated_labels:
            padded = any(_PADDED_CODE.fullmatch(each) for each in self.values[self.is_text])
            listed = any(map(is_placeholder, self.declared.levels or ()))
            return bool(words.any()) or padded or listed
        # Many different numbers beside one or two words are measurements, however often the words recur.
        only_limits = (self._numerals.limits[words] != "").all() and not self.are_few
        measured = only_limits or (~np.isnan(numbers)).sum() > 10 * words.sum()
        return bool(self.counts[words].sum() > numerals and not measured)

    def _require_one_reading(self, separator: str | None) -> None:
        point, comma, units, _ = self._numerals
        for index in np.flatnonzero((point < comma) | (point > comma)).tolist():
            thousands = "," in self.values[index] and units[index] in ("$", "US$", "USD", "£", "GBP", "¥", "₹")
            if not thousands and (separator == ";" or "," in self.values[index]):
                self.refuse(
                    index,
                    f'"{self.values[index]}" may be {as_level(point[index])} or {as_level(comma[index])}. '
                    "Set dataset.decimal to '.' or ','",
                )

    def _with_limits(self, numbers: np.ndarray, mark: str) -> np.ndarray:
        """A value below a limit of detection is half that limit, which is the usual substitution."""
        point, comma, _, limits = self._numerals
        limit = np.where(limits == "", np.nan, point if mark == "." else comma)
        beyond, exact = ~np.isnan(limit), ~np.isnan(numbers)
        if not beyond.any():
            return numbers
        may_be_levels = exact.any() and self.are_few and not self.declared.numeric
        if may_be_levels and has_few_levels(numbers[exact], self.counts[exact]):
            return numbers  # beside 0, 1 and 2, ">2" is a level of its own
        below = np.isin(limits, ("<", "<=", "≤")) & (limit > 0) & (not (numbers < 0).any())
        taken = np.where(below, limit / 2, limit)
        for marked, rule in ((below, "half their limit"), (beyond & ~below, "their limit itself")):
            if marked.any():
                self.note(
                    f'{self.counts[marked].sum():,} cells such as "{self.values[marked][0]}" are taken as {rule}, '
                    f"{taken[marked][0]:g}. For another value, use dataset.recode"
                )
        return np.where(beyond, taken, numbers)

    def _require_one_unit(self, numbers: np.ndarray) -> None:
        """A sum of money may lack its sign, but 50% beside 0.5 may or may not be the same."""
        units = self._numerals.units
        if not units.any():
            return
        units = np.array([unit.casefold() for unit in units], dtype=object)
        counted = ~np.isnan(numbers) & (numbers != 0)
        if not np.isin(units, ("%", "‰")).any():
            counted &= units != ""
        if counted.any():
            usual = self.values[commonest := int(np.argmax(np.where(counted, self.counts, 0)))]
            self.require(counted & (units != units[commonest]), f'has another unit than "{usual}". Convert them to one')

    def _numbers(self, numbers: np.ndarray) -> pd.Series:
        low, high = span(self.declared.low, self.declared.high)
        declared = f"which is impossible for its type in dataset.types. {MEND}"
        self.require(
            self.is_text & np.isnan(numbers),
            "is not a number like the rest of the column. Correct it, give it a value in dataset.recode, or list it "
            f"in dataset.missing; if the column holds categories, set dataset.types={{{self.name}: categorical}}",
        )
        self._require_one_unit(numbers)
        self.require(np.isinf(numbers), f"is infinite. {MEND}")
        self.expect(numbers < low, f"is below {low:g}, {declared}")
        self.expect(numbers > high, f"is above {high:g}, {declared}")
        if self.declared.type == "count":
            self.expect(numbers % 1 > 0, f"is not whole, {declared}")
        if self._is_stated_labels:
            return self._levels([None if np.isnan(each) else as_level(each) for each in numbers])
        return pd.Series(numbers[self.codes])

    def _labels(self) -> pd.Series:
        labels = [None if each is None else str(as_level(each)) for each in self.values]
        if not self._is_stated_labels:
            self.require(np.array([bool(_PICTURE.fullmatch(each or "")) for each in labels]), _IS_PICTURE)
            refuse_dates_among_labels(self)
            self._question_quantities()
        return self._levels(labels if self.keeps_case or self.categories else self._one_spelling(labels))

    def _question_quantities(self) -> None:
        """Many numbers in a few units, such as kg and lb, or in an unknown form would make a category of each."""
        units = self._numerals.units[self._is_numeral]
        if len(units) > MANY_LABELS and self.mostly(self._is_numeral) and 1 < len(set(units)) <= _MOST_UNITS:
            raise DataError(
                f"{self.where} holds numbers in several units, {listing(sorted(set(units)))}. Convert them to one, "
                f"or set dataset.types={{{self.name}: categorical}}."
            )
        alike = self.is_text & np.array([bool(_LIKE_A_NUMBER.match(str(each))) for each in self.values])
        if alike.sum() > MANY_LABELS and self.mostly(alike):
            self.note(
                f"its {self.is_text.sum():,} values look like numbers but can't all be read as such, so each is a "
                f"category. Save them as plain numbers, or set dataset.types={{{self.name}: categorical}}"
            )

    def _one_spelling(self, labels: list[str | None]) -> list[str | None]:
        """Labels that differ only in letter case or a final period, each under its commonest spelling."""
        totals = pd.Series(self.counts).groupby(pd.Series(labels, dtype=object)).sum()
        spellings: dict[float | str, list[str]] = {}
        for label in totals.sort_values(ascending=False, kind="stable").index:
            spellings.setdefault(level_key(label), []).append(label)
        if merged := next((each for each in spellings.values() if len(each) > 1), None):
            self.note(f"{listing(merged)} are taken as one label. If they differ, set dataset.keep_case=[{self.name}]")
        return [None if label is None else spellings[level_key(label)][0] for label in labels]

    def _levels(self, levels: list[Any]) -> pd.Series:
        column = pd.Series(np.array(levels, dtype=object)[self.codes]).infer_objects()
        if self.declared.levels:
            listed = set(map(level_key, self.declared.levels))
            unlisted = np.array([each is not None and level_key(each) not in listed for each in levels])
            self.expect(unlisted, f"is not among its levels in dataset.types, {listing(self.declared.levels)}")
        if (self.settings.lenient or not self.declared.levels) and name_key(self.name) not in self.settings.unmodelled:
            refuse_identifier(column, self.where)
        if self.categories:
            order = list(dict.fromkeys(each for each in levels if each is not None))
            return column.astype(pd.CategoricalDtype(order, self.categories.ordered))
        return column if any(isinstance(each, str) for each in levels) else column.astype(np.float64)

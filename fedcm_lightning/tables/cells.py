"""One column as it was saved, with its missing cells found and its recoding done."""

import warnings
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError, FedcmWarning
from fedcm_lightning.findings import Finding
from fedcm_lightning.tables.declared import declared_type, entry_for
from fedcm_lightning.tables.labels import (
    BLANKS,
    as_level,
    factorized,
    is_placeholder,
    level_key,
    listing,
    name_key,
    tidy,
)
from fedcm_lightning.tables.readers.workbooks import UNCOMPUTED
from fedcm_lightning.tables.settings import TableSettings, as_list

MEND = "Correct it, or list it in dataset.missing"
MANY_LABELS = 50

_YAML_BOOLEANS = {True: ("yes", "on"), False: ("no", "off")}
_FEW = 20  # distinct values


class Cells:
    """Held as its distinct `values` (None where missing) and each row's index into them.

    A cell that came as a date or a duration is held as ISO text, so that settings can name it, and is marked `timed`.
    """

    def __init__(self, name: str, cells: pd.Series, origin: str, settings: TableSettings) -> None:
        self.name, self.rows, self.settings = name, cells.index, settings
        self.where = f'{origin}, column "{name}"'
        self.notes: list[Finding] = []
        self.declared = declared_type(name, settings.types)
        self.categories = cells.dtype if isinstance(cells.dtype, pd.CategoricalDtype) else None
        try:
            codes, values = (cells.cat.codes.to_numpy(), cells.cat.categories) if self.categories else factorized(cells)
        except (TypeError, NotImplementedError) as error:
            raise DataError(
                f"{self.where} holds lists or arrays. Give each value a column of its own, or if they are pictures, "
                f"set dataset.types={{{name}: image}}."
            ) from error
        self.codes = np.where(codes < 0, len(values), codes)
        self.counts = np.bincount(self.codes, minlength=len(values) + 1)
        self.timed = np.zeros(len(values) + 1, dtype=bool)
        if values.dtype.kind == "f" and values.dtype.itemsize == 4 and len(values) <= _FEW:
            plain = [float(str(np.float32(each))) for each in values]  # the level 0.1 is 0.1 at every site
        elif values.dtype.kind in "iufb":
            plain = values.tolist()
        else:
            plain = [self._plain(*each) for each in enumerate(values.tolist())]
        self.values = np.array([*plain, None], dtype=object)
        self._recode()
        self.is_filled = np.zeros(len(self.values), bool)  # the blanks, where a setting says what they mean
        if (meaning := entry_for(name, settings.blanks)) is not None:
            self.is_filled[:] = [*(isinstance(each, str) and not tidy(each) for each in values.tolist()), True]
            self.values[self.is_filled] = as_level(meaning)

    @cached_property
    def is_text(self) -> np.ndarray:
        """Which values are text other than a placeholder for a missing number."""
        return np.array([isinstance(each, str) and not is_placeholder(each) for each in self.values])

    @cached_property
    def is_present(self) -> np.ndarray:
        return self.is_text | np.array([each is not None and not isinstance(each, str) for each in self.values])

    @cached_property
    def are_few(self) -> bool:
        """Whether it has a handful of values that recur, as the arms "10 mg" and "20 mg" do."""
        counts = self.counts[self.is_present]
        return bool(len(counts) <= _FEW and (len(counts) < 4 or counts.mean() >= 2))

    @cached_property
    def keeps_case(self) -> bool:
        listed = self.declared.levels or ()
        named = name_key(self.name) in map(name_key, as_list(self.settings.keep_case))
        return named or len(set(map(level_key, listed))) < len(listed)

    def mostly(self, marked: np.ndarray) -> bool:
        """Whether most rows with a value have one of the `marked` ones."""
        return bool(2 * self.counts[marked].sum() > self.counts[self.is_present].sum())

    def note(self, rule: str) -> None:
        """State a rule of reading that can change an answer."""
        public = "some cells are read by a rule that can change an answer. The site's console says which."
        self.notes.append(Finding("reading", f"{self.where}: {rule}.", [self.name], public=f"{self.where}: {public}"))
        warnings.warn(self.notes[-1], FedcmWarning, stacklevel=2)

    def require(self, wrong: np.ndarray, problem: str) -> None:
        """Refuse the first row whose value is marked in `wrong`."""
        if (rows := wrong[self.codes]).any():
            index = self.codes[rows.argmax()]
            self.refuse(index, f"{listing([self.values[index]])} {problem}")

    def expect(self, wrong: np.ndarray, problem: str) -> None:
        """`require` what a study declares. A site's refusal would tell the study whether any one cell breaks that."""
        try:
            self.require(wrong, problem)
        except DataError as error:
            if not self.settings.lenient:
                raise
            self.notes.append(Finding("undeclared", f"{error} The study goes on with it.", [self.name], public=""))
            warnings.warn(self.notes[-1], FedcmWarning, stacklevel=2)

    def refuse(self, index: int, problem: str) -> NoReturn:
        raise DataError(f"{self.where}, row {self.rows[np.argmax(self.codes == index)]}: {problem}.")

    def _plain(self, index: int, value: Any) -> Any:
        if isinstance(value, bytes):
            try:
                value = value.decode(self.settings.encoding)
            except UnicodeError:
                self.refuse(index, f"its bytes are not {self.settings.encoding} text. Name theirs in dataset.encoding")
        if isinstance(value, str):
            text = tidy(value)
            return None if text.casefold() in BLANKS and not (self.categories and text) else text
        if value is UNCOMPUTED:
            self.refuse(index, "its formula has never been computed. Open the workbook in a spreadsheet and save it")
        if isinstance(value, date | time | timedelta | pd.Period):
            self.timed[index] = True
            return str(value) if self.declared.discrete else _iso(value)
        return float(value) if isinstance(value, Decimal) else as_level(value)

    def _recode(self) -> None:
        recoding: Mapping[Any, Any] = entry_for(self.name, self.settings.recode) or {}
        changes = [*((marker, None) for marker in self.settings.markers(self.name)), *recoding.items()]
        # YAML reads a bare yes or no as a boolean.
        words = [(word, new) for old, new in changes if isinstance(old, bool) for word in _YAML_BOOLEANS[old]]
        lookup = {self._key(old): None if new is None else as_level(new) for old, new in [*words, *changes]}
        if lookup:
            recoded = [None if each is None else lookup.get(self._key(each), each) for each in self.values]
            self.timed &= np.array([new is old for new, old in zip(recoded, self.values, strict=True)])
            self.values[:] = recoded

    def _key(self, value: Any) -> float | str:
        """What a cell and the setting that names it have in common."""
        key = level_key(value)
        if isinstance(key, float):
            return key
        number = level_key(key.replace(",", "."))
        return number if isinstance(number, float) else tidy(str(value)) if self.keeps_case else key


def _iso(value: date | time | timedelta | pd.Period) -> str:
    if isinstance(value, pd.Period):
        value = value.start_time
    if isinstance(value, datetime):
        naive = value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
        return naive.isoformat(" ").removesuffix(" 00:00:00")
    return str(value.replace(tzinfo=None) if isinstance(value, time) else value)

"""Whether a column holds dates or durations, and which reading of them the whole column allows."""

import re

import numpy as np
import pandas as pd

from fedcm_lightning.tables.cells import MANY_LABELS, MEND, Cells
from fedcm_lightning.tables.columns import span
from fedcm_lightning.tables.dates import ORDERS, YEARS, Spelt, as_days, latest_year, spell_date, spelt
from fedcm_lightning.tables.durations import duration
from fedcm_lightning.tables.labels import as_level, level_key

DTYPES = {"date": "datetime64[ms]", "duration": "timedelta64[ms]"}
MILLISECONDS = 86_400_000  # in a day

_SAMPLE = 200  # distinct values that show whether a column is worth reading as times
_LIKE_A_DATE = re.compile(r"(.*\D)?(19|20)\d\d(\D.*)?|\d\d?[-/ ][^\W\d]{3}|[^\W\d]{3}[-/ ]\d\d?|\d\d?(/\d\d?){1,2}")
_LACKS_SECONDS = re.compile(r"-?\d+:\d\d")  # 12:30 may be hours and minutes, minutes and seconds, or a ratio
_SPREADSHEET_ZEROS = (-25569, -25568, -25567)  # 1899-12-30 to 1900-01-01
_LONGEST = 100_000  # days


def from_days(days: np.ndarray, kind: str) -> pd.Series:
    """A column of dates or of durations."""
    return pd.Series(np.rint(days * MILLISECONDS).astype(DTYPES[kind]))


def read_times(cells: Cells) -> pd.Series | None:
    """The column as dates or durations, if it is declared so or plainly is."""
    kind = cells.declared.type
    if kind not in DTYPES and (kind or cells.categories or not cells.is_present.any()):
        return None
    for each, read in (("date", _dates), ("duration", _durations)):
        if kind in (None, each) and (days := read(cells)) is not None:
            low, high = span(cells.declared.low, cells.declared.high)
            cells.expect((days < low) | (days > high), f"lies outside its bounds in dataset.types. {MEND}")
            return from_days(days[cells.codes], each)
    cells.require(cells.timed, f"is a date or a time, unlike the rest of the column. {MEND}")
    return None


def refuse_dates_among_labels(cells: Cells) -> None:
    """Undeclared labels that are dates after all would make a category of each day."""
    advice = f"or set dataset.types={{{cells.name}: categorical}}"
    texts = np.where(cells.is_text, cells.values, "")
    plain = np.array([not each.isdecimal() and _is_plain(spelt(each)) for each in texts])
    cells.require(plain, f"is a date, unlike the rest of the column. {MEND}, {advice}")
    alike = np.array([bool(_LIKE_A_DATE.fullmatch(each)) for each in texts])
    if alike.sum() > MANY_LABELS and cells.mostly(alike):
        cells.require(alike, f"looks like a date, in a spelling that isn't known. Save it as 2020-04-30, {advice}")


def _is_plain(date: Spelt | None) -> bool:
    """Whether it can be nothing but a date: 1.2.10 may be a version, and "May 2020" a wave of a survey."""
    return date is not None and not date.period and not (date.short_year and date.order is None)


def _sample(cells: Cells) -> np.ndarray:
    """The commonest values, and others from all over the column."""
    present = np.flatnonzero(cells.is_present)
    commonest = present[np.argsort(-cells.counts[present], kind="stable")[:_SAMPLE]]
    return cells.values[np.union1d(commonest, present[:: len(present) // _SAMPLE + 1])]


def _dates(cells: Cells) -> np.ndarray | None:
    declared = cells.declared.type is not None
    whole = (each for each in _sample(cells) if not isinstance(each, float) or each.is_integer())
    if not declared and not any(spelt(str(as_level(each))) for each in whole):
        return None
    texts = [str(as_level(each)) for each in np.where(cells.is_present, cells.values, "")]
    dates = [spelt(text) for text in texts]
    open_ = np.array([each is not None and each.order is None for each in dates])
    stated = cells.settings.date_order
    readings = {order: as_days(dates, order) for order in ([stated or "ymd"] if stated or not open_.any() else ORDERS)}
    order = max(readings, key=lambda order: cells.counts[~np.isnan(readings[order])].sum())
    days, wrong = readings[order], cells.is_present & np.isnan(readings[order])
    if not declared and not _are_dates(cells, texts, dates, wrong):
        return None
    if any(isinstance(level_key(each), float) for each in cells.values[wrong][:1]):
        cells.require(wrong, f"is a number and no date, and programs count days from different starts. {MEND}")
    how = f" in the order {order}" if open_.any() else ""
    cells.require(wrong, f"is no date{how} from {YEARS[0]} to {YEARS[-1]}. {MEND}")
    _require_one_order(cells, readings, order)
    _require_none_swapped(cells, dates, open_)
    if any(each and each.short_year for each in dates):
        years = f"{latest_year() - 99} to {latest_year()}"
        cells.note(f"years of two digits are read as {years}. If some lie outside that, save them with four")
    if (zeros := np.isin(days, _SPREADSHEET_ZEROS)).any():
        cells.note(
            f'"{cells.values[zeros][0]}" counts as a date. If it means a missing one, list it in dataset.missing'
        )
    return days


def _are_dates(cells: Cells, texts: list[str], dates: list[Spelt | None], wrong: np.ndarray) -> bool:
    valid = cells.is_present & ~wrong
    if all(text.isdecimal() for text, each in zip(texts, dates, strict=True) if each):  # as in 20200401
        return cells.mostly(valid) and 10 * wrong.sum() < valid.sum()
    plain = np.array([_is_plain(each) and not text.isdecimal() for text, each in zip(texts, dates, strict=True)])
    return cells.mostly(plain) or (not cells.are_few and 10 * wrong.sum() < valid.sum())


def _require_one_order(cells: Cells, readings: dict[str, np.ndarray], chosen: str) -> None:
    """Nearly any 01/04/20 can be read year first, so that counts only where it brings the dates closer together."""
    days = readings[chosen]
    for order, other in readings.items():
        differs = (other < days) | (other > days)
        if np.isnan(other[cells.is_present]).any() or not differs.any():
            continue
        if order != "ymd" or np.nanmax(other) - np.nanmin(other) <= np.nanmax(days) - np.nanmin(days):
            index = int(differs.argmax())
            cells.refuse(
                index,
                f'"{cells.values[index]}" is ambiguous: it may be {spell_date(days[index])} or '
                f"{spell_date(other[index])}, and no other date of the column tells whether the day or the month comes "
                f"first. Set dataset.date_order to {chosen} or {order}",
            )


def _require_none_swapped(cells: Cells, dates: list[Spelt | None], open_: np.ndarray) -> None:
    """A spreadsheet that expects the other order converts the dates that it can misread, and leaves the rest."""
    converted = [each.numbers[2] for each, timed in zip(dates, cells.timed, strict=True) if each and timed]
    left = (max(each.numbers[:2]) for each in dates if each and each.order is None)
    if converted and max(converted) <= 12 and min(left, default=0) > 12:
        cells.require(
            open_,
            "is text, and every date that is not has a day up to 12. A spreadsheet has probably swapped their days and "
            "months. Export the column again as 2020-04-30",
        )


def _durations(cells: Cells) -> np.ndarray | None:
    declared = cells.declared.type is not None
    if not declared and all(np.isnan(duration(each)) for each in _sample(cells) if isinstance(each, str)):
        return None
    texts = [str(each) for each in np.where(cells.is_present, cells.values, "")]
    days = np.array([duration(text) for text in texts])
    valid = ~np.isnan(days)
    if declared:  # a plain number counts days
        numbers = np.array([key if isinstance(key := level_key(text), float) else np.nan for text in texts])
        days = np.where(valid, days, numbers)
    else:
        plain = valid & (cells.timed | np.array([text.count(":") == 2 for text in texts]))
        many = not cells.are_few and 10 * (cells.is_present & ~valid).sum() < valid.sum()
        if not (cells.mostly(plain) or many):
            return None
    cells.require(cells.is_present & ~(np.abs(days) < _LONGEST), f"is no duration, such as 3 days or 1:30:00. {MEND}")
    if any(map(_LACKS_SECONDS.fullmatch, texts)):
        cells.note("times like 12:30 are read as hours and minutes. If they are not, save them as in 0:12:30")
    return days

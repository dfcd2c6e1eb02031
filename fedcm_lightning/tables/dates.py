"""Dates as people write them: 2020-04-01, 1/4/20 3:04 pm, 01Apr2020, April 1st, 2020, 20200401 or 2020Q2."""

import re
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple

import numpy as np

from fedcm_lightning.tables.labels import FULL_WIDTH

ORDERS = ("dmy", "mdy", "ymd")
YEARS = range(1700, 2200)  # beyond them a date is a placeholder or a slip

_MONTHS = (
    "january januar jänner janvier enero gennaio janeiro januari",
    "february februar février febrero febbraio fevereiro februari",
    "march märz mrz mars marzo março maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre diciembre dicembre dezembro",
)
_MONTH = {
    name[:letters]: number
    for number, names in enumerate(_MONTHS, start=1)
    for name in names.split()
    for letters in range(3, len(name) + 1)
    if name[:letters] != "jui"
}
_ISO = re.compile(r"[0-9]{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
_ZONE = r"(?:z|utc|gmt|(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)"
_CLOCK = re.compile(
    r"(?:t|:|,? (?:at )?)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?"
    rf"(?:(?P<half>[ap])\.?m\.?)? ?{_ZONE}?(?P<year> \d{{4}})?$"
)
_FILLER = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th|er)\b| (of|de)(?= )")
_SPACED = r"[-/., ]{0,2}"
_WORD = r"(?P<m>[^\W\d_]{3,})"
_YEAR = r"(?P<y>\d{4}|'?\d\d)"
_FIXED = tuple(
    map(
        re.compile,
        (
            r"(?P<y>\d{4})([-/. ]|\. )(?P<m>\d\d?)\2(?P<d>\d\d?)\.?",
            r"(?P<y>(?:19|20)\d\d)(?P<m>\d\d)(?P<d>\d\d)",
            r"(?P<y>\d{4}) ?[年년] ?(?P<m>\d\d?) ?[月월] ?(?P<d>\d\d?) ?[日일]",
            rf"(?P<d>\d\d?){_SPACED}{_WORD}{_SPACED}{_YEAR}",
            rf"{_WORD}{_SPACED}(?P<d>\d\d?)[-/., ]{{1,2}}{_YEAR}",
            rf"(?P<y>\d{{4}}){_SPACED}{_WORD}{_SPACED}(?P<d>\d\d?)",
        ),
    )
)
_OPEN = re.compile(r"(\d\d?)([-/.]|\. )(\d\d?)\2(\d{4}|\d\d)")
_PERIODS = tuple(
    map(
        re.compile,
        (
            r"(?P<y>\d{4})[-/m](?P<m>0?[1-9]|1[0-2])",
            r"(?P<m>0?[1-9]|1[0-2])[-/](?P<y>\d{4})",
            rf"{_WORD}{_SPACED}(?P<y>\d{{4}})",
            rf"(?P<y>\d{{4}}){_SPACED}{_WORD}",
            r"(?P<y>\d{4})[- ]?q(?P<q>[1-4])",
            r"q(?P<q>[1-4])[-/ ]?(?P<y>\d{4})",
            r"(?P<y>\d{4})-?w(?P<w>\d\d?)",
        ),
    )
)
_EPOCH, _DAY = datetime(1970, 1, 1), timedelta(days=1)


class Spelt(NamedTuple):
    """A date's three numbers, whose `order` is None where only its column can tell."""

    numbers: tuple[int, int, int]
    order: str | None
    clock: float = 0.0  # days since midnight, in UTC if a zone is stated
    short_year: bool = False
    period: bool = False  # a week, a month or a quarter, which stands for its first day


def spelt(text: str) -> Spelt | None:
    """The parts of what is shaped like a date.

    >>> spelt("01Apr2020:18:00:00")[:3], spelt("1/4/2020")[:2]
    (((2020, 4, 1), 'ymd', 0.75), ((1, 4, 2020), None))
    """
    if _ISO.fullmatch(text):
        try:
            at = datetime.fromisoformat(text)
        except ValueError:
            return Spelt((0, 0, 0), "ymd")
        return Spelt((at.year, at.month, at.day), "ymd", (at - datetime(at.year, at.month, at.day)) / _DAY)
    if not 5 < len(text) < 60:
        return None
    text, clock = _FILLER.sub("", text.translate(FULL_WIDTH).casefold()), 0.0
    if found := _CLOCK.search(text):
        text, clock = text[: found.start()] + (found["year"] or ""), _clock(found)
    if found := _OPEN.fullmatch(text):
        return Spelt((int(found[1]), int(found[3]), int(found[4])), None, clock, len(found[4]) == 2)
    for pattern in (*_FIXED, *_PERIODS):
        if found := pattern.fullmatch(text):
            return _named(found.groupdict(), clock)
    return None


def as_days(dates: Sequence[Spelt | None], order: str) -> np.ndarray:
    """Days since 1970, with `order` for those that leave it open. NaN where that gives no date."""
    latest = latest_year()
    return np.array([np.nan if each is None else _days(each, order, latest) for each in dates], dtype=np.float64)


def latest_year() -> int:
    """The last of the hundred years that two digits stand for: studies have birth dates, and few dates ahead."""
    return date.today().year + 1


def spell_date(days: float) -> str:
    """
    >>> spell_date(18353), spell_date(18353.75)
    ('2020-04-01', '2020-04-01 18:00:00')
    """
    return str(_EPOCH + timedelta(seconds=round(days * 86_400))).removesuffix(" 00:00:00")


def _named(parts: dict[str, str], clock: float) -> Spelt | None:
    digits, name = parts["y"].lstrip("'"), parts.get("m", "1")
    year, month = int(digits), int(name) if name.isdecimal() else _MONTH.get(name)
    if month is None:
        return None
    if "d" in parts:
        return Spelt((year, month, int(parts["d"])), "ymd", clock, len(digits) == 2)
    if "w" in parts:
        try:
            return Spelt(date.fromisocalendar(year, int(parts["w"]), 1).timetuple()[:3], "ymd", period=True)
        except ValueError:
            return None
    return Spelt((year, 3 * int(parts["q"]) - 2 if "q" in parts else month, 1), "ymd", period=True)


def _clock(found: re.Match[str]) -> float:
    hour, minute, second = int(found["hour"]), int(found["minute"]), float((found["second"] or "0").replace(",", "."))
    if hour > (12 if found["half"] else 24) or minute > 59 or second >= 61:
        return np.nan
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"] == "p")
    ahead = (60 * int(found["hours"] or 0) + int(found["minutes"] or 0)) * (-1 if found["sign"] == "-" else 1)
    return (3600 * hour + 60 * (minute - ahead) + second) / 86_400


def _days(each: Spelt, order: str, latest: int) -> float:
    parts = dict(zip(each.order or order, each.numbers, strict=True))
    year = parts["y"]
    if each.short_year:
        year = latest - (latest - year) % 100
    try:
        return (datetime(year, parts["m"], parts["d"]) - _EPOCH).days + each.clock if year in YEARS else np.nan
    except ValueError:
        return np.nan

"""Dates as people write them: 2020-04-01, 1/4/20 3:04 pm, 01Apr2020, April 1st, 2020, 20200401 or 2020Q2.

Babel names the months and dateutil reads the time of day. The shapes of a day are listed here, because dateutil and
pandas swap a day and a month that don't fit, cell by cell and without saying so.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from babel.dates import get_month_names
from dateutil.parser import parse

from fedcm_lightning.tables.labels import FULL_WIDTH

ORDERS = ("dmy", "mdy", "ymd")
YEARS = range(1700, 2200)  # beyond them a date is a placeholder or a slip

_LOCALES = ("en", "de", "de_AT", "fr", "es", "it", "pt", "nl")
_ISO = re.compile(r"[0-9]{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?)?")
_CLOCK = re.compile(
    r"(?:t|:|,? (?:at )?)(?P<minute>\d\d?:\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap]\.?m\.?)? ?"
    r"(?:z|utc|gmt|(?P<offset>[+-]\d\d(?::?\d\d)?))?(?P<year> \d{4})?$"
)
_FILLER = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th|er)\b| (of|de)(?= )")
_SPACED, _WORD, _YEAR = r"[-/., ]{0,2}", r"(?P<m>[^\W\d_]{3,})", r"'?(?P<y>\d{4}|\d\d)"
_OPEN = re.compile(r"(\d\d?)([-/.]|\. )(\d\d?)\2(\d{4}|\d\d)")
_SHAPES = (  # without a day, each is a period
    r"(?P<y>\d{4})([-/. ]|\. )(?P<m>\d\d?)\2(?P<d>\d\d?)\.?",
    r"(?P<y>(?:19|20)\d\d)(?P<m>\d\d)(?P<d>\d\d)",
    r"(?P<y>\d{4}) ?[年년] ?(?P<m>\d\d?) ?[月월] ?(?P<d>\d\d?) ?[日일]",
    rf"(?P<d>\d\d?){_SPACED}{_WORD}{_SPACED}{_YEAR}",
    rf"{_WORD}{_SPACED}(?P<d>\d\d?)[-/., ]{{1,2}}{_YEAR}",
    rf"(?P<y>\d{{4}}){_SPACED}{_WORD}(?:{_SPACED}(?P<d>\d\d?))?",
    rf"{_WORD}{_SPACED}(?P<y>\d{{4}})",
    r"(?P<y>\d{4})[-/m](?P<m>0?[1-9]|1[0-2])",
    r"(?P<m>0?[1-9]|1[0-2])[-/](?P<y>\d{4})",
    r"(?P<y>\d{4})[- ]?q(?P<q>[1-4])",
    r"q(?P<q>[1-4])[-/ ]?(?P<y>\d{4})",
    r"(?P<y>\d{4})-?w(?P<w>\d\d?)",
)
_PATTERNS = tuple(map(re.compile, _SHAPES))
_EPOCH, _DAY = datetime(1970, 1, 1, tzinfo=UTC), timedelta(days=1)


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
        with suppress(ValueError):
            at = datetime.fromisoformat(text)
            midnight = datetime(at.year, at.month, at.day, tzinfo=at.tzinfo and UTC)
            return Spelt((at.year, at.month, at.day), "ymd", (at - midnight) / _DAY)
    if not 5 < len(text) < 60:
        return None
    text, clock = _FILLER.sub("", text.translate(FULL_WIDTH).casefold()), 0.0
    if found := _CLOCK.search(text):
        minute, second, half, offset, year = found.groups("")
        text, seconds = text[: found.start()] + year, float(second.replace(",", ".") or 0)
        clock = (_minute(minute + half + offset) + seconds) / 86_400 if seconds < 61 else np.nan
    if found := _OPEN.fullmatch(text):
        return Spelt((int(found[1]), int(found[3]), int(found[4])), None, clock, len(found[4]) == 2)
    for shape in _PATTERNS:
        if found := shape.fullmatch(text):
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
    return f"{_EPOCH + timedelta(seconds=round(days * 86_400)):%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")


@cache
def _months() -> dict[str, int]:
    """Each month's number, by its names and by their first three or more letters."""
    names = [each for locale in _LOCALES for each in get_month_names(locale=locale).items()]
    names += [(3, "mrz"), (3, "mrt")]  # March, as German and Dutch spreadsheets shorten it
    months = {name[:end].casefold(): number for number, name in names for end in range(3, len(name) + 1)}
    del months["jui"]  # juin or juillet
    return months


def _named(parts: dict[str, str], clock: float) -> Spelt | None:
    year, name = int(parts["y"]), parts.get("m", "1")
    if (month := int(name) if name.isdecimal() else _months().get(name)) is None:
        return None
    if parts.get("d"):
        return Spelt((year, month, int(parts["d"])), "ymd", clock, len(parts["y"]) == 2)
    if "w" in parts:
        try:
            return Spelt(date.fromisocalendar(year, int(parts["w"]), 1).timetuple()[:3], "ymd", period=True)
        except ValueError:
            return None
    return Spelt((year, 3 * int(parts["q"]) - 2 if "q" in parts else month, 1), "ymd", period=True)


@lru_cache(maxsize=2**14)  # dateutil is slow, and a day has few minutes
def _minute(text: str) -> float:
    """A time such as "3:04pm+02", as seconds since midnight in UTC."""
    if text.startswith("24:") and "m" not in text:
        return 86_400 + _minute(f"0{text[2:]}")
    try:
        return (parse(text, default=_EPOCH) - _EPOCH).total_seconds()
    except ValueError:
        return np.nan


def _days(each: Spelt, order: str, latest: int) -> float:
    parts = dict(zip(each.order or order, each.numbers, strict=True))
    year = latest - (latest - parts["y"]) % 100 if each.short_year else parts["y"]
    try:
        return (date(year, parts["m"], parts["d"]) - _EPOCH.date()).days + each.clock if year in YEARS else np.nan
    except ValueError:
        return np.nan

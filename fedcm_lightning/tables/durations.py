"""Durations as people write them: 3 days, 1h 30min, 26:15:00, 2 days 04:00:00 or P1DT6H.

pandas is no help here: it has no months or years, and takes "1-2 days" as -12 days and P1M as a minute.
"""

import math
import re

_DAYS_IN = {
    name: days
    for names, days in {
        "y yr yrs year years": 365.25,
        "mo mos mon mons month months": 365.25 / 12,
        "w wk wks week weeks": 7.0,
        "d day days": 1.0,
        "h hr hrs hour hours": 1 / 24,
        "min mins minute minutes": 1 / 1440,
        "s sec secs second seconds": 1 / 86_400,
        "ms": 1 / 86_400_000,
    }.items()
    for name in names.split()
}
_AMOUNT = r"(\d+(?:\.\d+|,\d\d?)?)"
_TERM = re.compile(rf"{_AMOUNT} ?([a-z]+),? ?(?:and )?")
_SPELT = re.compile(
    r"(?P<minus>-)?(?P<terms>(?:\d+(?:\.\d+|,\d\d?)? ?[a-z]++,? ?(?:and )?){0,7})"
    r"(?:\+?(?P<hours>\d+):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?(?: ?(?P<half>[ap])m)?)?"
)
_ISO = re.compile(r"(-?)p((?:[\d.]+[ymwd])*)(?:t((?:[\d.]+[hms])+))?")


def duration(text: str) -> float:
    """In days; NaN where `text` is none. A time of day counts from midnight.

    >>> [duration(each) for each in ("1 week 2 days", "36:00:00", "P1DT6H", "-1 days +18:00:00", "5 m")]
    [9.0, 1.5, 1.25, -0.25, nan]
    """
    text = text.casefold()
    if iso := _ISO.fullmatch(text):
        text = iso[1] + iso[2].replace("m", "mo") + (iso[3] or "").replace("m", "min")
    if len(text) > 60 or not (found := _SPELT.fullmatch(text)) or not (found["terms"] or found["hours"]):
        return math.nan
    terms = _TERM.findall(found["terms"])
    lengths = [_DAYS_IN.get(unit, math.nan) for _, unit in terms]
    if len(terms) > 1:  # an "m" alone may be minutes, months or metres
        m = _DAYS_IN["mo" if terms[0][1].startswith("y") else "min"]
        lengths = [m if unit == "m" else length for (_, unit), length in zip(terms, lengths, strict=True)]
    days = sum(float(amount.replace(",", ".")) * length for (amount, _), length in zip(terms, lengths, strict=True))
    hours = int(found["hours"] or 0)
    hours = hours % 12 + 12 * (found["half"] == "p") if found["half"] else hours
    clock = (3600 * hours + 60 * int(found["minutes"] or 0) + float(found["seconds"] or 0)) / 86_400
    # Python and pandas write minus six hours as "-1 days +18:00:00".
    return days + clock if not found["minus"] else clock - days if terms else -clock

"""The files of Stata, SPSS and SAS, with their dates, their missing codes and the labels of their values."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError
from fedcm_lightning.tables.limits import enforce_size
from fedcm_lightning.tables.settings import TableSettings

_READERS = {
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".por": ("SPSS", "read_por"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS", "read_xport"),
}
STATISTICAL = tuple(_READERS)
CATALOG = ".sas7bcat"

# A time is a number with a display format: which formats, the milliseconds or months that 1 is, and what 0 is.
# pyreadstat knows fewer of them, and wraps a duration round at 24 hours.
_SECOND, _DAY = np.timedelta64(1000, "ms"), np.timedelta64(86_400_000, "ms")
_1960, _1582 = np.datetime64("1960-01"), np.datetime64("1582-10-14")
_TIMES: dict[str, list[tuple[str, Any, Any]]] = {
    "Stata": [
        (r"%-?tc(hh|Hh).*", np.timedelta64(1, "ms"), None),
        (r"%-?tc.*", np.timedelta64(1, "ms"), _1960),
        (r"%-?t?d.*", _DAY, _1960),
        (r"%-?tm.*", np.timedelta64(1, "M"), _1960),
        (r"%-?tq.*", np.timedelta64(3, "M"), _1960),
        (r"%-?th.*", np.timedelta64(6, "M"), _1960),
    ],
    "SPSS": [
        (r"[dm]?time[\d.]*", _SECOND, None),
        (r"([aejs]?date|datetime|ymdhms|moyr|qyr|wkyr)[\d.]*", _SECOND, _1582),
    ],
    "SAS": [
        (r"(time|timeampm|tod|hhmm|mmss|hour|nltime|nltimap|(is|nd|[be])8601(t[mxz]|lz))[\d.]*", _SECOND, None),
        (r"(datetime|dateampm|mdyampm|dt(date|monyy|wkdatx|year|yyqc|weekv))[\d.]*", _SECOND, _1960),
        (r"(nldatm[a-z]{0,4}|[a-z]{3}dfdt|(is|nd|[be])8601(d[tnxz]|lx))[\d.]*", _SECOND, _1960),
        (r"(date|nldate[a-z]{0,3}|monyy|yymon|(week|word)dat[ex]|(is|nd|[be])8601da)[\d.]*", _DAY, _1960),
        (r"(ddmmyy|mmddyy|yymmdd|mmyy|yymm|yyqr?)[bcdnps]?[\d.]*", _DAY, _1960),
        (r"(day|downame|weekday|(yy)?week[uvw]|month|monname|qtrr?|year|julday|julian|pdjul[gi])[\d.]*", _DAY, _1960),
        (r"([a-z]{3}df(dd|de|dn|dwn|mn|my|wdx|wkx)|nengo|minguo|hdate|hebdate)[\d.]*", _DAY, _1960),
    ],
}


@dataclass(frozen=True)
class ValueLabels:
    by_code: dict[Any, str]
    ordinal: bool


def read_statistical(path: Path, settings: TableSettings) -> tuple[pd.DataFrame, dict[str, ValueLabels]]:
    """The codes, NaN where the file says that one is missing, and the labels of each column that has any."""
    import pyreadstat

    program, reader = _READERS[path.suffix.lower()]
    read, options = getattr(pyreadstat, reader), {}
    if settings.encoding != TableSettings.encoding and reader != "read_por":
        options["encoding"] = settings.encoding
    try:
        if reader == "read_xport" and path.stat().st_size % 80:  # it has no row count, but records of 80 bytes
            raise ValueError("it is cut short")
        _, about = read(path, metadataonly=True, **options, **{"user_missing": True} if reader == "read_sav" else {})
        enforce_size(path.name, about.number_rows or 0, about.number_columns or 0)
        frame, _ = read(path, disable_datetime_conversion=True, **options)
        labels = about.variable_value_labels
        catalogs = (path.with_suffix(CATALOG), path.with_name(f"formats{CATALOG}"))  # SAS keeps its labels apart
        if program == "SAS" and (catalog := next(filter(Path.exists, catalogs), None)):
            formats = pyreadstat.read_sas7bcat(catalog, options.get("encoding"))[1].value_labels
            shown = about.original_variable_types
            named = {name: str(each).upper().rstrip("0123456789.") for name, each in shown.items()}
            labels = {name: formats[each] for name, each in named.items() if each in formats}
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OSError, ValueError) as error:
        raise DataError(
            f"{path.name} can't be read as {program}: {error}. If its text isn't UTF-8, set dataset.encoding; "
            "otherwise export it again."
        ) from error
    for name in frame:
        if about.readstat_variable_types[name] != "string":
            frame[name] = _numbers(frame[name], program, about.original_variable_types[name] or "")
        if about.readstat_variable_types[name] == "float" and frame[name].dtype.kind == "f":
            frame[name] = frame[name].astype(np.float32)
    return frame, {name: _labels(name, each, about) for name, each in labels.items() if name in frame}


def _numbers(cells: pd.Series, program: str, shown_as: str) -> pd.Series:
    numbers = cells.astype(np.float64)
    if program == "Stata" and re.match(r"%-?tw", shown_as):  # its years have 52 weeks, and the last one is longer
        years, weeks = np.divmod(np.floor(numbers.to_numpy()), 52)
        return pd.Series((_1960 + years.astype("m8[Y]")).astype("M8[ms]") + (7 * weeks).astype("m8[D]"))
    for pattern, unit, origin in _TIMES[program]:
        if re.fullmatch(pattern, shown_as, re.IGNORECASE):
            lengths = np.rint(numbers.to_numpy() * unit.astype(np.int64)).astype(unit.dtype)
            return pd.Series(lengths if origin is None else (origin + lengths).astype("datetime64[ms]"))
    return numbers


def _labels(name: str, by_code: dict[Any, str], about: Any) -> ValueLabels:
    """Without those of missing codes. Stata's and SAS's are letters in a column of numbers."""
    ranges, is_text = about.missing_ranges.get(name, ()), about.readstat_variable_types[name] == "string"
    codes = [code for code in by_code if isinstance(code, str) == is_text]
    kept = sorted(code for code in codes if not any(each["lo"] <= code <= each["hi"] for each in ranges))
    return ValueLabels({code: by_code[code] for code in kept}, about.variable_measure.get(name) == "ordinal")

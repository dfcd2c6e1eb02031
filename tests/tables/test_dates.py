"""Dates and durations in any spelling give the column that they were written from, or a message."""

import json
from datetime import time

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.errors import ConfigError, DataError, FedcmWarning, QueryError
from fedcm_lightning.tables import Schema, TableSettings, agree, prepare_sites, read_sites, summarise, write_table
from fedcm_lightning.tables.types.date import days

pytestmark = pytest.mark.filterwarnings("error::fedcm_lightning.FedcmWarning")

RNG = np.random.default_rng(0)
NUMBERS = RNG.integers(16_000, 20_000, 60)
DAYS = pd.Series(pd.to_datetime(NUMBERS, unit="D"))
MOMENTS = DAYS + pd.to_timedelta(RNG.integers(1440, size=60), "min")
LENGTHS = pd.Series(pd.to_timedelta(RNG.integers(-3000, 9000, 60), "min"))
FRENCH = "janv. févr. mars avr. mai juin juil. août sept. oct. nov. déc."


def cleaned(cells, **options):
    return prepare_sites(pd.DataFrame({"x": cells}), TableSettings(**options))["site_1"]["x"]


def column_of(*sites, types=None):
    tables = prepare_sites([pd.DataFrame({"x": each}) for each in sites], TableSettings(types=types))
    schema = agree({site: summarise(table, types) for site, table in tables.items()}, ["x"], types)
    return Schema.from_dict(json.loads(json.dumps(schema.to_dict())))["x"]


@pytest.mark.parametrize(
    "cells",
    [
        *map(DAYS.dt.strftime, ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m-%d-%Y", "%Y%m%d"]),
        *map(DAYS.dt.strftime, ["%d%b%Y", "%d-%b-%Y", "%B %d, %Y", "%A, %d %B %Y", "%Y %b %d", "%Y年%m月%d日"]),
        DAYS.dt.strftime("%d%b%Y").str.upper(),
        DAYS.dt.strftime("%Y%m%d").astype(int),
        [f"{day.month}/{day.day}/{day.year}" for day in DAYS],
        [f"{day.day}th of {day:%B %Y}" for day in DAYS],
        [f"{day.day} {FRENCH.split()[day.month - 1]} {day.year}" for day in DAYS],
        [f"{day:%Y-%m-%d}" if row % 2 else f"{day:%d %b %Y}" for row, day in enumerate(DAYS)],
        DAYS,
        DAYS.dt.date,
        DAYS.dt.to_period("D"),
        DAYS.astype("date32[pyarrow]"),
    ],
    ids=lambda cells: repr(cells[0]),
)
def test_dates(cells):
    assert days(cleaned(cells)).tolist() == NUMBERS.tolist()


@pytest.mark.parametrize(
    "cells",
    [
        *map(MOMENTS.dt.strftime, ["%Y-%m-%dT%H:%M:%S.%fZ", "%m/%d/%Y %I:%M %p", "%d%b%Y:%H:%M:%S", "%a %b %d %X %Y"]),
        (zoned := MOMENTS.dt.tz_localize("UTC").dt.tz_convert("America/St_Johns")),
        zoned.astype(str),
    ],
    ids=lambda cells: repr(cells[0]),
)
def test_moments(cells):
    assert cleaned(cells).tolist() == MOMENTS.tolist()


@pytest.mark.parametrize(
    "text", ["1. März 2020", "01-Mrz-2020", "1 mrt 2020", "1er mars 2020", "1 de março de 2020", "1 marzo 2020"]
)
def test_months_in_other_languages(text):
    assert cleaned([text])[0] == pd.Timestamp(2020, 3, 1)


@pytest.mark.parametrize("day", ["2020-04-01", "01Apr2020"])
@pytest.mark.parametrize(
    ("clock", "moment"),
    [
        ("24:00", "2020-04-02"),
        ("12:00 a.m.", "2020-04-01"),
        ("00:30:05.25+02", "2020-03-31 22:30:05.25"),
        ("3:04:05,5 PM -0330", "2020-04-01 18:34:05.5"),
        ("15:04 GMT", "2020-04-01 15:04"),
    ],
)
def test_times_of_day(day, clock, moment):
    assert cleaned([f"{day} {clock}"])[0] == pd.Timestamp(moment)


@pytest.mark.parametrize("spelling", ["%d/%m/%y", "%m/%d/%y", "%d-%b-%y"])
def test_short_years_are_read_with_a_warning(spelling):
    born = pd.concat([DAYS, pd.Series([pd.Timestamp("1955-03-20")])], ignore_index=True)
    with pytest.warns(FedcmWarning, match="two digits"):
        assert cleaned(born.dt.strftime(spelling)).tolist() == born.tolist()


@pytest.mark.parametrize(("spelling", "period"), [("%Y-%m", "M"), ("%b %Y", "M"), ("%YQ%q", "Q"), ("%G-W%V", "W")])
def test_a_period_is_its_first_day(spelling, period):
    periods = DAYS.dt.to_period(period)
    spelt = (periods if period == "Q" else periods.dt.start_time).dt.strftime(spelling)  # periods know no %G
    assert cleaned(spelt).tolist() == periods.dt.start_time.tolist()


@pytest.mark.parametrize(
    "spell",
    [lambda each: each, str, lambda each: str(each.to_pytimedelta()), lambda each: f"{each.value // 6e10:g} min"],
)
def test_durations(spell):
    assert cleaned(LENGTHS.map(spell)).tolist() == LENGTHS.tolist()


def test_more_durations():
    lengths = LENGTHS.abs()
    assert cleaned(lengths.map(pd.Timedelta.isoformat)).tolist() == lengths.tolist()
    assert days(cleaned(["1h 30m", "2 weeks", "1 day", "1y 6m", "NA"]))[:4].tolist() == [0.0625, 14, 1, 547.875]
    assert days(cleaned(["P1M", "P1.5D", "1,5 h", "1 year"])).tolist() == [365.25 / 12, 1.5, 0.0625, 365.25]
    assert days(cleaned([time(6), time(18)])).tolist() == [0.25, 0.75]
    assert days(cleaned([2, "12 h"], types={"x": "duration"})).tolist() == [2, 0.5]
    with pytest.warns(FedcmWarning, match="hours and minutes"):
        assert days(cleaned(["6:00", "12:00", "18:00", "0:00"])).tolist() == [0.25, 0.5, 0.75, 0]


@pytest.mark.parametrize(
    "labels", [["6 months", "12 months"], ["May 2020", "May 2021"], ["1:10", "1:20", "1:40"], ["1.2.10", "1.3.11"]]
)
def test_a_few_recurring_labels_stay_labels(labels):
    assert cleaned(labels * 9).tolist() == labels * 9


def test_settings_settle_and_mark_dates():
    assert cleaned(["01/04/2020"], date_order="dmy")[0] == cleaned(["04/01/2020"], date_order="mdy")[0]
    assert cleaned(["01/04/2020"], date_order="dmy")[0] == pd.Timestamp(2020, 4, 1)
    assert cleaned(["01Apr2020"], types={"x": "categorical"})[0] == "01Apr2020"
    assert cleaned(np.array(["2020-01-01", "9999-12-31"], "M8[s]"), missing=["9999-12-31"]).count() == 1
    assert cleaned([20_200_431.0, 20_150_000.0, 20_200_401.0]).dtype == float
    with pytest.warns(FedcmWarning, match="1900-01-01.*dataset.missing"):
        cleaned(["2020-01-01", "1900-01-01"])
    with pytest.raises(ConfigError, match="dmy, mdy, ymd"):
        cleaned(DAYS, date_order="day")


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["01/01/2020", "01/04/2020"], {}, 'row 1: "01/04/2020" is ambiguous.*2020-04-01 or 2020-01-04.*date_order'),
        (DAYS.dt.strftime("%y-%m-%d"), {}, "ambiguous.*ymd"),
        (["13/04/2020", "14/04/2020", "04/15/2020"], {}, 'row 2: "04/15/2020" is no date in the order dmy'),
        (["13/04/2020"], {"date_order": "mdy"}, "no date in the order mdy"),
        (["2020-01-01", "9999-12-31"], {}, "row 1.*no date"),
        (["2020-01-01", "2020-13-01"], {}, "row 1.*no date"),
        (["2020-01-01", "2020-01-01 13:00 pm"], {}, "row 1.*no date"),
        (["2020-01-01", "2020-01-01 13:00+99"], {}, "row 1.*no date"),
        (["1 day", "1-2 days"], {"types": {"x": "duration"}}, "row 1.*no duration"),
        (["2020-01-01", "2020-01-02", "unknown"], {}, 'row 2: "unknown".*dataset.missing'),
        (["2020-01-01", "2020-01-02", 43922], {}, "row 2: 43922 is a number"),
        ([43922], {"types": {"x": "date"}}, "is a number"),
        ([pd.Timestamp(2020, 1, 4), "13/04/2020"], {}, "swapped"),
        (["a", "b", "01Apr2020"], {}, "row 2.*is a date, unlike"),
        (DAYS.dt.strftime("%d. kuuta %m %Y"), {}, "looks like a date"),
        (DAYS, {"types": {"x": {"type": "date", "low": "2020-01-01"}}}, "outside its bounds"),
        (DAYS, {"types": {"x": "continuous"}}, "not a number"),
        (["1:00:00", "2:00:00", "long"], {}, "row 2.*no duration"),
    ],
)
def test_what_is_unclear_is_refused(cells, options, message):
    with pytest.raises(DataError, match=message):
        cleaned(cells, **options)


def test_sites_that_spell_dates_differently_agree_on_one_column():
    column = column_of(DAYS[:20].dt.strftime("%d/%m/%Y"), DAYS[20:40].dt.strftime("%m/%d/%Y"), DAYS[40:])
    assert (column.mean, column.std) == pytest.approx((NUMBERS.mean(), NUMBERS.std()))
    assert column.decode(column.encode(DAYS)).tolist() == DAYS.tolist()
    assert column.decode(np.array([np.nan])).isna().all()
    assert column.encode_value("1 April 2020") == column.encode_value(np.datetime64("2020-04-01"))
    assert column.spell(column.encode_value("1955-04-01")) == "1955-04-01"
    for value in (3, "01/04/2020", None):
        with pytest.raises(QueryError, match="takes a date"):
            column.encode_value(value)
    with pytest.raises(DataError, match="not at every site"):
        column_of(DAYS, NUMBERS)


def test_durations_and_constants_as_columns():
    column = column_of(LENGTHS.abs() / 10)
    assert (column.low, column.high) == (0, None)
    assert column.encode_value("36 hours") == column.encode_value(1.5)
    column = column_of(MOMENTS[[0, 0]])
    assert column.decode(column.encode(MOMENTS[:1]))[0] == MOMENTS[0]


def test_a_released_summary_hides_a_lone_date(summaries):
    table = pd.DataFrame({"x": DAYS[[0] * 30 + [1]].to_numpy()})
    summary = summaries({"a": table}).sites["a"].columns["x"]
    assert (summary.type, summary.mean, summary.variance) == ("date", NUMBERS[0], 0)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.xlsx"])
def test_written_times_are_read_back(tmp_path, name):
    frame, path = pd.DataFrame({"day": DAYS.where(DAYS.index > 0), "at": MOMENTS, "long": LENGTHS}), tmp_path / name
    if name == "a.xlsx":
        (frame := frame[["day", "at"]]).to_excel(path)
    else:
        write_table(frame, path)
    assert read_sites(TableSettings(path=str(path)))["a"].to_dict() == frame.to_dict()

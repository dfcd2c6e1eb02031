"""How a long table is read. Nothing here trains."""

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.errors import FedcmError
from fedcm_lightning.tables.cleaning import reading_notes
from fedcm_lightning.tables.columns import TIME, UNIT
from tests.tables.test_eligibility import read

GRAPH = "L -> A -> death\nL[-1] -> L\nA[-1] -> L"
LONG = {"unit": "id", "time": "visit", "types": {"death": {"type": "survival", "event": "died"}}}
ROWS = pd.DataFrame(
    [
        (who, visit, who + visit / 7, visit // 2, 1 * (who % 2 and visit == 3))
        for who in range(20)
        for visit in range(4)
    ],
    columns=["id", "visit", "L", "A", "died"],
)


def periods(rows, **more):
    (found,) = read({"north": rows}, GRAPH, **LONG | more).values()
    found = found.assign(id=found[UNIT].astype(float), died=found.death.astype(float), A=found.A.astype(float))
    return found.sort_values(["id", TIME])[["id", TIME, "L", "A", "died"]].to_numpy(float)


def test_rows_in_any_order_and_events_as_words_read_alike():
    other = ROWS.sample(frac=1, random_state=0).assign(died=lambda rows: rows.died.map({0: "no", 1: "yes"}))
    assert periods(other) == pytest.approx(ROWS.to_numpy(float))


def test_a_table_that_is_split_at_random_keeps_its_units_whole():
    sites = read(ROWS, GRAPH, **LONG, sites=3)
    assert len(sites) == 3 and sum(each[UNIT].nunique() for each in sites.values()) == 20


def test_dates_count_from_each_units_first():
    dated = ROWS.assign(visit=pd.Timestamp("2020-01-13") + pd.to_timedelta(7 * ROWS.visit + 3 * ROWS.id, "D"))
    assert periods(dated) == pytest.approx(ROWS.assign(visit=7 * ROWS.visit).to_numpy(float))


def test_start_and_stop_rows_are_cut_into_periods():
    spells = ROWS.assign(stop=ROWS.visit + 1).groupby(["id", "A"], as_index=False)
    spells = spells.agg(visit=("visit", "min"), stop=("stop", "max"), L=("L", "first"), died=("died", "max"))
    spells["stop"] -= 0.7 * spells.died
    truth = ROWS.assign(L=ROWS.groupby(["id", "A"]).L.transform("first"))
    assert periods(spells, stop="stop", period=1) == pytest.approx(truth.to_numpy(float))


def test_a_unit_is_judged_by_its_first_row():
    assert {*periods(ROWS, where="L < 9.1")[:, 0]} == {*range(10)} and len(periods(ROWS, where="L < 9.1")) == 40


def test_a_missing_cell_takes_the_last_value_and_says_so():
    gapped = ROWS.assign(L=ROWS.L.mask(ROWS.visit == 2))
    assert periods(gapped)[:, 2] == pytest.approx(gapped.L.ffill())
    assert [each.code for each in reading_notes(read({"north": gapped}, GRAPH, **LONG))] == ["carried_forward"]


@pytest.mark.parametrize(
    ("rows", "more", "reason"),
    [
        (pd.concat([ROWS, ROWS[:1].assign(L=5.0)]), {}, "same unit"),
        (ROWS.drop(index=1), {}, "a gap"),
        (ROWS.drop(index=0), {}, "where others start"),
        (ROWS.assign(died=ROWS.died.mask(ROWS.index == 1, 1)), {}, "after their unit's event"),
        (ROWS.assign(visit=ROWS.visit.mask(ROWS.index == 1, np.nan)), {}, "no number or date"),
        (ROWS.assign(stop=ROWS.visit + 1.5), {"stop": "stop", "period": 1}, "overlap"),
        (ROWS.assign(stop=ROWS.visit + 0.5), {"stop": "stop", "period": 1}, "leaves a gap"),
        (ROWS.assign(stop=ROWS.visit + 1), {"stop": "stop"}, "dataset.period"),
        (ROWS.assign(stop=ROWS.visit + 1), {"stop": "stop", "period": 1e-9}, "limit"),
        (
            ROWS.assign(death=1 * (ROWS.visit == ROWS.id % 5)).query("visit <= id % 5"),
            {"types": None},
            "as after an event",
        ),
        (ROWS.drop(columns="visit"), {}, "visit"),
        (ROWS, {"time": None}, "needs both"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_table_that_is_no_sequence_of_periods_says_why(rows, more, reason):
    with pytest.raises(FedcmError, match=reason):
        periods(rows, **more)

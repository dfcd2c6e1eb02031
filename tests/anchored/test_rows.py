"""Identifiers among the columns, and rows that depend on their neighbours."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import anchored

pytestmark = pytest.mark.filterwarnings("ignore::anchored.DiscoveryWarning")

ROWS = 600


def series(memory, seed, rows=2000):
    shocks = np.random.default_rng(seed).normal(size=(rows, 6))
    return pd.DataFrame(lfilter([1], [1, -memory], shocks, axis=0), columns=[*"abcdef"])


def about_neighbours(result):
    return [each for each in result.warnings if "neighbours" in each]


@pytest.mark.parametrize("memory", [0.6, 0.9, -0.8])
def test_unrelated_series_get_no_edges_and_a_warning(memory):
    for seed in range(5):
        table = series(memory, seed)
        sent = {"north": table[:1000], "south": table[1000:]}
        result = anchored.discover({site: json.loads(json.dumps(anchored.summarize(t))) for site, t in sent.items()})
        assert not result.cpdag.edges and result.rows == 2000
        assert 'Site "' in about_neighbours(result)[0] and '"a", "b"' in about_neighbours(result)[0]


def test_the_inflation_is_that_of_bartletts_formula():
    found = anchored.summarize(series(0.8, 0, 20_000))["autocorrelation"]["inflation"]
    assert found == pytest.approx((1 + 0.8**2) / (1 - 0.8**2), rel=0.1)


def test_a_real_edge_between_series_survives():
    table = series(0.8, 0).assign(b=lambda rows: rows.a + rows.b)
    assert set(anchored.discover(table).cpdag.edges) == {("a", "b"), ("b", "a")}


@pytest.mark.parametrize("beside", [{}, {"time": np.linspace(0, 1, 2000)}])
@pytest.mark.parametrize("drift", [0, 0.1])
def test_random_walks_are_refused_unless_the_user_vouches_for_the_rows(drift, beside):
    table = series(1, 0).add(drift * np.arange(2000), axis=0).assign(**beside)
    with pytest.raises(anchored.DiscoveryError, match=r"neighbours.*independent_rows"):
        anchored.discover(table)
    assert not about_neighbours(anchored.discover(table, independent_rows=True))


def test_repeated_visits_are_noticed():
    people = series(0, 0, 200)
    result = anchored.discover(people.loc[people.index.repeat(10)].reset_index(drop=True) + 0.3 * series(0, 1))
    assert about_neighbours(result) and not result.cpdag.edges


@pytest.mark.parametrize("keys", ["y", "kind", ["kind", "x"], "nearly_x"])
@pytest.mark.parametrize("ascending", [True, False])
def test_sorting_changes_nothing(keys, ascending):
    table = series(0, 0).rename(columns={"a": "x"}).assign(kind=np.random.default_rng(1).choice([*"pqr"], 2000))
    table["y"] = table.x + 2 * (table.kind == "q") + table.pop("b")
    table["z"], table["nearly_x"] = table.y + table.pop("c"), table.x + 0.1 * table.pop("d")
    found, plain = (
        anchored.discover(each.drop(columns="nearly_x"))
        for each in (table.sort_values(keys, ascending=ascending), table)
    )
    assert not about_neighbours(found) and found.to_text() == plain.to_text()


def test_one_series_alone_is_harmless():
    assert not about_neighbours(anchored.discover(series(0, 0).assign(a=series(1, 1).a)))


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("n", lambda draw: np.arange(ROWS)),
        ("n", lambda draw: 1000 + draw.permutation(ROWS)),
        ("n", lambda draw: draw.choice(10 * ROWS, ROWS, replace=False)),
        ("n", lambda draw: np.where(draw.random(ROWS) < 0.1, np.nan, 10 * np.arange(ROWS))),
        ("n", lambda draw: draw.integers(10**6, 10**7, ROWS)),
        ("n", lambda draw: draw.permutation(ROWS) // 3),
        ("PatientNo", lambda draw: draw.integers(200, size=ROWS)),
    ],
)
def test_an_identifier_is_refused_unless_the_user_vouches_for_it(name, numbers):
    table = series(0, 0, ROWS).assign(**{name: numbers(np.random.default_rng(0))})
    with pytest.raises(anchored.DiscoveryError, match=f'Site "north".*identifier in "{name}".*not_identifiers'):
        anchored.discover({"north": table})
    assert name in anchored.discover(table, not_identifiers=[name]).cpdag


@pytest.mark.parametrize("rows", [20, 100, 3000])
def test_whole_measurements_are_no_identifiers(rows):
    for draw in map(np.random.default_rng, range(10)):
        columns = {
            "age": draw.integers(18, 90, rows),
            "age_in_days": draw.integers(6000, 33_000, rows),
            "number_of_patients": draw.poisson(300, rows),
            "paid": np.sort(draw.lognormal(11, 1, rows).round()),
            "platelets": 1000 * draw.normal(250, 60, rows).round(),
            "visit": np.arange(rows) % 20 if rows > 20 else np.arange(rows) % 4,
        }
        assert "identifiers" not in anchored.summarize(pd.DataFrame(columns))


@pytest.mark.parametrize("setting", [{"not_identifiers": "a"}, {"not_identifiers": ["z"]}, {"independent_rows": "no"}])
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(anchored.DiscoveryError, match=next(iter(setting))):
        anchored.discover(series(0, 0, 50), **setting)

import json

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.tables import Discrete, Numeric, SiteSummary, agree, summarise


def sent(values, types=None):
    return json.dumps(summarise(pd.DataFrame({"x": values}), types).to_dict(), allow_nan=False)


def agreed(*sites, declared=None):
    types = {"x": declared}
    summaries = {str(site): SiteSummary.from_dict(json.loads(sent(each, types))) for site, each in enumerate(sites)}
    return agree(summaries, ["x"], types)["x"]


def cigarettes(rng, rows):
    return np.where(rng.random(rows) < 0.75, rng.choice([5, 10, 20, 20, 30, 40], rows), rng.integers(1, 41, rows))


@pytest.mark.parametrize("levels", [20, 128, 256])
@pytest.mark.parametrize("concentration", [0.1, 1, 100])
def test_codes_from_random_tables_are_categorical(levels, concentration):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        values = rng.choice(levels, 5000, p=rng.dirichlet(np.full(levels, concentration)))
        column = agreed(*np.split(values, 5))
        assert column.kind == "categorical"
        assert set(values) <= set(column.levels) <= set(range(levels))
        assert column.scores == column.levels


def test_a_site_that_sees_only_some_codes_does_not_make_them_quantities():
    rng = np.random.default_rng(0)
    assert agreed(rng.integers(0, 128, 4000), rng.integers(90, 128, 300), [77]).levels == tuple(range(128))


@pytest.mark.parametrize("rows", [150, 5000])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, rows: rng.integers(18, 90, rows),
        lambda rng, rows: rng.gamma(4, 6, rows).round(),
        lambda rng, rows: rng.normal(130, 18, rows).round(),
        lambda rng, rows: rng.poisson(30, rows),
        lambda rng, rows: rng.negative_binomial(1, 0.1, rows),
        cigarettes,
    ],
)
def test_whole_quantities_are_numeric(draw, rows):
    for seed in range(5):
        column = agreed(*np.split(draw(np.random.default_rng(seed), rows), 5))
        assert isinstance(column, Numeric)
        assert (column.integer, column.low, column.high, column.zero_spike) == (True, 0, None, False)


def test_scaling_equals_that_of_the_pooled_rows():
    rng = np.random.default_rng(0)
    sites = [1e9 + rng.normal(shift, 2, rows) for shift, rows in [(0, 7), (5, 900), (-3, 60)]]
    column, pooled = agreed(*sites), np.concatenate(sites)
    assert column.mean == pytest.approx(pooled.mean(), abs=1e-5)
    assert column.std == pytest.approx(pooled.std(), rel=1e-6)


def test_ranges_and_spikes_are_inferred():
    rng = np.random.default_rng(0)
    share, signed = agreed(rng.random(99)), agreed(rng.random(99), rng.normal(size=99))
    assert (share.low, share.high, signed.low, signed.high) == (0, 1, None, None)
    assert agreed(rng.lognormal(8, 1, 500) * (rng.random(500) < 0.9)).zero_spike
    assert not agreed(rng.normal(size=5000).round(1)).zero_spike


@pytest.mark.parametrize(
    ("sites", "kind", "levels", "scores"),
    [
        ([[1.0, 2.0], [2, 1]], "binary", (1, 2), (1, 2)),
        ([[True, True], [0, 1]], "binary", (0, 1), (0, 1)),
        ([["yes", "yes", "no"], ["Yes"]], "binary", ("no", "yes"), None),
        ([["drug", "placebo"]], "binary", ("placebo", "drug"), None),
        ([["treated", "control"]], "binary", ("control", "treated"), None),
        ([["insured", "uninsured"]], "binary", ("uninsured", "insured"), None),
        ([["a", "b"], ["c"]], "categorical", ("a", "b", "c"), None),
        ([["AA", "Aa"], ["aa"]], "categorical", ("AA", "Aa", "aa"), None),
        ([pd.Categorical([500, 30, 7000])], "categorical", (30, 500, 7000), (30, 500, 7000)),
        ([pd.Categorical(["s", "l"], ["s", "m", "l"], ordered=True), ["m"]], "ordinal", ("s", "m", "l"), (0, 1, 2)),
        ([[7.5], [7.5], [np.nan]], "categorical", (7.5,), (7.5,)),
    ],
)
def test_levels_are_agreed(sites, kind, levels, scores):
    assert agreed(*sites) == Discrete("x", kind, levels, scores)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("continuous", {"kind": "continuous", "low": None, "integer": False, "zero_spike": False}),
        ("positive", {"low": 0, "high": None, "integer": False}),
        ("zero_inflated", {"low": 0, "zero_spike": True}),
        ({"type": "bounded", "low": 0, "high": 100}, {"low": 0, "high": 100}),
        ("count", {"kind": "count", "levels": (0, 1, 2)}),
        ("ordinal", {"kind": "ordinal", "levels": (0, 1, 2)}),
        ([2, 1, 0, 9], {"kind": "ordinal", "levels": (2, 1, 0, 9)}),
        ({"type": "categorical", "levels": [0, 1, 2, 3]}, {"kind": "categorical", "levels": (0, 1, 2, 3)}),
    ],
)
def test_declared_types_win(declared, expected):
    column = agreed([0] * 50 + [1, 2] * 5, declared=declared)
    assert {field: getattr(column, field) for field in expected} == expected


@pytest.mark.parametrize(
    ("sites", "declared", "error", "message"),
    [
        ([[1]], "picture", ConfigError, "is no type"),
        ([[1]], "continous", ConfigError, 'closest: "continuous"'),
        ([[1]], {"type": "bounded", "low": 5, "high": 1}, ConfigError, "low below high"),
        ([[1]], {"type": "bounded", "lo": 5}, ConfigError, 'closest: "low"'),
        ([[1, 2, 3]], "binary", DataError, "levels are 1, 2, 3"),
        ([["s", "m", "l"]], "ordinal", DataError, "order of"),
        ([["s", "xl"]], ["s", "m"], DataError, '"xl"'),
        ([[np.nan]], None, DataError, "empty at every site"),
        ([[1.5, np.inf]], None, DataError, "infinite"),
        ([[1.5, 2.7], ["high"]], None, DataError, 'quantities at "0" but categories at "1"'),
        ([pd.Categorical(["a"], order, ordered=True) for order in (["a", "b"], ["b", "a"])], None, DataError, "order"),
    ],
)
def test_mistakes_are_named(sites, declared, error, message):
    with pytest.raises(error, match=message):
        agreed(*sites, declared=declared)


@pytest.mark.parametrize("rows", [30, 2000])
def test_a_summary_holds_no_value_of_a_quantity(rows):
    rng = np.random.default_rng(0)
    for values in (
        rng.normal(size=rows),
        rng.normal(130, 12, rows).round(),
        np.where(np.arange(rows) < 3, rng.lognormal(8, 1, rows), 0),
    ):
        fields = json.loads(sent(values))["columns"]["x"].values()
        assert not any(field for field in fields if isinstance(field, list))
        assert not {field for field in fields if isinstance(field, float)} & set(values[values != 0])


def test_a_summary_hides_the_order_of_the_rows():
    assert sent(["b", "c", "a", "a"]) == sent(["a", "c", "a", "b"])


@pytest.mark.parametrize(("values", "declared"), [([f"P{n}" for n in range(40)], None), (range(900), "categorical")])
def test_an_identifier_is_refused_at_the_site(values, declared):
    with pytest.raises(DataError, match="identifier") as refusal:
        sent(values, {"x": declared})
    assert "P1" not in str(refusal.value)


def test_thousands_of_recurring_labels_are_accepted_up_to_the_limit():
    first, second = ([f"{site}{n}" for n in range(2500)] * 2 for site in "ab")
    assert len(agreed(first).levels) == 2500
    with pytest.raises(DataError, match="5,000 levels; the limit"):
        agreed(first, second)

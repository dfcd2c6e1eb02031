import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcm_lightning.data import summarise
from fedcm_lightning.errors import DataError, PolicyError
from fedcm_lightning.privacy.small_counts import guarded_summary, require_rows_for_covariances

VALUES = st.sampled_from([[0.0, 1.0, 2.0, -1.0, 0.5, np.nan], ["a", "b", "c", "d", "e", None]])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(VALUES, st.lists(st.sampled_from([0, 0, 1, 3, 7, 40, 90]), min_size=6, max_size=6), st.booleans())
def test_no_count_is_small(values, repeats, as_quantity):
    table = pd.DataFrame({"x": [value for value, count in zip(values, repeats, strict=True) for _ in range(count)]})
    types = {"x": "continuous"} if as_quantity and values[0] == 0 else None
    try:
        summary = guarded_summary(table, types, 5)
    except (PolicyError, DataError):
        return
    x, true = summary.columns["x"], table["x"].value_counts()
    counts = [*x.counts, x.observed, summary.rows - x.observed, x.zeros, x.nonzero, x.beside_zero]
    assert all(count == 0 or count >= 5 for count in counts)
    assert all(true[level] >= 5 for level in x.levels)
    assert x.observed < summary.rows or table["x"].notna().all()
    if x.negative:
        assert (table["x"] < 0).sum() >= 5


@pytest.mark.parametrize(
    "common", [[0.0] * 62 + [1.0] * 41, np.linspace(0.1, 0.9, 103).tolist(), ["a"] * 62 + ["b"] * 41]
)
def test_what_one_odd_row_holds_makes_no_difference(common):
    odd = ["MARKER", "other"] if isinstance(common[0], str) else [-7.0, -3.0]
    first, second = (guarded_summary(pd.DataFrame({"x": [*common, each]}), None, 5) for each in odd)
    assert first == second


def test_a_rare_level_cannot_be_had_by_subtraction_or_from_the_mean():
    def summary(ones):
        return guarded_summary(pd.DataFrame({"x": [1] * ones + [0] * (104 - ones)}), {"x": [0, 1]}, 5)

    assert summary(1) == summary(2) == summary(4) != summary(5)


def test_a_table_without_small_groups_is_summarised_as_it_is():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=203), "g": random.choice(list("abc"), 203)})
    assert guarded_summary(table, None, 5) == summarise(table)


def test_mostly_rare_labels_are_refused_without_naming_one():
    table = pd.DataFrame({"x": ["common"] * 50 + [f"secret{each // 2}" for each in range(20)]})
    with pytest.raises(PolicyError, match="list all its levels") as raised:
        guarded_summary(table, None, 5)
    assert "secret" not in str(raised.value)


def test_covariances_of_hardly_more_rows_than_columns_are_refused():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 3)))
    require_rows_for_covariances(table, 5)
    with pytest.raises(PolicyError, match="too few rows for its covariances"):
        require_rows_for_covariances(table[:7], 5)

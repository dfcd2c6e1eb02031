from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import DataError, PolicyError
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.sums import Covariances
from fedcm_lightning.tables import summarise

VALUES = st.sampled_from([[0.0, 1.0, 2.0, -1.0, 0.5, np.nan], ["a", "b", "c", "d", "e", None]])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(VALUES, st.lists(st.sampled_from([0, 0, 1, 3, 7, 40, 90]), min_size=6, max_size=6), st.booleans())
def test_no_count_is_small(summaries, values, repeats, as_quantity):
    table = pd.DataFrame({"x": [value for value, count in zip(values, repeats, strict=True) for _ in range(count)]})
    types = {"x": "continuous"} if as_quantity and values[0] == 0 else None
    try:
        summary = summaries({"a": table}, types).sites["a"]
    except (PolicyError, DataError):
        return
    x, true = summary.columns["x"], table["x"].value_counts()
    counts = [*x.counts, x.observed, summary.rows - x.observed, x.zeros, x.nonzero, x.beside_zero, x.withheld, *x.sizes]
    assert all(count == 0 or count >= 5 for count in counts)
    assert all(true[level] >= 5 for level in x.levels)
    assert x.observed < summary.rows or table["x"].notna().all()
    if x.negative:
        assert (table["x"] < 0).sum() >= 5


@pytest.mark.parametrize(
    "common", [[0.0] * 62 + [1.0] * 41, np.linspace(0.1, 0.9, 103).tolist(), ["a"] * 62 + ["b"] * 41]
)
def test_what_one_odd_row_holds_makes_no_difference(summaries, common):
    odd = ["MARKER", "other"] if isinstance(common[0], str) else [-7.0, -3.0]
    first, second = (summaries({"a": pd.DataFrame({"x": [*common, each]})}) for each in odd)
    assert first == second


def test_a_rare_level_cannot_be_had_by_subtraction_or_from_the_mean(summaries):
    def summary(ones):
        return summaries({"a": pd.DataFrame({"x": [1] * ones + [0] * (104 - ones)})}, {"x": [0, 1]})

    assert summary(1) == summary(2) == summary(4) != summary(5)


def test_a_table_without_small_groups_is_summarised_as_it_is(summaries):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=203), "g": random.choice(list("abc"), 203)})
    released, exact = summaries({"a": table}).sites["a"].columns, summarise(table).columns
    assert {name: replace(each, means=[], sizes=[]) for name, each in released.items()} == exact
    assert np.dot(released["x"].means, released["x"].sizes) == pytest.approx(table["x"].sum())


def test_rare_labels_are_never_named(summaries):
    table = pd.DataFrame({"x": ["common"] * 50 + [f"secret{each // 2}" for each in range(20)]})
    released = summaries({"a": table})
    assert "secret" not in repr(released)
    assert released.rest["x"].merged == 20


def test_a_label_that_is_rare_at_each_site_and_common_in_all_is_counted_only_in_all(summaries):
    released = summaries({site: pd.DataFrame({"x": ["common"] * 50 + ["scattered"] * 2}) for site in "abcd"})
    assert "scattered" not in repr(released.sites)
    assert dict(zip(released.rest["x"].levels, released.rest["x"].counts, strict=True))["scattered"] == 8


def test_covariances_of_hardly_more_rows_than_columns_are_withheld():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 3)), columns=[*"xyz"])
    sites = Sites(
        {"eight": table, "seven": table[:7]}, Settings.of(compose_config(["dataset=csv", "graph=discovered"]))
    )
    eight, seven = Batched(sites).by_site(Covariances()).described["covariances"]
    assert eight is not None
    assert seven is None

"""Wild values, codes and repeated rows are found, and honest columns are left alone."""

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.tables.screening import repeated_rows, wild_values, without_wild_values

HONEST = {
    "normal": lambda random, n: random.normal(50, 10, n),
    "log-normal": lambda random, n: random.lognormal(0, 2, n),
    "Student": lambda random, n: random.standard_t(2, n),
    "counts": lambda random, n: random.negative_binomial(0.3, 0.1, n) * 1.0,
    "mostly zero": lambda random, n: random.lognormal(8, 1, n) * (random.random(n) < 0.1),
}


@pytest.mark.parametrize("kind", HONEST)
def test_a_long_tail_is_rarely_taken_for_wild(kind):
    random = np.random.default_rng(0)
    assert sum(bool(len(wild_values(HONEST[kind](random, rows)))) for rows in [200, 3000] * 100) <= 2


@pytest.mark.parametrize("code", [9999, -99, 999, 1e6])
def test_a_code_among_ages_is_found_wherever_it_is(code):
    for seed in range(20):
        ages = np.random.default_rng(seed).normal(60, 10, 500).round()
        ages[seed] = code
        assert wild_values(ages).tolist() == [code]


def test_a_code_among_zeros_and_ones_is_blanked_unless_the_type_is_declared():
    table = pd.DataFrame({"smokes": [0, 1] * 40 + [-99] * 10})
    cleaned, found = without_wild_values(table, None)
    assert cleaned.smokes.isna().sum() == found["smokes"].cells == 10 and found["smokes"].codes == [-99]
    assert not without_wild_values(table, {"smokes": "categorical"})[1]


def test_rows_exported_twice_are_counted_and_chance_ties_are_not():
    random = np.random.default_rng(0)
    varied = pd.DataFrame(random.normal(size=(500, 3)).round(2))
    assert repeated_rows(pd.concat([varied, varied[:100]], ignore_index=True)) == 100
    assert repeated_rows(pd.DataFrame(random.integers(3, size=(500, 4)))) == 0
    assert repeated_rows(pd.DataFrame({"days": random.integers(2000, size=500), "died": [0, 1] * 250})) == 0

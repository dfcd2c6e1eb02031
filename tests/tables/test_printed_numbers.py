"""Numbers as reports print them."""

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.errors import DataError, FedcmWarning
from fedcm_lightning.tables import TableSettings, agree, check, prepare_sites

pytestmark = pytest.mark.filterwarnings("error::fedcm_lightning.FedcmWarning")


def cleaned(cells, **options):
    return prepare_sites(pd.DataFrame({"x": cells}), TableSettings(**options))["site_1"]["x"].tolist()


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["51.3%", "-2 %", "0"], [51.3, -2, 0]),
        (["51,3%", "7%"], [51.3, 7]),
        (["$1,200", "$850", "($3,000)", "-$5", "$-6", "$(7)", "12"], [1200, 850, -3000, -5, -6, -7, 12]),
        (["1.200,50 €", "3 €"], [1200.5, 3]),
        (["₹1,20,000", "₹5"], [120_000, 5]),
        (["USD 1,200", "USD 3"], [1200, 3]),
        (["70 kg", "81.5kg", "64 KG", "90 kg"], [70, 81.5, 64, 90]),
        (["1.5", "#DIV/0!", "#VALUE!", "#WERT!", "Err:502", ".a"], [1.5, *[np.nan] * 5]),
        (["1,200.50-", "3-", "4.5", "7"], [-1200.5, -3, 4.5, 7]),
        ([b"1.5", b"2"], [1.5, 2]),
        (np.float32([0.1, 0.2]), [0.1, 0.2]),
    ],
)
def test_printed_numbers(cells, numbers):
    np.testing.assert_array_equal(cleaned(cells), numbers)


@pytest.mark.parametrize(
    ("cells", "numbers", "rule"),
    [
        (
            ["<0.14", "0.5", "< 0.14", "1.25"],
            [0.07, 0.5, 0.07, 1.25],
            '2 cells such as "<0.14".*half their limit, 0.07',
        ),
        (["≥90", "61.5", "72"], [90, 61.5, 72], "their limit itself, 90"),
        (["<2", "-1.5", "3"], [2, -1.5, 3], "their limit itself"),
        (["<1%", "5.5%", "7%"], [0.5, 5.5, 7], "half"),
        (["<1"] * 40 + [*range(1, 31)], [0.5] * 40 + [*range(1, 31)], "40 cells"),
    ],
)
def test_a_limit_is_replaced_by_a_stated_rule(cells, numbers, rule):
    with pytest.warns(FedcmWarning, match=rule):
        assert cleaned(cells) == numbers


def test_a_limit_can_be_given_another_value():
    assert cleaned(["<0.14", "0.5"], recode={"x": {"<0.14": 0.1}}) == [0.1, 0.5]


@pytest.mark.parametrize(
    "labels", [["10 mg", "20 mg"], ["<65", ">=65"], ["<5", "5-10", ">10"], ["1a", "1b", "2a", "2b"], ["0-64", "65-"]]
)
def test_bands_and_arms_stay_labels(labels):
    assert cleaned(labels * 5) == labels * 5


def test_many_labels_that_look_like_numbers_are_a_warning_unless_declared():
    pressures = [f"{100 + each}/80" for each in range(60)] * 3
    with pytest.warns(FedcmWarning, match="60 values look like numbers.*each is a category"):
        assert cleaned(pressures) == pressures
    assert cleaned(pressures, types={"x": "categorical"}) == pressures


@pytest.mark.parametrize(("other", "flagged"), [("{} €", True), ("${}", False), ("{}", False)])
def test_sites_that_print_other_units_are_flagged(other, flagged, summaries):
    sums = np.random.default_rng(0).normal(500, 50, 100).round(2)
    printed = {site: pd.DataFrame({"x": map(form.format, sums)}) for site, form in {"a": "${}", "b": other}.items()}
    config = compose_config(["dataset=csv", "dataset.as_is=[b]"]) | {"graph": {"edges": "x", "path": None}}
    flags = pipeline.prepare(config, printed).study.notes
    deployed = summaries(prepare_sites(printed, TableSettings())).sites
    assert check(deployed, agree(deployed, ["x"])).flags == flags
    assert [flag.partition(",")[0] for flag in flags] == ['"x" is printed in $ at "a" but in € at "b"'] * flagged


def test_declared_labels_stay_as_they_are_printed():
    assert cleaned(["5%", "10%", "<1%"], types={"x": "categorical"}) == ["5%", "10%", "<1%"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["$5", "$5", "€6"], 'row 2: "€6" has another unit'),
        (["5", "6", "7", "8", "5k"], '"5k" is not a number'),
        (["€1,200", "€3"], "may be 1200 or 1.2"),
        (["0", "1", "2", ">2"] * 5, '">2" is not a number.*categorical'),
        (["1.5", "2.5", "<LOD"], "dataset.recode"),
        (["1.5", "2.5", "(3"], "not a number"),
        ([f"{each} {unit}" for each in range(40) for unit in ("kg", "lb")] * 3, 'several units, "kg", "lb"'),
        ([b"\xff"], "dataset.encoding"),
    ],
)
def test_what_is_unclear_is_refused(cells, message):
    with pytest.raises(DataError, match=message):
        cleaned(cells)

"""`dataset.where` and `dataset.derive`, against the same steps in pandas."""

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.data.sources import configured_graph, read_source
from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.tables.protocol import REMOVED

BASE = compose_config(["dataset=csv"])
RANDOM = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "Age": np.where(np.arange(200) % 20, RANDOM.integers(10, 90, 200), np.nan),
        "kg": RANDOM.normal(75, 10, 200),
        "m": RANDOM.normal(1.7, 0.1, 200),
        "home town": RANDOM.choice(["Ayr", "Bath"], 200),
        "came": pd.Timestamp("2020-01-13") + pd.to_timedelta(RANDOM.integers(300, size=200), "D"),
        "left": pd.Timestamp("2021-01-13") + pd.to_timedelta(RANDOM.integers(300, size=200), "D"),
        "t": np.arange(200) % 2,
    }
)


def read(tables, graph, **dataset):
    config = BASE | {"graph": {"edges": graph, "path": None}, "dataset": BASE["dataset"] | dataset}
    return read_source(settings := Settings.of(config), configured_graph(settings), tables).tables


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        ("kg / (m * m)", PEOPLE.kg / PEOPLE.m**2),
        ("ln(kg) + 7 / 2", np.log(PEOPLE.kg) + 3.5),
        ("ln(kg - 75)", np.log((PEOPLE.kg - 75).where(PEOPLE.kg > 75))),
        ('"left" - came', (PEOPLE.left - PEOPLE.came).dt.days),
        (
            "CASE WHEN \"home town\" = 'ayr' THEN kg ELSE -kg END",
            PEOPLE.kg.where(PEOPLE["home town"] == "Ayr", -PEOPLE.kg),
        ),
        ("coalesce(age, 50)", PEOPLE.Age.fillna(50)),
    ],
)
def test_a_derived_column_is_what_pandas_gives(text, truth):
    (found,) = read({"north": PEOPLE}, "x -> t", derive={"x": text}).values()
    assert sorted(found) == ["t", "x"] and found.x.to_numpy(float) == pytest.approx(truth.to_numpy(float), nan_ok=True)


def test_each_criterion_counts_those_whom_the_earlier_ones_left():
    (found,) = read({"north": PEOPLE}, "kg -> t", derive={"bmi": "kg / m / m"}, where="age >= 18 AND bmi < 30").values()
    adults = PEOPLE[PEOPLE.Age >= 18]
    kept = adults[adults.kg / adults.m**2 < 30]
    assert found.kg.tolist() == kept.kg.tolist()
    assert found.attrs[REMOVED][0] == [len(PEOPLE) - len(adults), len(adults) - len(kept), len(kept)]


@pytest.mark.parametrize("graph", ["kg -> t", "kg -> t\nicd -> t"])
@pytest.mark.parametrize(
    "criterion",
    ["icd LIKE '41%'", "left(CAST(icd AS VARCHAR), 2) = '41'", "icd = '410.1'", "icd IN ('410.1', '41.0', 'V45')"],
)
def test_a_code_is_read_as_it_was_saved(criterion, graph):
    coded = PEOPLE.assign(icd=np.resize(["410.1", "041.0", "0410.1", ""], 200))
    (found,) = read({"north": coded}, graph, where=criterion).values()
    assert found.kg.tolist() == PEOPLE.kg[::4].tolist() and {*found} <= {"kg", "t", "icd"}


@pytest.mark.parametrize("criterion", ["dx LIKE '%;I1'", "dx IN ('E1;I1', 'E101;I1')", "last = 'I1'"])
def test_an_expression_reads_a_column_that_could_be_no_variable(criterion):
    listed = PEOPLE.assign(dx=[f"E{each};I{each % 100}" for each in range(200)])
    derive = {"last": "substring(dx, length(dx) - 1)"} if "last" in criterion else None
    (found,) = read({"north": listed}, "kg -> t", where=criterion, derive=derive).values()
    assert found.kg.tolist() == PEOPLE.kg[[1, 101]].tolist()


@pytest.mark.parametrize(
    ("cells", "criterion"),
    [
        (["None", "warfarin"], "drug NOT LIKE 'warf%'"),
        (["428.0", "NA"], "drug NOT LIKE '41%'"),
        (["1.0", "0.0"], "drug = '1'"),
        (["428.0", "250.0"], "drug IN ('428.0', '250.00') AND drug LIKE '%.0'"),
        (["1", "5"], "drug = '1' OR drug > 7"),
    ],
)
def test_as_text_a_column_keeps_its_labels_its_gaps_and_its_numbers(cells, criterion):
    (found,) = read({"north": PEOPLE.assign(drug=np.resize(cells, 200))}, "kg -> t", where=criterion).values()
    assert found.kg.tolist() == PEOPLE.kg[::2].tolist()


def test_a_person_with_several_rows_is_removed_once():
    (found,) = read({"north": PEOPLE.assign(id=np.arange(200) // 10)}, "kg -> t", where="id > 1", person="id").values()
    assert found.attrs[REMOVED] == [[2, 18], [2, 18]]


@pytest.mark.parametrize(
    "text",
    [
        *("age > (SELECT 1)", "age IN (SELECT 1)", "length(read_text('table.csv')) > 0", "age > avg(age)"),
        *(
            "age > lag(age) OVER ()",
            "other.age > 1",
            "age > 1; DROP TABLE cells",
            "random() > 0.5",
            "getenv('HOME') = ''",
        ),
        *(
            "age IN cells",
            "FROM cells",
            "age >",
            "'open",
            "(" * 900 + "age" + ")" * 900,
            "age > 1 OR " * 500 + "age > 2",
        ),
    ],
    ids=lambda text: text[:30],
)
def test_an_expression_is_data(text):
    with pytest.raises(ConfigError, match=r"dataset\.where"):
        read({"north": PEOPLE}, "kg -> t", where=text)


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        ({"where": "age > 200"}, 'Nobody at site "north" is left after "age > 200"'),
        ({"where": "egfr > 30"}, "egfr"),
        ({"where": "m > 1"}, '"south".*"m"'),
        ({"where": "age + 1"}, "neither true nor false"),
        ({"where": '"home town" + 1 > 2'}, "types of its columns|no value"),
        ({"derive": {"unused": "kg * 2"}}, "not in the graph"),
    ],
)
def test_a_protocol_that_cannot_be_run_says_why(dataset, reason):
    with pytest.raises((ConfigError, DataError), match=reason):
        read({"north": PEOPLE, "south": PEOPLE.drop(columns="m")}, "kg -> t", **dataset)

"""Counterfactuals of single rows, against models whose noise is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedcm_lightning as fedcm

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")


def world(rows, drug=None):
    """The same people, with the same noise, whatever `drug` is set to."""
    random = np.random.default_rng(0)
    age, (noise, more), (wish, luck) = random.normal(size=rows), random.normal(size=(2, rows)), random.random((2, rows))
    t = (wish < expit(age)) * 1 if drug is None else np.full(rows, drug)
    pressure = age - 2 * t + noise
    wards = np.array([[0.0, 0, 0], [1.5, 0, -1.5]])[t] + random.gumbel(size=(rows, 3))
    return pd.DataFrame({"age": age, "drug": np.array(["no", "yes"])[t], "pressure": pressure}).assign(
        y=np.sin(age) + t * (1 + age) + 0.5 * pressure + more,
        cured=np.where(luck < 0.3 + 0.4 * t, "yes", "no"),
        ward=np.array(["home", "general", "icu"])[wards.argmax(1)],
    )


TABLE = world(6000)
ROWS = TABLE[:1000]


@pytest.fixture(scope="module")
def run():
    graph = "age -> drug -> pressure -> y\npressure <- age -> y\ndrug -> y\ncured <- drug -> ward"
    return fedcm.fit(TABLE, graph, overrides=["dataset.sites=2"])


def test_a_number_keeps_its_noise_through_a_mediator(run):
    with pytest.warns(fedcm.FedcmWarning, match="noise keeps its rank"):
        found = run.counterfactual(ROWS, do={"drug": "yes"})
    truth, changed = world(6000, 1)[:1000], ROWS.drug == "no"
    assert set(found) == set(ROWS) and found.age.equals(ROWS.age) and (found.drug == "yes").all()
    assert (found[["pressure", "y"]] - truth[["pressure", "y"]])[changed].abs().mean().max() < 0.2


@pytest.mark.parametrize("drug", ["no", "yes"])
def test_a_rows_own_treatment_gives_the_row_back(run, drug):
    own = ROWS[ROWS.drug == drug]
    pd.testing.assert_frame_equal(run.counterfactual(own, do={"drug": drug}), own, check_like=True)


def test_a_dose_next_to_a_rows_own_moves_it_little(run):
    row = ROWS[:1]
    found = run.counterfactual(row, do={"pressure": row.pressure[0] + 0.1})
    assert found.y[0] - row.y[0] == pytest.approx(0.05, abs=0.02)


def test_labels_get_the_chances_that_their_noise_implies(run):
    found, truth = run.counterfactual(ROWS, do={"drug": "yes"}, details=True), world(6000, 1)
    untreated = TABLE.drug == "no"
    for name, level in (("cured", "yes"), ("ward", "home")):
        expected = (truth[name] == level)[untreated].groupby(TABLE[name]).mean()
        chances = found[f"P({name} = {level})"][untreated[:1000]].groupby(ROWS[name]).mean()
        assert chances.to_dict() == pytest.approx(expected.to_dict(), abs=0.06) and chances[level] == 1
    assert (found.cured[untreated[:1000]] == "yes").all()
    assert truth.y[:1000].between(found.y_low - 1e-4, found.y_high + 1e-4).mean() > 0.85


def test_a_missing_cell_is_averaged_over(run):
    """Without the outcome, nothing tells its noise, and the answer is its mean given the rest."""
    rows = ROWS[ROWS.drug == "no"][:200]
    found = run.counterfactual(rows.drop(columns="y"), do={"drug": "yes"})
    assert (found.y - (np.sin(rows.age) + 1 + rows.age + 0.5 * (rows.pressure - 2))).abs().mean() < 0.2
    gapped = run.counterfactual(rows.assign(pressure=np.nan), do={"drug": "yes"})
    assert (gapped.y - (rows.y + rows.age)).abs().mean() < 0.2


def test_a_hidden_confounder_stays_as_it_was():
    random, rows = np.random.default_rng(0), 6000
    u = random.integers(2, size=rows)
    t = random.binomial(1, 0.2 + 0.6 * u)
    m = t + random.normal(size=rows)
    table = pd.DataFrame({"t": t, "m": m, "y": m - 3 * u + 0.5 * random.normal(size=rows)})
    run = fedcm.fit(table, "t -> m -> y\nt <-> y", overrides=["dataset.sites=2"])
    untreated = table[table.t == 0][:300]
    found = run.counterfactual(untreated, do={"t": 1})
    assert (found.y - (untreated.y + 1)).abs().mean() < 0.15


@pytest.mark.parametrize(
    ("rows", "do", "message"),
    [
        (ROWS, {}, "at least one variable"),
        (ROWS, {"drugs": "yes"}, 'closest: "drug"'),
        (ROWS, {"drug": "maybe"}, 'no level "maybe"'),
        (ROWS[:0], {"drug": "yes"}, "no rows"),
        (ROWS.assign(ward="roof"), {"drug": "yes"}, '"roof"'),
        ("nowhere.csv", {"drug": "yes"}, "nowhere.csv"),
    ],
)
def test_a_mistaken_counterfactual_says_why(run, rows, do, message):
    with pytest.raises(fedcm.FedcmError, match=message):
        run.counterfactual(rows, do)

"""Missing cells, absent columns and noise, each against the bias of ignoring it."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedcm_lightning as fedcm
from benchmarks.real_tables import TRIPLE, slope_of_t

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")
NO_INTERVALS = ["intervals.replicas=0"]


def triple(rows, seed=0, extra=0):
    random = np.random.default_rng(seed)
    c = random.normal(size=rows)
    t = random.binomial(1, expit(c))
    return pd.DataFrame({"C": c, "T": t, "Y": (2 + extra) * t + c + 1.5 * random.normal(size=rows)})


def test_a_confounder_missing_where_the_outcome_is_high():
    full = triple(4000)
    table = full.assign(C=full["C"].mask(np.random.default_rng(1).random(4000) < expit(1.5 * (full["Y"] - 2.4))))
    run = fedcm.fit(table, TRIPLE, overrides=["dataset.sites=2", *NO_INTERVALS])
    bias = run.effect("T", "Y").estimate - slope_of_t(full)
    assert abs(bias) < 0.25 * abs(slope_of_t(table.dropna()) - slope_of_t(full))
    assert any(f"{table['C'].isna().sum():,} cells are missing" in note for note in run.warnings)


def test_a_missing_outcome_is_the_regression_on_the_rows_that_have_it():
    table = triple(2000)
    table.loc[table["C"] > 0.3, "Y"] = np.nan
    run = fedcm.fit(table, TRIPLE, overrides=["dataset.sites=2", *NO_INTERVALS])
    assert run.effect("T", "Y").estimate == pytest.approx(slope_of_t(table.dropna()), abs=0.1)


def test_each_site_gets_its_own_peoples_effect_even_without_the_confounder():
    sites = {}
    for name, share in (("low", 0.2), ("high", 0.8)):
        m = np.random.default_rng(len(name)).binomial(1, share, 3000)
        sites[name] = triple(3000, seed=10 + len(name), extra=2 * m).assign(M=m)
    sites["high"] = sites["high"].drop(columns="C")
    effect = fedcm.fit(sites, f"{TRIPLE}\nM -> Y", share=["C", "T", "Y"], overrides=NO_INTERVALS).effect("T", "Y")
    assert [each.estimate for each in effect.sites.values()] == pytest.approx([2.4, 3.6], abs=0.25)
    with pytest.raises(fedcm.FedcmError, match=r'"high" has no values of "C".*isn.t shared'):
        fedcm.fit(sites, f"{TRIPLE}\nM -> Y", share=["Y"])


def test_effects_are_about_the_true_variables_behind_the_noise():
    random = np.random.default_rng(0)
    c, to_t, to_y = random.normal(size=(3, 4000))
    t = 0.8 * c + to_t
    table = pd.DataFrame({"C": c, "T": t, "Y": 0.9 * t - 0.7 * c + to_y}) + random.normal(0, 0.5**0.5, (4000, 3))
    run = fedcm.fit(table, TRIPLE, overrides=["dataset.sites=2", "dataset.noise_variance=0.5", *NO_INTERVALS])
    assert abs(run.effect("T", "Y", values=(0, 1)).estimate - 0.9) < abs(slope_of_t(table) - 0.9) / 3
    assert run.sample(20_000, seed=0)["C"].var() == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dataset.noise_variance={C:5}"], 'noise variance of "C", 5, is at least its whole variance'),
        (["dataset.noise_variance={T:0.1}"], '"T", which is binary'),
        (["dataset.noise_variance={D:0.1}"], '"D", which is not in the graph'),
        (["dataset.noise_variance=0.1", "objective=wgan"], "takes a likelihood"),
    ],
)
def test_noise_that_cant_be_meant(overrides, message):
    with pytest.raises(fedcm.FedcmError, match=message):
        fedcm.fit(triple(200), TRIPLE, overrides=overrides)


def test_odd_columns_give_possible_samples_and_a_level_of_one_site_works_everywhere(quick):
    random = np.random.default_rng(0)

    def site(wards):
        return pd.DataFrame(
            {
                "ward": random.choice(wards, 400),
                "visits": random.negative_binomial(2, 0.1, 400),
                "cost": random.lognormal(5, 1.5, 400) * (random.random(400) < 0.7),
                "share": random.beta(0.5, 0.5, 400),
                "pain": pd.Categorical(random.choice(["mild", "severe", "worst"], 400), ordered=True),
                "country": "CH",
            }
        )

    graph = "ward -> visits -> cost -> share -> pain\ncountry -> pain\nward <-> cost"
    run = fedcm.fit({"a": site(["x", "y"]), "b": site(["x", "y", "NA"])}, graph, overrides=quick)
    drawn = run.sample(5000, do={"ward": "NA"}, site="a", seed=0)
    assert drawn["visits"].dtype.kind == "i" and drawn["visits"].min() >= 0
    assert drawn["cost"].min() == 0 and drawn["share"].between(0, 1).all()
    assert {*drawn["pain"]} == {"mild", "severe", "worst"} and {*drawn["ward"], *drawn["country"]} == {"NA", "CH"}

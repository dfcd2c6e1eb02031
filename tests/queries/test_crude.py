"""The crude answer against least squares, the check of soundness, and the two readings of a covariate's gaps."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedcm_lightning as fedcm
from fedcm_lightning.estimators import doubly_robust

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

QUICK = ["objective=likelihood", "trainer.progress_bar=false"]


@pytest.fixture(scope="module")
def survey():
    """Families with sampling weights. The treatment t is confounded, and z is randomised."""
    random, size = np.random.default_rng(0), 1200
    family, x = np.arange(size) // 3, random.normal(size=size)
    t, z = random.binomial(1, expit(x)), random.binomial(1, 0.5, size)
    y = 5 + t + z + x + random.normal(size=size)[family] + random.normal(size=size)
    rows = pd.DataFrame(
        {
            "id": family,
            "x": x,
            "t": t,
            "z": z,
            "y": y,
            "v": z + random.normal(size=size),
            "w": random.uniform(1, 3, size),
        }
    )
    sites = [own for _, own in rows.groupby(rows.id % 3)]
    return rows, fedcm.fit(
        sites, "x -> t -> y\nx -> y <- z -> v", overrides=[*QUICK, "dataset.cluster=id", "dataset.weights=w"]
    )


def slope(rows, name):
    """Weighted least squares, with its error by clusters."""
    terms = np.column_stack([np.ones(len(rows)), rows[name]])
    solver = np.linalg.solve(terms.T * rows.w.to_numpy() @ terms, terms.T * rows.w.to_numpy())
    scores = solver[1] * (rows.y - terms @ solver @ rows.y)
    return solver[1] @ rows.y, np.linalg.norm(scores.groupby(rows.id).sum())


@pytest.mark.parametrize(
    ("name", "given", "where"), [("t", None, "w > 0"), ("t", {"z": 1, "t": 1}, "z == 1"), ("x", None, "w > 0")]
)
def test_it_is_the_unadjusted_regression(survey, name, given, where):
    rows, run = survey
    crude, (value, error) = run.effect(name, "y", (0, 1), given=given).crude, slope(rows.query(where), name)
    assert crude.estimate == pytest.approx(value, abs=1e-4) and crude.method == "crude"
    assert np.diff(crude.interval)[0] == pytest.approx(2 * 1.96 * error, rel=0.04)


def test_a_ratio_is_that_of_the_arms_means_and_is_saved(survey):
    rows, run = survey
    means = [np.average(arm.y, weights=arm.w) for _, arm in rows.groupby("t")]
    effect = run.effect("t", "y", scale="ratio")
    assert effect.crude.means == pytest.approx(means, rel=1e-5) and effect.crude.estimate > effect.interval[1]
    assert effect.to_dict()["crude"]["estimate"] == pytest.approx(means[1] / means[0], rel=1e-5)


def broken(monkeypatch, **changes):
    corrected = doubly_robust.corrected

    def wrong(*arguments):
        found = corrected(*arguments)
        return replace(found, **{name: change(getattr(found, name)) for name, change in changes.items()})

    monkeypatch.setattr(doubly_robust, "corrected", wrong)


@pytest.mark.parametrize(
    ("change", "fault"),
    [({"variances": lambda each: 0 * each}, "no width"), ({"results": lambda each: each / 0}, "no finite")],
)
def test_an_impossible_answer_is_refused(survey, monkeypatch, change, fault):
    broken(monkeypatch, **change)
    with pytest.raises(fedcm.FedcmError, match=fault):
        survey[1].effect("t", "y")


def test_a_gap_that_adjustment_cannot_explain_is_flagged(survey, monkeypatch):
    assert not survey[1].effect("t", "y").warnings and not survey[1].effect("z", "v").warnings
    broken(monkeypatch, results=lambda each: each + 0.8)
    assert [each.code for each in survey[1].effect("z", "v").warnings] == ["unexplained"]


def with_gaps(informative, *overrides):
    """A test that is ordered for those who look ill, or else is lost more among the treated. The effect is 1."""
    random, size = np.random.default_rng(0), 1500
    age, test, ill = *random.normal(size=(2, size)), random.random(size) < 0.5
    t = random.binomial(1, expit(0.5 * age + (1.5 * ill - 0.7 if informative else test)))
    y = t + 0.5 * age + 0.5 * test + 1.5 * ill * informative + random.normal(size=size)
    seen = ill if informative else random.random(size) > expit(t - 1.5)
    rows = pd.DataFrame({"age": age, "test": np.where(seen, test, np.nan), "t": t, "y": y})
    graph = "base = age, test\nbase -> t -> y\nbase -> y"
    return fedcm.fit(rows, graph, overrides=[*QUICK, "dataset.sites=3", *overrides])


def test_gaps_that_tell_of_the_person_get_both_readings_and_a_setting():
    effect = (run := with_gaps(True)).effect("t", "y")
    others = run.effect("t", "y", population=pd.DataFrame({"age": [0.0, 0.5], "test": [0.0, 0.5]}))
    assert "two_readings" in [each.code for each in others.warnings]
    at_random, informative = effect.readings["random"], effect.readings["informative"]
    assert at_random.interval[0] > 1.1 and informative.interval[0] < 1 < informative.interval[1]
    assert effect.interval == (informative.interval[0], at_random.interval[1])
    assert any("dataset.missingness" in each and '"test"' in each for each in effect.warnings)
    chosen = with_gaps(True, "dataset.missingness={test:informative}").effect("t", "y")
    assert chosen.interval == informative.interval and not chosen.readings and not chosen.warnings


def test_gaps_that_follow_the_treatment_alone_have_one_reading():
    effect = with_gaps(False).effect("t", "y")
    assert effect.interval[0] < 1 < effect.interval[1] and not effect.readings

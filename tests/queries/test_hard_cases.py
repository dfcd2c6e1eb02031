"""Ordinary data on which a model without site terms, grown terms or a correction is confidently wrong."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedcm_lightning as fedcm
from benchmarks.calibration import averages, structure
from benchmarks.calibration.study import Study, asking, dealt

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")


def answer(study, *overrides):
    ask, truth = study.questions[""]
    return ask(study.fit(0, *overrides)), truth


@pytest.mark.parametrize(
    ("kind", "widest"),
    [
        (averages.prescribing_habits, 0.025),
        (averages.many_small_sites, 0.35),
        (averages.wiggly, 0.35),
        (averages.log_normal_confounder, 0.3),
        (averages.lost_together, 0.12),
        (averages.dropout, 0.12),
        (averages.survey, 0.5),
        (structure.syndrome, 0.18),
        (structure.weighing_by_ward, 0.22),
        (structure.many_doctors, 0.18),
        (structure.joint_hazard, 0.1),
    ],
)
def test_the_answer_is_within_three_standard_errors_of_the_truth(kind, widest):
    effect, truth = answer(kind(np.random.default_rng(1)))
    width = np.ptp(effect.interval)
    assert abs(effect.estimate - truth) < 0.75 * width < 0.75 * widest
    assert effect.method == "doubly robust" and not effect.warnings


def test_a_site_that_prescribes_more_gives_least_squares_with_a_term_for_each_site():
    random, site = np.random.default_rng(0), np.repeat(np.arange(6), [2500, 1200, 600, 400, 200, 100])
    t = random.binomial(1, np.where(site == 0, 0.8, 0.35))
    y = random.binomial(1, expit(np.where(site == 0, 1.0, -0.3) - 0.1 * t))
    design = np.c_[t, np.eye(6)[site]]
    slopes, (squares,), *_ = np.linalg.lstsq(design, y)
    error = np.sqrt(squares / len(y) * np.linalg.inv(design.T @ design)[0, 0])
    study = Study(dealt(pd.DataFrame({"t": t, "y": y}), site), "t -> y", {"": asking(0)})
    effect, _ = answer(study)
    assert abs(effect.estimate - slopes[0]) < error and np.ptp(effect.interval) < 1.3 * 3.92 * error
    assert answer(study, "federation.site_effects=none")[0].estimate > slopes[0] + 5 * error


def test_slopes_that_differ_by_site_are_allowed_for_and_told():
    effect, truth = answer(structure.local_weighing(np.random.default_rng(1)))
    assert abs(effect.estimate - truth) < 0.75 * np.ptp(effect.interval) < 0.17
    assert {each.code for each in effect.warnings} == {"mechanism_differs"}


def test_a_trial_gets_its_difference_of_risks_whatever_its_mediator_does():
    study = structure.threshold_of_a_mediator(np.random.default_rng(1))
    arms = pd.concat(study.sites.values()).groupby("t").y
    effect, error = answer(study)[0], np.sqrt((arms.var() / arms.size()).sum())
    assert effect.estimate == pytest.approx(arms.mean().diff().iloc[1], abs=0.15 * error)
    assert np.ptp(effect.interval) == pytest.approx(3.92 * error, rel=0.05)


def test_a_noisy_column_that_the_answer_doesnt_read_leaves_it_doubly_robust(quick):
    study = averages.linear(random := np.random.default_rng(1))
    sites = {name: rows.assign(lab=rows.y + random.normal(size=len(rows))) for name, rows in study.sites.items()}
    run = fedcm.fit(sites, f"{study.graph}\ny -> lab", overrides=[*quick, "dataset.noise_variance={lab:0.5}"])
    assert [run.effect("t", each).method for each in ("y", "lab")] == ["doubly robust", "bootstrap"]


def test_the_intervals_of_rows_hold_the_effect_of_a_responding_subgroup():
    random = np.random.default_rng(1)
    x = random.normal(size=(3000, 8))
    gains, t = 2.0 * ((x[:, 1] > 0.6) & (x[:, 4] < 0.3)), random.binomial(1, expit(x[:, 0]))
    study = averages.back_door(x, t, x[:, 0] + gains * t + random.normal(size=3000), 0)
    rows = study.fit(0).individual_effects("t", "y", pd.DataFrame(x).add_prefix("x"))
    covered = (rows.low <= gains) & (gains <= rows.high)
    assert covered.mean() > 0.9 and covered[gains > 0].mean() > 0.8 and (rows.low[gains > 0] > 0).mean() > 0.8


def test_one_wild_age_is_named_and_leaves_the_answer_alone():
    typo, clean = (averages.one_typo(np.random.default_rng(1)) for _ in range(2))
    clean.sites["site 0"] = clean.sites["site 0"][1:]
    (effect, _), (without, _) = answer(typo), answer(clean)
    assert effect.estimate == pytest.approx(without.estimate, abs=0.02)
    assert any('"x0" has wild values at "site 0"' in each for each in effect.warnings) and not without.warnings


def test_treated_villages_get_the_interval_of_their_means():
    study = averages.villages(np.random.default_rng(1))
    rows = pd.concat(study.sites.values())
    means = rows.assign(y=rows.y - rows.x).groupby("village").mean().groupby("t").y
    error = np.sqrt((means.var() / means.size()).sum())
    assert np.ptp(answer(study)[0].interval) == pytest.approx(2 * 1.99 * error, rel=0.2)


def test_a_wide_perceptron_trains_at_the_default_rate():
    effect, truth = answer(averages.linear(np.random.default_rng(1)), "model.hidden=[256]")
    assert effect.estimate == pytest.approx(truth, abs=0.15) and not effect.warnings


def test_the_later_covariates_of_a_block_keep_their_dependence():
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 10)).cumsum(1)
    study = averages.back_door(x, t := random.binomial(1, 0.5, 1500), t + random.normal(size=1500), 1)
    drawn = study.fit(0, "objective=likelihood").sample(20_000, seed=0).filter(like="x")
    assert drawn.corr().to_numpy() == pytest.approx(np.corrcoef(x.T), abs=0.1)

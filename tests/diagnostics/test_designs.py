"""Weighted samples, clusters and trials: sound ones get no warning, and faults in them still do."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.report.effect_sections import effect_sections
from fedcm_lightning.report.fit import GoodnessOfFit
from fedcm_lightning.report.review import Review

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "X -> Y\nT -> Y"
WEIGHTS, CLUSTERS = "dataset.weights=w", ("dataset.cluster=village", "dataset.person=false")


def codes(run):
    return sorted(each.code for each in run.warnings if each.code != "tables_disagree")


def survey(seed, steepness, slope=1.0, tie=0.0):
    """People with a high outcome are sampled more often, which ties its causes to each other."""
    random = np.random.default_rng(seed)
    x, noise, luck = random.normal(size=(3, 4000))
    t = (tie * x + luck > 0) * 1
    y = slope * x + 2 * t + 0.7 * noise
    chance = 0.1 + 0.9 * expit(steepness * (y - 1.5))
    return pd.DataFrame({"X": x, "T": t, "Y": y, "w": 1 / chance})[random.random(4000) < chance]


def villages(seed, slope=1.0, count=20, size=40):
    """The covariate, the treatment and much of the outcome's noise are the village's."""
    random = np.random.default_rng(seed)
    x, shared, luck = random.normal(size=(3, count)).repeat(size, 1)
    x, t, names = x + 0.2 * random.normal(size=len(x)), (luck > 0) * 1, np.arange(count).repeat(size) + 1000 * seed
    return pd.DataFrame({"X": x, "T": t, "Y": slope * x + t + shared + random.normal(size=len(x)), "village": names})


def test_a_sample_that_was_drawn_by_its_outcome_fits_its_weighted_model(fit):
    run = fit({"a": survey(0, 4), "b": survey(1, 4), "c": survey(2, -4)}, GRAPH, WEIGHTS)
    assert codes(run) == []
    found = GoodnessOfFit.of(Batched.of(run._trained))
    assert found.mean("T") < 0.05 and found.shares["T"][0] == pytest.approx([0.5, 0.5], abs=0.03)


def test_faults_still_show_under_weights(fit):
    tables = {site: survey(seed, 2, 2.5 if site == "c" else 1, tie=0.6) for seed, site in enumerate("abc")}
    assert codes(fit(tables, GRAPH, WEIGHTS)) == ["dependence", "mechanism_differs"]


def test_chance_among_a_few_villages_is_no_fault(fit):
    assert codes(fit({site: villages(seed) for seed, site in enumerate("abc")}, GRAPH, *CLUSTERS)) == []


def test_a_site_that_differs_still_shows_among_many_clusters(fit):
    tables = {site: villages(seed, 2.5 if site == "c" else 1, 200, 4) for seed, site in enumerate("abc")}
    (note,) = (each for each in fit(tables, GRAPH, *CLUSTERS).warnings if each.code == "mechanism_differs")
    assert note.sites == ("c",)


def trial(z):
    """The arms' covariate differs by exactly `z` standard errors."""
    random, t = np.random.default_rng(0), np.arange(600) % 2
    x = pd.Series(random.normal(size=600))
    x += t * z * 2 / np.sqrt(600) - x.groupby(t).transform("mean")
    return pd.DataFrame({"X": x, "T": t, "Y": x + t + random.normal(size=600)})


def test_an_unlucky_trial_is_no_contradiction_once_it_is_declared(fit):
    assert codes(fit(trial(3.8), GRAPH)) == ["dependence"]
    run = fit(trial(3.8), GRAPH, "dataset.randomized=[T]")
    effect = run.effect("T", "Y")
    assert not effect.warnings and '"T" was assigned at random, so' in effect.assumptions[0]
    sections = {
        each.key: each
        for each in effect_sections(run._agreement, run._trained.settings, Review.of(run, effect), "effect")
    }
    assert "any difference between the arms is chance" in sections["balance"].blocks[0].text


def test_a_gross_imbalance_still_warns(fit):
    run = fit(trial(8), GRAPH, "dataset.randomised=T")
    (note,) = (effect := run.effect("T", "Y")).warnings
    assert (note.code, note.variables) == ("imbalance", ("T", "X")) and not Review.of(run, effect).randomised


@pytest.mark.parametrize(
    ("graph", "name", "reason"),
    [
        (f"{GRAPH}\nT <-> Y", "T", 'hidden common cause with "Y"'),
        ("B = X, T\nB -> Y", "T", 'share hidden causes with "X"'),
        (GRAPH, "TT", 'closest: "T"'),
    ],
)
def test_a_graph_that_denies_the_randomisation_is_refused(fit, graph, name, reason):
    with pytest.raises(ConfigError, match=reason):
        fit(trial(0), graph, f"dataset.randomised=[{name}]")


def test_measured_parents_are_strata(fit):
    run = fit(trial(8), f"{GRAPH}\nX -> T", "dataset.randomised=[T]")
    assert codes(run) == [] and "at random within strata of X" in run.effect("T", "Y").assumptions[0]

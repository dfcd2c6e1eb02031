"""The doubly robust estimator, handed the true regression and the true propensity. Nothing is trained."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.settings import Query, Settings
from fedcm_lightning.estimands.questions import ask, compared
from fedcm_lightning.estimators.follow_up import measure_of
from fedcm_lightning.estimators.table import estimate
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.models.heads import LOGIT_GAIN
from fedcm_lightning.study import Study
from fedcm_lightning.training.stages import Stages

ROWS = 20_000
RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-2, 2, ROWS)
CHANCE = expit(0.8 * X)
T = RANDOM.binomial(1, CHANCE)
MEANS = np.stack([X, 1 + 1.5 * X])
Y = MEANS[T, np.arange(ROWS)] + RANDOM.normal(size=ROWS)


def answer(means=MEANS, **question):
    """The estimate and its standard error, from proxies whose weights are set to these linear `means` and to CHANCE."""
    stated = Settings.of(compose_config(["dataset=csv", "objective=likelihood", "federation.site_effects=none"]))
    table = pd.DataFrame({"x": X, "t": T, "y": Y})
    federation = Batched(sites := Sites({"a": table[:7000], "b": table[7000:]}, stated))
    agreement = Study(federation, stated, PartialGraph.parse("x -> t -> y\nx -> y")).agree()
    federation.stage("proxies")
    x, y = (agreement.schema[name] for name in "xy")
    z, t = (X - x.mean) / x.std, np.array(federation.variables["t"].scores)[:, None]
    design = np.stack([each.ravel() for each in np.broadcast_arrays(1.0, t, z, t * z)], 1)
    of_y = np.linalg.lstsq(design, ((means - y.mean) / y.std).ravel())[0]
    of_t = np.polyfit(z, 0.8 * X / LOGIT_GAIN, 1)
    networks = {key.column: each.network for key, each in sites.proxies.proxies.generators().items()}
    with torch.no_grad():
        for each in networks.values():
            each.mlp.weights[-1].zero_()
        own, other = networks["y"], networks["t"]
        own.bias[:, :, 0], own.linear[:, :, 0, 0], own.linear[:, :, 0, 1], own.gated[:, :, 0, 1] = of_y
        other.linear[:, :, 0, 0], other.bias[:, :, 0] = of_t
    federation.finish(Stages(stated.trainer, 0), [])
    query = Query(treatment="t", outcome="y", **question)
    estimand = ask(agreement, compared(agreement, query), query).under(agreement.graph)
    found = estimate(federation, estimand, measure_of(federation, estimand))
    return float(found.results[0]), float(found.variances[0].sqrt())


def closed_form(means, weight=1.0, counted=1.0):
    """Robins, Rotnitzky and Zhao's (1994) score, among the `counted` rows."""
    errors = (T / CHANCE - (1 - T) / (1 - CHANCE)) * (Y - means[T, np.arange(ROWS)]) * weight
    counted = counted * np.ones(ROWS)
    found = (counted * (means[1] - means[0]) + errors).sum() / counted.sum()
    return found, np.sqrt(np.sum((counted * (means[1] - means[0] - found) + errors) ** 2)) / counted.sum()


def assert_alike(ours, theirs):
    """Ours also balances the covariates in the sample, which true weights do up to a term of the second order."""
    assert ours[0] == pytest.approx(theirs[0], abs=0.05 * theirs[1]) and ours[1] == pytest.approx(theirs[1], rel=0.02)


@pytest.mark.parametrize(
    ("given", "weight", "counted"), [(None, 1.0, 1.0), ({"t": 1}, CHANCE, T), ({"x": {"min": 0}}, X >= 0, X >= 0)]
)
def test_it_is_the_augmented_inverse_probability_estimate(given, weight, counted):
    assert_alike(answer(given=given), closed_form(MEANS, weight, counted))


def test_true_weights_mend_a_wrong_regression():
    found, error = answer(np.zeros((2, ROWS)))
    assert found == pytest.approx(1, abs=3 * error) and error < 0.03  # the plain difference is 2.2


@pytest.mark.parametrize(("given", "score"), [(None, "ATE"), ({"t": 1}, "ATTE")])
def test_it_is_double_mls(given, score):
    doubleml = pytest.importorskip("doubleml")
    learners = doubleml.utils.DMLDummyRegressor(), doubleml.utils.DMLDummyClassifier()
    model = doubleml.DoubleMLIRM(doubleml.DoubleMLData.from_arrays(X[:, None], Y, T), *learners, score=score)
    model.fit(external_predictions={"d": {"ml_g0": MEANS[:1].T, "ml_g1": MEANS[1:].T, "ml_m": CHANCE[:, None]}})
    assert_alike(answer(given=given), (model.coef[0], model.se[0]))

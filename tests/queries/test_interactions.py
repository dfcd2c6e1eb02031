"""Interactions of covariates that the proxies miss. Linear mechanisms miss them all."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import fedcm_lightning as fedcm
from fedcm_lightning.errors import PolicyError
from fedcm_lightning.estimators.interactions import missed_pairs, product_sums
from fedcm_lightning.estimators.statistics import Interactions, Regressions
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.gate import Gate
from fedcm_lightning.models.variables import Features

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

ROWS, COVARIATES = 1200, ["a", "b", "c", "f", "g"]
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    dict(zip(COVARIATES, [*RANDOM.normal(size=(3, ROWS)), *RANDOM.integers(2, size=(2, ROWS))], strict=True))
)
JOINT = np.c_[TABLE.a * TABLE.b, 2.0 * (TABLE.f == TABLE.g)]
TABLE["t"] = RANDOM.binomial(1, expit(np.tanh(JOINT[:, 0]) + JOINT[:, 1] / 2 - 0.5))
TABLE["y"] = TABLE.t + JOINT.sum(1) + TABLE.c + RANDOM.normal(size=ROWS)


@pytest.fixture(scope="module")
def run():
    settings = [
        "dataset.sites=2",
        "objective=likelihood",
        "model.mechanisms={t:linear,y:linear}",
        "federation.rounds=15",
    ]
    return fedcm.fit(TABLE, f"x = {', '.join(COVARIATES)}\nx -> t -> y\nx -> y", overrides=settings)


def target_of(run):
    return run._ask(None, "t", "y", None).target(run._trained.agreement.graph)


def least_squares(*more):
    return np.linalg.lstsq(np.column_stack([TABLE.t, np.ones(ROWS), TABLE[COVARIATES], *more]), TABLE.y)[0][0]


def test_the_answer_is_that_of_least_squares_with_the_true_products(run):
    effect, informed = run.effect("t", "y"), least_squares(JOINT)
    assert least_squares() > informed + 0.8
    assert effect.estimate == pytest.approx(informed, abs=0.08) and effect.interval[0] < 1 < effect.interval[1]
    assert all(each.estimate == pytest.approx(1, abs=0.3) for each in effect.evidence.values())
    assert any("correction moved this answer" in each for each in effect.warnings)


def test_chance_seldom_makes_a_pair_and_a_product_always_does(run):
    variables, rows = run._trained.dcm.variables, run._trained.rows
    features, generator = Features(variables, rows.codes(variables)), torch.Generator().manual_seed(0)

    def found(signal):
        noise = torch.randn(2, 1, 1, len(rows), generator=generator) * (0.5 + features["a"].abs())
        return missed_pairs(COVARIATES, product_sums(features, COVARIATES, variables["y"], signal + noise).sum(0))

    assert 0.05 < np.mean([len(found(0)) for _ in range(200)]) < 0.6
    for pair in (("a", "c"), ("b", "g"), ("f", "g")):
        assert found(0.3 * features[pair[0]] * features[pair[1]])[0] == pair


def alone(statistic, trained, smallest=5):
    """What each site releases by itself."""
    sites = Sites.of(trained, Gate(smallest, pools=False, noisy=False, secret=0, common_secret=0))
    return sites.gate.by_site(statistic, sites)


def test_the_rows_of_a_pairs_small_cell_are_not_told_of(run):
    honest, pair = run._trained.site(run.sites[0]), ("f", "g")
    honest, changed = (replace(honest, rows=replace(honest.rows, values=honest.rows.values.clone())) for _ in range(2))
    cell = ((honest.rows["f"] == 1) & (honest.rows["g"] == 1)).flatten().nonzero()[:, 0]
    for trained in (honest, changed):
        trained.rows["g"][..., cell[3:]] = 0
    changed.rows["y"][..., cell[:3]] += 5

    def sent(trained, smallest):
        products = alone(Interactions(target=target_of(run)), trained, smallest)["y"][0, 0]  # binary inputs come first
        return products, alone(Regressions(target=target_of(run), pairs={"y": [pair]}), trained, smallest)["0/scores"]

    assert not any(map(torch.equal, sent(honest, 1), sent(changed, 1)))
    assert all(map(torch.equal, sent(honest, 5), sent(changed, 5)))


def test_a_site_sends_no_more_sums_than_its_rows_have_cells(quick):
    run = fedcm.fit({"few": TABLE[:20], "many": TABLE[20:200]}, "x = a, b, c\nx -> t -> y\nx -> y", overrides=quick)
    assert alone(Interactions(target=target_of(run)), run._trained)["y"].flatten(1).any(1).tolist() == [False, True]


def test_only_covariates_can_be_asked_for_as_a_pair(run):
    with pytest.raises(PolicyError, match='not among the covariates of "y"'):
        alone(Regressions(target=target_of(run), pairs={"y": [("a", "y")]}), run._trained)

"""The search for terms, on rows whose structure is known. No network is trained."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, ndtr

from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.models.terms import CLIP, Factor, evaluated, tabulated
from fedcm_lightning.models.variables import Features
from fedcm_lightning.study import Study
from fedcm_lightning.training.growth.selection import stepwise

GRAPH = "x = a, b, c, d\nx -> y"


def grown(table, graph=GRAPH, *overrides):
    """The fits, and each copy's parameters of "y" for each row, `(copies, outputs, rows)`, before any training."""
    stated = Settings.of(compose_config(["dataset=csv", *overrides]))
    parts = table.groupby(table.pop("site") if "site" in table else table.index % 3)
    federation = Batched(sites := Sites({f"site {name}": rows for name, rows in parts}, stated))
    (study := Study(federation, stated, PartialGraph.parse(graph))).agree()
    federation.announce(found := study.grow())
    federation.stage("proxies")
    local, params = sites.proxies, {}
    (proxy,) = (each for key, each in local.proxies.generators().items() if key.column == "y")
    with torch.no_grad():
        by_site = proxy.params(Features(local.variables, local.rows.joined().codes(local.variables)))
    for (_, rows), own, places in zip(parts, by_site, local.identity[0][:, 1], strict=True):
        params |= dict(zip(rows.index[places[: len(rows)].numpy()], own.unbind(-1), strict=False))
    column = federation.agreement.schema["y"]
    params = torch.stack([params[each] for each in table.index], -1).numpy()
    return {each.column: each for each in found.fits}, params if column.levels else params * column.std + column.mean


def covariates(rows=3000, seed=0):
    random = np.random.default_rng(seed)
    return random, pd.DataFrame(random.normal(size=(rows, 4)), columns=[*"abcd"])


def error(found, truth):
    return np.sqrt(np.mean((found - np.asarray(truth)) ** 2))


def test_terms_are_the_products_that_they_name():
    a, b = lines = torch.randn(2, 50, generator=torch.Generator().manual_seed(0)) * 4
    above, wave = Factor("a", 0, "above", 0.5), Factor("b", 0, "wave", 3)
    terms = [(), (above, wave), (Factor("a", 0, "fall", 1), Factor("b", 0, "clipped"), Factor("b", 0, "below", 2))]
    truth = [
        a * 0 + 1,
        (a > 0.5) * np.cos(3 * np.pi * ndtr(b.numpy())),
        (1 - a).clamp(0, CLIP) * b.clamp(-CLIP, CLIP) * (b < 2),
    ]
    found = evaluated(lines[None], **tabulated(terms, {("a", 0): 0, ("b", 0): 1}))[0]
    assert found.numpy() == pytest.approx(np.stack(truth), abs=1e-4)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 10**6))
def test_no_chosen_term_is_worth_less_than_its_cost_and_clear_ones_are_the_best_subset(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(200, 7)) + 0.5 * random.normal(size=(200, 1))
    y = x @ (random.random(7) < 0.4) + random.normal(size=200)

    def loss(subset):
        return np.sum((y - x[:, subset] @ np.linalg.lstsq(x[:, subset], y)[0]) ** 2) + 16 * len(subset)

    best = min(([*each] for size in range(8) for each in combinations(range(7), size)), key=loss)
    assert sorted(stepwise(x.T @ x, x.T @ y, np.full(7, 16.0))) == best


@pytest.mark.parametrize("share", ["all", "[]"])
def test_a_product_of_three_steps_is_found_by_every_fold(share):
    random, x = covariates(6000)
    truth = 2 * ((x.a > 0.3) & (x.b < 0.7) & (x.d > -0.5)) + x.c
    _, params = grown(x.assign(y=truth + random.normal(size=len(x))), GRAPH, f"federation.share={share}")
    assert max(error(each, truth) for each in params[:, 0]) < (0.2 if share == "all" else 0.35)  # lines leave 0.65


def test_a_line_gets_the_error_of_least_squares_and_no_perceptron():
    random, x = covariates()
    y = (truth := x @ [1, -0.5, 0.2, 0]) + random.normal(size=len(x))
    fits, params = grown(x.assign(y=y))
    assert error(params[0, 0], truth) < 2.5 * np.sqrt(5 / len(x)) and fits["y"].is_whole


@pytest.mark.parametrize("noise", [lambda x, e: np.exp(e), lambda x, e: e * (0.3 + x.a.abs()), lambda x, e: np.sign(e)])
def test_residuals_of_another_shape_are_left_to_the_perceptron(noise):
    random, x = covariates()
    assert not grown(x.assign(y=x.b + noise(x, random.normal(size=len(x)))))[0]["y"].is_whole


def test_a_rare_event_that_is_common_in_one_corner_gets_its_logit_there():
    random, x = covariates(12_000)
    truth = -4.5 + 4 * ((x.a > 1) & (x.b > 0.5))
    _, params = grown(x.assign(y=random.binomial(1, expit(truth))))
    assert error(expit(2 * params[0, 0]), expit(truth)) < 0.03  # a constant leaves 0.08


def test_labels_without_an_order_get_terms_for_each_level():
    random, x = covariates(6000)
    logits = np.c_[0 * x.a, 2 * x.a * x.b, 2 * (x.c > 0) - 1]
    _, params = grown(x.assign(y=np.array([*"pqr"])[(logits + random.gumbel(size=logits.shape)).argmax(1)]))
    chances = [torch.tensor(each).softmax(1).numpy() for each in (2 * params[0].T, logits)]
    assert error(*chances) < 0.04


def test_each_site_gets_its_own_slope():
    random, x = covariates(4000)
    site = random.integers(20, size=len(x))
    truth = random.normal(0, 0.7, 20)[site] * x.b
    _, params = grown(x.assign(y=truth + random.normal(size=len(x)), site=site))
    assert error(params[0, 0], truth) < 1.5 * np.sqrt(20 / len(x))


def test_no_fold_knows_its_own_rows_under_a_label_of_many_levels():
    random = np.random.default_rng(0)
    label, noise = random.integers(300, size=3600), random.normal(size=3600)
    truth = random.normal(0, 2, 300)[label]
    _, params = grown(pd.DataFrame({"x": [f"n{each}" for each in label], "y": truth + noise}), "x -> y")
    copies = params[:, 0] - truth
    unseen = copies[1:][np.abs(copies[1:] - copies[0]).argmax(0), np.arange(3600)]
    assert (
        error(params[0, 0], truth) < 0.4
        and np.corrcoef(copies[0], noise)[0, 1] > 0.2 > np.corrcoef(unseen, noise)[0, 1]
    )


def test_no_term_sets_a_few_people_apart():
    random, x = covariates(600)
    x["d"] = (x.index % 100 == 0) * 1  # six people, who alone answer to "a"
    fits, _ = grown(x.assign(y=x.b + 3 * x.d * (x.a > 0) + 0.3 * random.normal(size=len(x))))
    assert not [term for term in fits["y"].terms if any(each.column == "d" and each.shape == "above" for each in term)]


@pytest.mark.parametrize("cases", [0, 3, 6])
def test_a_side_effect_that_hardly_anyone_has_doesnt_stop_the_search(cases):
    random, x = covariates(900)
    fits, params = grown(x.assign(y=x.a + random.normal(size=900), k=(x.index < cases) * 1), f"{GRAPH}\nx -> k")
    assert error(params[0, 0], x.a) < 0.2 and all(np.isfinite(each.coefficients).all() for each in fits.values())

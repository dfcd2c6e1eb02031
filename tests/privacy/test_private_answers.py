"""What a private study gives for its budget: an answer, terms for its sites, and a graph."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks import private_answers as cases
from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.errors import DataError
from fedcm_lightning.estimands.private import request_of
from fedcm_lightning.estimators.private import SHARES, ScoreLengths, ScoreSums
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.private_moments import CrossProducts
from fedcm_lightning.privacy.budget import ANSWER_SHARE, DISCOVERY_SHARE, multiplier

pytestmark = [pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning"), pytest.mark.usefixtures("fix_noise")]

PRIVATE = ["privacy.epsilon=3"]
BINARY = "dataset.types={V:binary,T:binary,M:{type:bounded,low:-9,high:9},Y:binary}"
ASKED = ["query.treatment=T", "query.outcome=Y"]


def prepared(graph, tables, *overrides):
    quiet = ["dataset=csv", "objective=likelihood", "trainer.progress_bar=false", BINARY, *ASKED, *PRIVATE]
    return pipeline.prepare(compose_config([*quiet, *overrides]) | {"graph": {"edges": graph}}, tables)


def binary_tables(treated=(0.2, 0.8), rows=3000):
    """The risk is 0.1, and 0.4 more at the second site, 0.1 more with V, and 0.2 more with both V and T."""
    random, made = np.random.default_rng(0), {}
    for index, (site, chance) in enumerate(zip(("north", "south"), treated, strict=True)):
        v, t = random.integers(2, size=rows), (random.random(rows) < chance) * 1
        y = random.random(rows) < 0.1 + 0.4 * index + 0.1 * v + 0.2 * v * t
        made[site] = pd.DataFrame({"V": v, "T": t, "M": t + random.normal(size=rows), "Y": y * 1})
    return made


def holds(effect, truth, widest):
    return effect.interval[0] < truth < effect.interval[1] < effect.interval[0] + widest


@pytest.mark.parametrize(
    ("outcome", "kind", "widest"), [(cases.number, cases.NUMBER, 0.25), (cases.survival, cases.SURVIVAL, 0.1)]
)
def test_the_answer_holds_the_truth_where_the_sites_confound_it(outcome, kind, widest):
    tables, truth = cases.study(outcome, 0, sites=2)
    released, own = cases.answered(tables, kind, PRIVATE)
    assert holds(released, truth, widest) and holds(own, truth, widest)
    assert "within the privacy budget" in released.warnings[0] and not released.sites


@pytest.mark.parametrize(
    ("overrides", "truth", "widest"),
    [([], 0.1, 0.1), (["query.given={V:1,T:1}", "query.scale=ratio"], 0.72 / 0.52, 0.5)],
)
def test_tables_of_counts_get_site_terms(overrides, truth, widest):
    run, effect, _ = pipeline.train(prepared("V -> T -> Y\nV -> Y", binary_tables(), *overrides))
    assert holds(effect, truth, widest) and holds(run.effect("T", "Y"), 0.1, 0.1)
    assert run.sample(4000, site="south", seed=0)["T"].mean() == pytest.approx(0.8, abs=0.04)


def test_sites_that_fix_the_treatment_get_no_interval():
    effect = pipeline.train(prepared("V -> T -> Y\nV -> Y", binary_tables((0, 1))))[1]
    assert effect.interval is None and "Poor overlap" in effect.warnings[1]


def test_too_few_rows_get_no_answer_and_no_site_terms():
    run, effect, _ = pipeline.train(prepared("V -> T -> Y\nV -> Y", binary_tables(rows=20), "federation.rounds=1"))
    assert effect.estimate is None and "drowns the answer" in effect.warnings[0]
    assert all(any(words in each for each in run.warnings) for words in ("too small for terms", "only 5 steps"))


@pytest.mark.parametrize(
    ("graph", "overrides", "reason"),
    [
        ("V -> T -> Y", ["federation.share=[Y]"], 'federation.share lacks "T"'),
        ("T -> V -> Y\nT <-> Y", [], '"T" has a hidden confounder'),
        ("T -> V -> Y", ["query.via=V"], "query.via"),
        ("M -> Y", ["query.treatment=M", "query.values=[0,1]"], "one discrete treatment"),
    ],
)
def test_a_query_beyond_the_budget_takes_no_share_of_it(graph, overrides, reason):
    study = prepared(graph, binary_tables(rows=50), *overrides)
    assert any(reason in each for each in study.study.notes) and not study.sites.plan.noise.answer


def test_one_row_moves_the_answers_sums_by_the_accounted_sensitivity(monkeypatch):
    """The row comes first, so every other row's draws of the mediator would move if they went by position."""
    rows = binary_tables(rows=200)["north"]
    study = prepared("V -> T -> M -> Y\nV -> Y", {"north": rows})
    sites, privacy = study.sites, study.settings.privacy
    with torch.no_grad():
        for each in sites.proxies.proxies.parameters():
            each.copy_(torch.randn(each.shape, generator=torch.Generator().manual_seed(0)) / 3)
    target = request_of(sites.agreement, study.settings.query).under(sites.agreement.graph)
    statistics = ScoreLengths(estimand=target), ScoreSums(estimand=target, clip=0.05)

    def released():
        return {name: each for one in statistics for name, each in Batched(sites).total(one).items() if name in SHARES}

    noisy = [released() for _ in range(100)]
    monkeypatch.setattr("fedcm_lightning.gate.noise.gaussian", lambda sd, *shape: np.zeros(shape))
    monkeypatch.setattr("fedcm_lightning.estimators.private_scores.uniform", lambda *shape: np.full(shape, 0.5))
    without = released()
    sites.tables["north"] = pd.concat([pd.DataFrame([{"V": 1, "T": 1, "M": -9, "Y": 1}]), rows])
    assert [float((each - without[name]).norm()) for name, each in released().items()] == pytest.approx(
        [1] * 4, abs=1e-3
    )
    precision = sum(1 / float(torch.stack([each[name] for each in noisy]).var(0).mean()) for name in SHARES)
    assert precision**-0.5 == pytest.approx(multiplier(privacy, ANSWER_SHARE), rel=0.15)


def test_discovery_finds_the_edges_or_says_that_the_noise_drowns_them():
    tables, truth = cases.linear_tables(0, 5, 2000)
    found = [cases.discovered_pairs(tables, PRIVATE) for _ in range(10)]  # each with other noise
    assert np.mean([len(each & truth) for each in found]) >= 0.9 * len(truth)
    assert np.mean([len(each - truth) for each in found]) <= 0.1 * (10 - len(truth))  # of the ten pairs
    with pytest.raises(DataError, match="drowns the covariances"):
        cases.discovered_pairs({site: each[:60] for site, each in tables.items()}, PRIVATE)


def test_one_row_moves_the_moments_by_the_accounted_sensitivity():
    rows = binary_tables(rows=3000)["north"][["V", "M"]]
    types = "dataset.types={V:binary,M:{type:bounded,low:-9,high:9}}"
    config = compose_config(["dataset=csv", "graph=discovered", "graph.columns=[V,M]", types, *PRIVATE])
    sites = pipeline.prepare(config, {"north": rows}).sites
    moments = CrossProducts(scales={"V": (0.5, 0.5), "M": (0.0, 1e-3)})
    moved = np.linalg.norm(moments.products(rows, sites) - moments.products(rows[1:], sites))
    noise = torch.stack([Batched(sites).total(moments)["products"] for _ in range(100)]).var(0).mean()
    assert math.sqrt(noise) / moved == pytest.approx(multiplier(sites.settings.privacy, DISCOVERY_SHARE), rel=0.1)
    assert sites.plan.noise.discovery == multiplier(sites.settings.privacy, DISCOVERY_SHARE)

"""The shortcuts of training give what the plain computation does."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import fedcm_lightning as fedcm
from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.models.lookups import Lookups
from fedcm_lightning.models.rows import take
from fedcm_lightning.models.variables import Features
from fedcm_lightning.training import row_batches
from fedcm_lightning.training.loader import Loader

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "code -> T -> Y\ncode -> Y\nX -> Y\nward -> Y\ncode -> A\nX -> B\nward -> B"
TYPES = "dataset.types={ward:ordinal}"


def table(rows, seed):
    random = np.random.default_rng(seed)
    code, ward = random.permutation(rows) % 140, random.permutation(rows) % 130
    numbers = dict(zip("XYAB", random.normal(size=(4, rows)), strict=True))
    return pd.DataFrame({"code": [f"D{each}" for each in code], "ward": ward, "T": code % 2, **numbers})


@pytest.mark.parametrize("kept", [True, False], ids=["one table", "a table for each batch"])
@pytest.mark.parametrize("copies", [1, 3])
def test_a_batch_gives_each_generator_its_own_likelihood_of_the_next_rows(monkeypatch, kept, copies):
    monkeypatch.setattr(row_batches, "KEPT_CELLS", [2**30 * kept] * 2)
    tables = {"north": table(700, 0), "south": table(450, 1)}
    config = compose_config(["dataset=csv", TYPES, "intervals.replicas=0"]) | {"graph": {"edges": GRAPH}}
    study = pipeline.prepare(config, tables).study
    study.federation.stage("proxies")
    local = study.federation.local.proxies
    rows, looked_up = local.rows.parts[0], 0
    rows = replace(rows, values=rows.values.repeat(1, copies, 1, 1))
    rows.values[:, 1:, :, :450] = rows.values[:, 1:, :, :450].flip(-1)
    stacks = [stack for stack in local.proxies.stacks if not stack.signature.cells]
    (batches,) = Loader(stacks, rows, 200, {}, looks_up=True).batches(2, 1)
    values = take(rows.values, torch.tensor([[350], [300]]) + torch.arange(175).minimum(torch.tensor([[174], [149]])))
    counted = (torch.arange(175) < torch.tensor([175, 150])[:, None, None]).float()  # of four batches, and of three
    codes = {name: local.variables[name].code(values[:, :, at]) for at, name in enumerate(rows.columns)}
    for stack, batch in zip(stacks, batches, strict=True):
        stack.replicate(copies)
        looked_up += len(stack.conditionals) * isinstance(batch.inputs, Lookups)
        for weight in stack.network.parameters():
            weight.data = 0.1 * torch.randn_like(weight)
        found = stack.likelihood_loss(batch).unflatten(0, (-1, 2))
        for own, generator in zip(found, stack.generators().values(), strict=True):
            params = generator.params(Features(local.variables, codes))
            plain = stack.signature.head.loss(params, generator.log_scale, codes[generator.column])
            assert torch.allclose(own, (plain * counted).sum(-1) / counted.sum(-1), rtol=1e-4)
    assert looked_up >= 3


def test_plain_mechanisms_leave_the_stack_of_flexible_ones_and_both_go_on_learning():
    a, b, c, d = np.random.default_rng(0).normal(size=(4, 3000))
    rows = pd.DataFrame({"A": a, "B": b, "line": a - b + c, "fan": 2 * (a + b) + 0.3 * d * (0.1 + np.abs(a - b))})
    graph = "A -> line\nB -> line\nA -> fan\nB -> fan"
    run = fedcm.fit(rows, graph, overrides=["dataset.sites=2", "federation.tuning_rounds=20", "federation.rounds=15"])
    deep = {key.column: each.network.deep for key, each in run._trained.proxies.items()}
    assert deep["fan"] and not deep["line"]
    drawn = run.sample(4000, do={"A": 1, "B": -0.5})
    assert [drawn["line"].mean(), drawn["fan"].mean()] == pytest.approx([1.5, 1.0], abs=0.15)


@pytest.mark.parametrize(("rounds", "stage"), [(40, "covariates"), ("null", "proxies")])
def test_covariates_learn_their_joint_distribution_in_their_own_few_rounds(rounds, stage):
    random = np.random.default_rng(0)
    covariance = 0.7 ** np.abs(np.subtract.outer(*[np.arange(9)] * 2))
    rows = pd.DataFrame(random.multivariate_normal(np.zeros(9), covariance, 3000)).add_prefix("x")
    graph = f"C = {', '.join(rows)}\nC -> Y"
    brief = ["dataset.sites=3", f"federation.rounds={rounds}", "objective=likelihood"]
    run = fedcm.fit(rows.assign(Y=rows.x0 + random.normal(size=3000)), graph, overrides=brief)
    assert sum(record["stage"] == stage for record in run._history) == 10
    assert np.abs(run.sample(20_000)[list(rows)].cov().to_numpy() - covariance).max() < 0.12

import numpy as np
import pandas as pd
import pytest
import torch

import fedcm_lightning as fedcm
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.federation.callback import FederatedLoop, participants
from fedcm_lightning.federation.decisions import Agreed
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.strategy import STRATEGIES, Strategy
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.tables import summarise
from fedcm_lightning.tables.agreement import agree_on_model
from fedcm_lightning.training.causal_model import CausalModelTraining
from fedcm_lightning.training.stages import Stages

GRAPH = "Z -> X -> Y\nZ <-> Y"


def site(rows, seed):
    random = np.random.default_rng(seed)
    z = random.integers(0, 2, rows)
    x = random.binomial(3, 0.3 + 0.4 * z)
    return pd.DataFrame({"Z": z, "X": x, "Y": x + z + random.normal(size=rows)})


SITES = {"a": site(70, 0), "b": site(300, 1), "c": site(90, 2)}


def agreed(tables, overrides):
    settings = Settings.of(compose_config(overrides))
    summaries = {name: summarise(table) for name, table in tables.items()}
    return agree_on_model(PartialGraph.parse(GRAPH), summaries, settings.federation), settings


def fitting(agreement, settings, tables):
    sites = Sites(tables, settings)
    sites.follow(Agreed.on(agreement))
    return sites.proxies, sites.stage("proxies")


def test_average_weighs_sites_by_their_rows():
    updates, rows = torch.arange(24.0).view(2, 3, 4), torch.tensor([[1.0, 2, 7], [5, 0, 5]])
    expected = [np.average(updates[i], axis=0, weights=rows[i]) for i in range(2)]
    assert Strategy({}, None).aggregate("weight", updates, rows)[:, 0].numpy() == pytest.approx(np.array(expected))


def test_a_fraction_of_the_sites_takes_part_and_all_get_a_turn():
    masks = np.array([participants(10, 0.3, seed=0, round_=each) for each in range(50)])
    assert (masks.sum(1) == 3).all() and masks.any(0).all()
    assert participants(10, 0.01, 0, 0).sum() == 1


@pytest.mark.parametrize("objective", ["hybrid", "wgan"])
def test_the_batched_rounds_equal_the_sites_stepped_one_by_one(objective):
    overrides = [f"objective={objective}", "federation.rounds=2", "federation.tuning_rounds=0", "intervals.replicas=2"]
    # Both runs must cut the same batches, also where the critics' noise is as long as a batch.
    agreement, settings = agreed(SITES, [*overrides, "federation.share=[X,Y,Z]", "federation.batch_size=60"])
    together, stage = fitting(agreement, settings, SITES)
    Stages(settings.trainer, settings.seed).run(stage, [FederatedLoop()])

    alone, stages = zip(*(fitting(agreement, settings, {name: table}) for name, table in SITES.items()), strict=True)
    optimizers = [each.pair.configure_optimizers() for each in stages]
    for round_ in range(2):
        for each, own in zip(stages, optimizers, strict=True):
            each.pair.local_update(each.round(round_, settings.seed).batches, own, round_)
        sent = [each.update(own).values() for each, own in zip(stages, optimizers, strict=True)]
        for tensors in zip(*sent, strict=True):
            mean = sum(len(table) * tensor for table, tensor in zip(SITES.values(), tensors, strict=True)) / 460
            for tensor in tensors:
                tensor.copy_(mean)

    for index, each in enumerate(alone):
        for key, generator in together.proxies.generators().items():
            for batched, single in zip(
                generator.parameters(), each.proxies.generators()[key].parameters(), strict=True
            ):
                torch.testing.assert_close(batched[index], single[0], atol=2e-3, rtol=0)


def weights_of(run, name):
    return [p.detach() for p in run._trained.site(name).dcm.parameters()]


def test_another_sites_rows_count_only_through_the_shared_proxies_and_the_summaries(quick):
    def fit(table, share):
        return weights_of(fedcm.fit(SITES | {"b": table}, GRAPH, share=share, overrides=quick), "a")

    def same(first, second):
        return all(torch.allclose(a, b, atol=1e-6, rtol=0) for a, b in zip(first, second, strict=True))

    # Reversing a column leaves its summary alone. Reversing Y also leaves all that the proxy of X sees.
    b = SITES["b"]
    other_y, other_x = (b.assign(**{name: b[name].to_numpy()[::-1]}) for name in "YX")
    shared = fit(b, ["X"])
    assert same(shared, fit(other_y, ["X"]))
    assert not same(shared, fit(other_x, ["X"]))
    assert same(fit(b, []), fit(other_x, []))


def test_bytes_are_logged_and_none_are_sent_without_federation(quick):
    def sent(share):
        history = fedcm.fit(SITES, GRAPH, share=share, overrides=[*quick, "objective=likelihood"])._trained.history
        return [record["bytes_sent"] for record in history if record["stage"] == "proxies"]

    assert set(sent([])) == {0}
    # X has 4 levels, so 5 outputs, and reads 1 binary input, which needs no perceptron. Weights travel with two
    # moments, in float32, for the main copy, 6 folds and 2 replicas.
    assert sent(["X"])[0] == 4 * 3 * (1 + 6 + 2) * (5 * 3 + 1)


def test_fedprox_keeps_a_round_closer_to_its_start():
    def distance(overrides):
        agreement, settings = agreed(SITES, ["federation.local_steps=20", *overrides])
        local, _ = fitting(agreement, settings, SITES)
        start = [p.detach().clone() for p in local.proxies.parameters()]
        local.proxies.local_update(local.batches(0), local.proxies.configure_optimizers(), 0)
        return sum(
            float((p.detach() - q).square().sum()) for p, q in zip(local.proxies.parameters(), start, strict=True)
        )

    assert distance(["federation.algorithm=fedprox", "federation.proximal=10"]) < 0.2 * distance([])


class OneRound(Stages):
    """Steps each stage once outside Lightning, and reads no number back."""

    def run(self, stage, callbacks=()):
        losses = stage.pair.local_update([next(iter(stage.batches(0)))], stage.pair.configure_optimizers(), 0)
        self.history.append({"stage": stage.name, "devices": {loss.device.type for loss in losses.values()}})


@pytest.mark.parametrize("objective", ["hybrid", "wgan"])
def test_a_whole_training_step_runs_on_the_meta_device(objective, quick, monkeypatch):
    """A stray CPU tensor or a read of a value raises there, as it would fail or stall on a GPU."""
    tables = SITES | ({"a": SITES["a"].mask(np.eye(70, 3, dtype=bool))} if objective == "hybrid" else {})
    agreement, settings = agreed(tables, [*quick, f"objective={objective}"])
    monkeypatch.setattr("fedcm_lightning.training.stages.find_device", lambda hardware: torch.device("meta"))
    stages, (local, stage) = OneRound(settings.trainer, 0), fitting(agreement, settings, tables)
    stages.run(stage)
    for name, update in stage.update([]).items():
        update.copy_(stage.pair.strategy.aggregate(name, update, stage.rows(name)))
    training = CausalModelTraining(
        agreement, agreement.graph, local.variables, local.proxies.generators(), local.imputed_rows()[0], settings
    )
    assert isinstance(training.train(stages), DCM)
    assert stages.history[-1]["stage"] == "critics"
    assert all(record["devices"] == {"meta"} for record in stages.history)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_run_agrees_with_a_cpu_run_and_opens_on_the_cpu(tmp_path):
    fedcm.fit(SITES, GRAPH, overrides=["trainer=gpu"]).save(tmp_path / "run")
    on_gpu, on_cpu = (run.effect("Z", "Y").estimate for run in (fedcm.load(tmp_path / "run"), fedcm.fit(SITES, GRAPH)))
    assert on_gpu == pytest.approx(on_cpu, abs=0.1)


def test_fedopt_is_fedavg_without_momentum_and_heavy_ball_with_it(quick):
    def fit(*overrides):
        return weights_of(
            fedcm.fit(SITES, GRAPH, overrides=[*quick, "objective=likelihood", "latents.steps=1", *overrides]), "a"
        )

    torch.testing.assert_close(
        fit("federation.algorithm=fedopt", "federation.server_momentum=0"), fit(), atol=1e-3, rtol=0
    )
    settings = Settings.of(compose_config(["federation.server_momentum=0.5", "federation.server_lr=2"])).federation
    ours, theirs = torch.zeros(1, 1, 3), torch.zeros(3, requires_grad=True)
    strategy, optimizer = STRATEGIES["fedopt"]({"w": ours}, settings), torch.optim.SGD([theirs], lr=2, momentum=0.5)
    for change in torch.randn(4, 3, generator=torch.Generator().manual_seed(0)):
        strategy.start_round()
        ours.copy_(strategy.aggregate("w", (ours + change)[None], torch.ones(1, 1))[0])
        theirs.grad = -change
        optimizer.step()
    torch.testing.assert_close(ours[0, 0], theirs.detach())

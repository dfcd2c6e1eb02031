"""The module, its data and the loop under a user's own trainer; and each of Lightning's arguments and callbacks."""

import inspect
import re
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger

import fedcm_lightning as fedcm
from fedcm_lightning.config.trainer import REFUSED, Hardware
from fedcm_lightning.data.synthetic import front_door_example
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.models.pair import clip
from fedcm_lightning.training.callbacks import UNSUPPORTED

pytestmark = pytest.mark.filterwarnings("ignore")

MODEL = front_door_example()
SITES, GRAPH = {name: MODEL.sample(1500, seed) for seed, name in enumerate("ab")}, "Z -> X -> Y\nZ <-> Y"
W, TO_T, TO_Y = np.random.default_rng(0).normal(size=(3, 200))
SMALL = pd.DataFrame({"w": W, "t": (W + TO_T > 0) * 1, "y": (W + TO_T > 0) + W + TO_Y})
BRIEF = ["dataset.sites=2", "objective=likelihood", "trainer.progress_bar=false", "report=false"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer(*more, **arguments):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return lightning.Trainer(callbacks=[fedcm.FederatedLoop(), *more], **quiet | arguments)


def sampled(model):
    return np.diff([model.sample(20_000, {"Z": each}, seed=0)["Y"].mean() for each in (0, 1)])[0]


def test_the_manuals_page_works_as_written_and_its_critic_plays(capsys):
    (script,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/lightning.md").read_text(), re.S)
    exec(script, made := {})
    assert made["after"] - made["before"] == pytest.approx(2, abs=0.2)
    first = next(each for each in made["model"].to_run()._history if each["stage"] == "critics")
    assert first["critic_loss"] > 2  # each hinge starts at one, where Wasserstein's two terms cancel


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    data, folder = fedcm.SitesDataModule(SITES, GRAPH), tmp_path_factory.mktemp("own")
    saver = callbacks.ModelCheckpoint(folder, save_last=True, save_top_k=-1, every_n_epochs=20)
    (own := trainer(saver, max_epochs=40, logger=CSVLogger(folder))).fit(model := fedcm.FederatedDCM(data), data)
    return data, model, own, folder


def test_ones_own_trainer_gives_the_model_of_fit_on_one_axis_of_steps(fitted):
    _, model, own, _ = fitted
    run = fedcm.fit(SITES, GRAPH, overrides=["federation.rounds=40", "trainer.progress_bar=false"])
    assert own.current_epoch == 40 and model.to_run().effect("Z", "Y") == run.effect("Z", "Y")
    logged = pd.read_csv(Path(own.logger.log_dir) / "metrics.csv")
    assert logged.step.tolist() == [*range(len(run._history))]
    for stage in ("proxies", "latents", "critics"):
        assert logged[f"{stage}/held_out_loss"].count() == logged[f"{stage}/round"].count() > 0


def test_checkpoints_open_by_both_routes_and_hold_no_rows(fitted):
    folder, truth = fitted[3], MODEL.effect("Z", "Y")
    for name, is_cut in (("last", False), ("epoch=39-step=40", False), ("epoch=19-step=20", True)):
        run = fedcm.load(path := folder / f"{name}.ckpt")
        assert sampled(run) == sampled(fedcm.FederatedDCM.load_from_checkpoint(path)) == pytest.approx(truth, abs=0.05)
        assert any(each.code == "cut_short" for each in run.warnings) == is_cut
        saved = torch.load(path, weights_only=True)
        tensors = [each for each in torch.utils._pytree.tree_leaves(saved) if torch.is_tensor(each)]
        assert saved["stage"] == "proxies" and not any(1500 in each.shape for each in tensors)
    assert sampled(fedcm.load(folder / "last.ckpt")) == sampled(fitted[1])
    (folder / "other.ckpt").write_text("no checkpoint")
    with pytest.raises(fedcm.FedcmError, match="neither a run folder nor a checkpoint"):
        fedcm.load(folder / "other.ckpt")


def test_a_finished_model_goes_on_for_more_rounds():
    data = fedcm.SitesDataModule(SITES, GRAPH, overrides=["objective=likelihood", "latents.steps=10"])
    (first := trainer(max_epochs=3)).fit(model := fedcm.FederatedDCM(data), data)
    path, _ = first.checkpoint_callback.best_model_path, model.to_run().save("run")
    trainer(max_epochs=5).fit(resumed := fedcm.FederatedDCM(data), data, ckpt_path=path)
    trainer(max_epochs=2).fit(again := fedcm.FederatedDCM.load_from_checkpoint(path), data)
    longer = fedcm.fit(SITES, GRAPH, overrides=["start_from=run", "trainer.max_epochs=2", "latents.steps=10"])
    for run in (resumed.to_run(), again.to_run(), longer):
        losses = [each["held_out_loss"] for each in run._history if each["stage"] == "proxies"]
        assert len(losses) == 5 and losses[3] < losses[2] < losses[0]
    with pytest.raises(ConfigError, match="differs in its columns"):
        fedcm.fit({"a": SITES["a"]}, GRAPH, overrides=["start_from=run"])
    other = fedcm.SitesDataModule({name: each[:900] for name, each in SITES.items()}, GRAPH)
    with pytest.raises(ConfigError, match="of other tables"):
        trainer(max_epochs=5).fit(fedcm.FederatedDCM(other), other, ckpt_path=path)


def test_a_subclass_with_arguments_of_its_own_loads(fitted):
    class Margin(fedcm.FederatedDCM):
        def __init__(self, data, margin=1.0):
            super().__init__(data)

    assert sampled(Margin.load_from_checkpoint(fitted[3] / "last.ckpt")) == sampled(fitted[1])


def test_an_optimiser_of_all_the_parameters_is_refused():
    class Whole(fedcm.FederatedDCM):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    data = fedcm.SitesDataModule(SMALL, "w -> t -> y", overrides=BRIEF)
    with pytest.raises(ConfigError, match="generator_parameters"):
        trainer(max_epochs=1).fit(Whole(data), data)


def test_under_fit_each_stage_names_its_checkpoint_and_the_last_is_the_finished_model(quick):
    saver = "+callbacks.keep={_target_:lightning.pytorch.callbacks.ModelCheckpoint,save_last:true}"
    run = fedcm.fit(SITES, GRAPH, overrides=[*quick, saver, "output_dir=run", "report=false"])
    names = {each.stem.partition("-")[0] for each in Path("run").rglob("*.ckpt")}
    assert names == {"last", *(each["stage"] for each in run._history)} and not [*Path("run").rglob("last-*")]
    assert sampled(fedcm.load(*Path("run").rglob("last.ckpt"))) == sampled(run)


def test_clipping_keeps_each_member_apart():
    gradients = [torch.randn(3, 2, 4), torch.randn(3, 2, 5, 2)]
    gradients[0][0] *= 100
    apart = [[torch.nn.Parameter(each[a, b].clone()) for each in gradients] for a in range(3) for b in range(2)]
    for own in apart:
        for each in own:
            each.grad = each.detach().clone()
        torch.nn.utils.clip_grad_norm_(own, 3.5)
    clip(gradients, Hardware.plain().model_copy(update={"gradient_clip_val": 3.5}), 2)
    for at, each in enumerate(gradients):
        torch.testing.assert_close(each.flatten(0, 1), torch.stack([own[at].grad for own in apart]))


class Spy(lightning.Callback):
    """What the proxies' stage did."""

    seen = None

    def on_train_start(self, trainer, pl_module):
        Spy.seen = {"trainer": trainer, "steps": 0, "checks": 0, "longest": 0.0}
        Spy.seen |= {"strict": torch.are_deterministic_algorithms_enabled(), "anomalies": torch.is_anomaly_enabled()}

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        Spy.seen["steps"] += 1

    def on_train_batch_end(self, trainer, pl_module, *_):
        pl_module.log("own", 1.0)
        gradients = (each.grad for each in pl_module.parameters() if each.grad is not None and each.numel())
        Spy.seen["longest"] = max(float(each.abs().max()) for each in gradients)

    def on_validation_end(self, trainer, pl_module):
        Spy.seen["checks"] += 1
        Spy.seen["inferring"] = torch.is_inference_mode_enabled()


def fit(*overrides):
    spy = f"+callbacks.spy._target_='{__name__}:Spy'"
    return fedcm.fit(SMALL, "w -> t -> y\nw -> y", overrides=[*BRIEF, spy, "output_dir=run", *overrides])


def rounds(run):
    return len(run._history)


def is_cut(run):
    return any(each.code == "cut_short" for each in run.effect("t", "y").warnings)


def logged(name):
    return pd.read_csv("run/metrics.csv").filter(like=name).dropna(how="all")


STOP = "+callbacks.c={_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val_loss,patience:1,min_delta:99}"
EFFECTS = {  # by argument: its settings, and what they change in ten rounds of five steps
    "accelerator": (
        "auto",
        lambda run: Spy.seen["trainer"].strategy.root_device.type == ("cpu", "cuda")[torch.cuda.is_available()],
    ),
    "devices": ("1", lambda run: Spy.seen["trainer"].world_size == 1),  # test_ranks.py has two
    "num_nodes": ("1", lambda run: Spy.seen["trainer"].num_nodes == 1),
    "strategy": ("ddp", lambda run: rounds(run) == 10),
    "precision": (
        "16-mixed",
        lambda run: run.effect("t", "y").estimate == pytest.approx(1, abs=0.4) and 0 < Spy.seen["longest"] < 5,
    ),
    "max_epochs": ("3", lambda run: rounds(run) == 3),
    "max_steps": ("2", lambda run: rounds(run) == 2),
    "min_epochs": (f"4 {STOP}", lambda run: rounds(run) == 4),
    "min_steps": (f"5 {STOP}", lambda run: rounds(run) == 5),
    "max_time": ("{milliseconds:1}", lambda run: rounds(run) == 1 and is_cut(run)),
    "fast_dev_run": ("2", lambda run: rounds(run) == 2 and is_cut(run)),
    "gradient_clip_val": ("0.001", lambda run: 0 < Spy.seen["longest"] < 0.001),
    "gradient_clip_algorithm": (
        "value trainer.gradient_clip_val=0.001",
        lambda run: Spy.seen["longest"] == pytest.approx(0.001),
    ),
    "accumulate_grad_batches": ("2", lambda run: Spy.seen["steps"] == 30),
    "check_val_every_n_epoch": ("5", lambda run: Spy.seen["checks"] == 2),
    "log_every_n_steps": ("5", lambda run: len(logged("own")) == 2),
    "enable_checkpointing": (
        "false",
        lambda run: not any("Resumable" in str(each) for each in Spy.seen["trainer"].callbacks),
    ),
    "enable_progress_bar": ("true", lambda run: Spy.seen["trainer"].progress_bar_callback),
    "enable_model_summary": ("true", lambda run: any("Summary" in str(each) for each in Spy.seen["trainer"].callbacks)),
    "deterministic": ("true", lambda run: Spy.seen["strict"] and not torch.are_deterministic_algorithms_enabled()),
    "benchmark": (
        "true",
        lambda run: Spy.seen["trainer"]._accelerator_connector and not torch.backends.cudnn.benchmark,
    ),
    "inference_mode": ("false", lambda run: not Spy.seen["inferring"]),
    "profiler": ("simple", lambda run: "training_step" in Path("run/fit-profile-proxies.txt").read_text()),
    "detect_anomaly": ("true", lambda run: Spy.seen["anomalies"]),
}


@pytest.mark.parametrize("name", [*inspect.signature(lightning.Trainer).parameters])
def test_each_argument_of_the_trainer_has_its_effect_or_is_refused_with_the_reason(name):
    if name in EFFECTS:
        stated, holds = EFFECTS[name]
        assert holds(fit(*f"trainer.{name}={stated}".split()))
        return
    for plus in ("", "+"):
        with pytest.raises(ConfigError, match=f"trainer.{name} can't be used, since {re.escape(REFUSED[name])}"):
            fit(f"{plus}trainer.{name}=1")


CALLBACKS = {
    "DeviceStatsMonitor": ("", lambda run: len(logged("cpu_percent"))),
    "EarlyStopping": ("monitor:val_loss,patience:2,min_delta:99", lambda run: rounds(run) == 3),
    "LearningRateMonitor": (
        "",
        lambda run: {*pd.read_csv("run/metrics.csv").step[logged("lr-").index]} == {*range(10)},
    ),
    "ModelCheckpoint": (
        "monitor:val_loss",
        lambda run: fedcm.load(*Path("run").rglob("proxies-*.ckpt")).sites == run.sites,
    ),
    "OnExceptionCheckpoint": ("dirpath:failed", lambda run: not Path("failed").exists()),
    "Timer": ("duration:{milliseconds:0.001}", lambda run: rounds(run) <= 1 and is_cut(run)),
    **dict.fromkeys(("ModelSummary", "RichModelSummary"), ("", lambda run: rounds(run) == 10)),
    **dict.fromkeys(
        ("RichProgressBar", "TQDMProgressBar"), ("", lambda run: Spy.seen["trainer"].progress_bar_callback)
    ),
}


@pytest.mark.parametrize(
    "name", sorted({*callbacks.__all__} - {"Callback", "Checkpoint", "ProgressBar", "LambdaCallback"})
)
def test_each_of_lightnings_callbacks_has_its_effect_or_is_refused_with_the_reason(name):
    arguments, holds = CALLBACKS.get(name, ("", None))
    stated = f"+callbacks.c={{_target_:lightning.pytorch.callbacks.{name},{arguments}}}".replace(",}", "}")
    if holds:
        assert holds(fit(stated))
        return
    with pytest.raises(ConfigError, match="|".join(map(re.escape, UNSUPPORTED.values()))):
        fit(stated)


@pytest.fixture(scope="module")
def small():
    return fedcm.SitesDataModule(SMALL, "w -> t -> y\nw -> y", overrides=BRIEF)


def test_ones_own_trainer_clips_accumulates_stops_early_and_calls_a_lambda(small):
    ends, stop = [], callbacks.EarlyStopping("val_loss", min_delta=99, patience=2)
    counter = callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, module: ends.append(module.stage.name))
    own = trainer(Spy(), stop, counter, max_epochs=9, gradient_clip_val=0.001, accumulate_grad_batches=5)
    own.fit(model := fedcm.FederatedDCM(small), datamodule=small)
    assert ends == ["proxies"] * 3 and Spy.seen["steps"] == 3 and Spy.seen["longest"] < 0.001 == own.gradient_clip_val
    assert list(model.sample(3)) == ["w", "t", "y"]


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (lambda: lightning.Trainer(max_epochs=1, logger=False), "FederatedLoop"),
        (lambda: trainer(precision="64-true"), "always float32"),
        (lambda: trainer(overfit_batches=1), "give those rows away"),
        (lambda: trainer(limit_train_batches=3), "local_steps"),
        (lambda: trainer(callbacks.StochasticWeightAveraging(0.1)), "one optimiser"),
        (lambda: fedcm.SitesDataModule(SMALL, "t -> y", overrides=["output_dir=run"]), "is for fedcm.fit"),
    ],
)
def test_what_ones_own_trainer_cannot_do_is_refused(small, made, message):
    with pytest.raises(ConfigError, match=message):
        made().fit(fedcm.FederatedDCM(small), datamodule=small)


def test_each_sites_loss_is_logged_only_where_the_coordinator_may_read_it():
    fit("output_dir=secure")
    fit("privacy.secure_aggregation=false")
    assert "site_loss" not in Path("secure/metrics.csv").read_text()
    assert logged("site_loss").mean(axis=1).tolist() == pytest.approx(logged("generator_loss").iloc[:, 0].tolist())

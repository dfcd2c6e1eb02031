"""The seams, used from outside the package."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedcm_lightning as fedcm
from fedcm_lightning.cli import train
from fedcm_lightning.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

ROOT = Path(__file__).parents[2]
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"W": (w := RANDOM.normal(size=1200)), "T": (t := 1 * (w + RANDOM.logistic(size=1200) > 0))})
TABLE["Y"] = 2 * t + w + RANDOM.normal(size=1200)
GRAPH, PLAIN = "W -> T -> Y\nW -> Y", ["dataset.sites=2", "objective=likelihood"]


class Net(torch.nn.Module):
    """With dropout, a random buffer and a weight that has no axis."""

    def __init__(self, inputs, outputs, width=16):
        super().__init__()
        self.register_buffer("projection", torch.tensor(np.random.default_rng().normal(size=(inputs, width))).float())
        self.body = torch.nn.Sequential(torch.nn.Dropout(0.05), torch.nn.Linear(width + inputs, outputs))
        self.gain = torch.nn.Parameter(torch.tensor(0.1))

    def forward(self, x):
        return self.body(torch.cat([x, self.gain * (x @ self.projection).tanh()], 1))


class Normed(torch.nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(torch.nn.Linear(inputs, outputs), torch.nn.BatchNorm1d(outputs))


class Dying(Callback):
    armed = False

    def on_train_epoch_start(self, trainer, pl_module):
        if self.armed and trainer.current_epoch == 3:
            raise MemoryError


class Freezing(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        optimizer.zero_grad()


def fit(quick, *overrides):
    return fedcm.fit(TABLE, GRAPH, overrides=[*quick, *PLAIN, *overrides])


def test_the_manuals_page_works_as_written(tmp_path, quick):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text(blocks[0][1])
    outputs = []
    for line in blocks[1][1].replace("\\\n", " ").strip().splitlines():
        command, *arguments = shlex.split(line, comments=True)
        script = ROOT / f"{command.removeprefix('fedcm-')}.py"
        arguments += [*quick[2:], "federation.tuning_rounds=3", "report=false"] if script.stem == "train" else []
        outputs.append(
            subprocess.run([sys.executable, script, *arguments], cwd=tmp_path, capture_output=True, text=True)
        )
        assert outputs[-1].returncode == 0, outputs[-1].stderr
    assert "Stage finished after 40 rounds" in outputs[0].stdout
    assert float(re.search(r": ([\d.]+) \(95%", outputs[1].stdout)[1]) == pytest.approx(0.275, abs=0.04)
    with pytest.raises(fedcm.FedcmError, match=r"names the class mine\.Net.*allow"):
        fedcm.load(tmp_path / "run")
    assert "mine" not in sys.modules


def test_a_network_is_averaged_and_reopens_with_its_buffers(quick, tmp_path):
    run = fit(
        quick, f"+model.networks.Y._target_='{__name__}:Net'", "+model.networks.Y.width=4", "federation.rounds=30"
    )
    effect, (network,) = (
        run.effect("T", "Y"),
        [each.network for key, each in run._trained.proxies.items() if key.column == "Y"],
    )
    assert effect.estimate == pytest.approx(2, abs=0.15) and network.fixed[0].shape[-1] == 4
    assert all(each[0].equal(each[1]) for each in network.weights)
    run.save(tmp_path)
    assert fedcm.load(tmp_path, allow=[f"{__name__}.Net"]).effect("T", "Y") == effect


def test_a_network_and_an_optimiser_of_ones_own_resume_to_the_same_result(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(np.random, "default_rng", lambda seed=0, make=np.random.default_rng: make(seed))
    own = [
        f"+model.networks.Y._target_='{__name__}:Net'",
        "+optimizer._target_=torch.optim.RMSprop",
        "federation.algorithm=fedopt",
    ]
    own += [
        "+optimizer.lr=0.01",
        f"+callbacks.cb._target_='{__name__}:Dying'",
        "trainer.checkpoint_seconds=0",
        "report=false",
    ]
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Dying, "armed", True)
        fit(quick, *own, f"output_dir={tmp_path}")
    assert fit(quick, *own, f"output_dir={tmp_path}").effect("T", "Y") == fit(quick, *own).effect("T", "Y")


def test_a_flow_draws_a_skewed_number_better_than_one_normal(quick):
    table = TABLE.assign(Y=TABLE["T"] + RANDOM.exponential(size=1200))

    def distance(*overrides):
        run = fedcm.fit(
            table,
            "T -> Y",
            overrides=[*quick, *PLAIN, "federation.rounds=40", "dataset.types={Y:continuous}", *overrides],
        )
        return stats.kstest(run.sample(20_000, {"T": 1}, seed=0)["Y"], "expon", (1,)).statistic

    assert distance("+model.mechanisms.Y=flow") < 0.05 < 0.1 < distance("model.components=1")


def test_lightnings_own_callbacks_logger_and_scheduler_take_part(quick, tmp_path):
    stop = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val_loss,patience:2,min_delta:100}"
    run = fit(
        quick,
        *(
            "federation.tuning_rounds=9",
            f"+callbacks.stop={stop}",
            "logger=tensorboard",
            f"output_dir={tmp_path}",
            "report=false",
        ),
        "+callbacks.rates._target_=lightning.pytorch.callbacks.LearningRateMonitor",
        "+callbacks.keep={_target_:lightning.pytorch.callbacks.ModelCheckpoint,monitor:train_loss}",
        *("scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "+scheduler.gamma=0.5"),
    )
    assert sum(record["stage"] == "tuning" for record in run._history) == 3
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert len(events.Scalars("tuning/held_out_loss")) == 3
    rates = pd.read_csv(tmp_path / "metrics.csv").filter(like="lr-").dropna().to_numpy()[:3, 0]
    assert rates[2] == pytest.approx(rates[0] / 2) and list(tmp_path.rglob("*.ckpt"))


def test_a_callback_can_change_the_gradients_of_each_step(quick):
    run = fit(quick, f"+callbacks.freeze._target_='{__name__}:Freezing'")
    assert all(not each.network.linear.any() for each in run._trained.proxies.values())


def test_bfloat16_changes_the_arithmetic_but_not_the_answer(quick):
    full, half = (
        fit(quick, "federation.rounds=30", f"trainer.precision={each}").effect("T", "Y")
        for each in ("32", "bf16-mixed")
    )
    assert half.estimate != full.estimate and half.estimate == pytest.approx(full.estimate, abs=0.03)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+sed=1", 'Nothing reads the setting "sed" .closest: "seed"'),
        ("+federation.round=1", '"federation.round" .closest: "rounds"'),
        ("+trainer.max_epoch=1", '"trainer.max_epoch" .closest: "max_epochs"'),
        ("+dataset.mising=[1]", '"dataset.mising"'),
        ("+query.giben=1", '"query.giben"'),
        ("+logger.project=x", '"logger.project"'),
        ("+anchored.metod=pc", '"anchored.metod"'),
        ("~federation.lr", 'no "federation.lr"'),
        ("+callbacks.cb.patience=1", 'no "callbacks.cb._target_"'),
        ("+callbacks.cb._target_=torch.nn.ReLU", "no lightning Callback"),
        ("+callbacks.cb={_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:loss}", 'No stage logs "loss"'),
        ("+optimizer._target_=torch.optim.Adafactor", "depends on a whole tensor"),
        ("+optimizer.beta=1", "unexpected keyword"),
        ("+scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau", "without a metric"),
        ("+model.networks.Z._target_=torch.nn.Linear", '"Z", which is no column'),
        ("+model.networks.Y._target_=torch.nn.Linear", "inputs and outputs"),
        ("+model.networks.Y._target_=nowhere.Net", "importable"),
        (f"+model.networks.Y._target_='{__name__}:Normed'", "batch norm"),
        ("+model.mechanisms.T=flow", "for continuous columns"),
        ("federation.algorithm=scaffold", "fedavg, fedopt, fedprox"),
        ("trainer.precision=64-true", "bf16-mixed"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(quick, override, message):
    with pytest.raises(ConfigError, match=message):
        fit(quick, override)


@pytest.mark.parametrize(
    ("group", "text", "message"),
    [
        ("dataset", "name: linear", "dataset.sites"),
        ("graph", "path: null", "names no graph"),
        ("trainer", "accelerator: cpu", "trainer.device"),
        ("logger", "name: wandb", "logger.project"),
    ],
)
def test_an_incomplete_config_file_gets_a_message(tmp_path, monkeypatch, group, text, message):
    (tmp_path / group).mkdir()
    (tmp_path / group / "own.yaml").write_text(text)
    monkeypatch.setattr("sys.argv", ["train", "--config-dir", str(tmp_path), f"{group}=own", "check_only=true"])
    with pytest.raises(SystemExit, match=message):
        train.main()

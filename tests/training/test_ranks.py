"""Two CPU processes. PyTorch's store listens on every address, so they run in a namespace that has only loopback."""

import re

import pandas as pd
import pytest

import fedcm_lightning as fedcm
from benchmarks.consortium import Network, NoNamespaceError
from fedcm_lightning.data.synthetic import front_door_example

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

TABLE, GRAPH = front_door_example().sample(1500), "Z -> X -> Y; Z <-> Y"
SETTINGS = ["dataset.sites=3", "latents.steps=100", "federation.rounds=12", "holdout=0.1"]

COMMAND = """
import os, pathlib, signal
import lightning
from fedcm_lightning.cli.train import main

class Dying(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 6 and trainer.is_global_zero and not pathlib.Path("died").exists():
            pathlib.Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    main()
"""

SCRIPT = f"""
import lightning
import fedcm_lightning as fedcm

data = fedcm.SitesDataModule("table.csv", "{GRAPH}", overrides={SETTINGS})
trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=12, callbacks=[fedcm.FederatedLoop()])
trainer.fit(model := fedcm.FederatedDCM(data), datamodule=data)
if trainer.is_global_zero:
    model.to_run().save("run")
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    TABLE.to_csv(path := tmp_path_factory.mktemp("alone") / "table.csv", index=False)
    return fedcm.fit(path, GRAPH, overrides=SETTINGS)


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # that of an earlier test would outlive a killed run
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    try:
        made = Network(tmp_path)
    except NoNamespaceError as error:
        pytest.skip(f"no network namespace can be made here: {error}")
    with made:
        yield made


def assert_alike(run, alone):
    found, expected = (each.effect("Z", "Y") for each in (run, alone))
    assert run.sites == alone.sites and found.interval == pytest.approx(expected.interval, abs=1e-3)
    for site in run.sites:
        drawn = [each.sample(5000, {"Z": 1}, site, seed=0)["Y"].mean() for each in (run, alone)]
        assert drawn[0] == pytest.approx(drawn[1], abs=0.005)


def test_the_command_gives_one_devices_answer_in_one_folder_and_one_wandb_run_across_a_kill(network, alone, tmp_path):
    (tmp_path / "command.py").write_text(COMMAND)
    (tmp_path / "graph.txt").write_text(GRAPH)
    quiet = "logger.settings={x_disable_stats:true,x_disable_meta:true,x_disable_machine_info:true}"
    arguments = [
        "dataset=csv",
        "dataset.path=table.csv",
        "graph=file",
        "graph.path=graph.txt",
        *SETTINGS,
        "report=false",
    ]
    arguments += ["trainer.devices=2", "trainer.strategy=ddp", "trainer.checkpoint_seconds=0", "output_dir=run"]
    arguments += [
        "+callbacks.c._target_=command.Dying",
        "logger=wandb",
        "logger.offline=true",
        "logger.tags=[trial]",
        quiet,
    ]
    code, output = network.run("command", *arguments)
    assert code == -9, output
    code, output = network.run("command", *arguments)
    assert code == 0 and output.count("Resuming") == output.count("The run is in") == 1, output
    assert_alike(run := fedcm.load(tmp_path / "run"), alone)
    logged = pd.read_csv(tmp_path / "run" / "metrics.csv")
    assert logged["proxies/generator_loss"].dropna().tolist() == pytest.approx(
        [each["generator_loss"] for each in alone._history if each["stage"] == "proxies"], abs=1e-4
    )
    assert logged["holdout/loss"].count() == 1 and logged.warnings.max() == len(run.warnings)
    stored = sorted((tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb"))
    assert len({each.name for each in stored}) == 1
    assert re.search(rb"dataset=csv graph=file dataset.sites=3.*trial", stored[-1].read_bytes(), re.DOTALL)


def test_ones_own_trainer_deals_the_sites_out_and_its_checkpoint_has_them_all(network, alone, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    code, output = network.run("script")
    assert code == 0, output
    assert_alike(fedcm.load(tmp_path / "run"), alone)
    restored = fedcm.FederatedDCM.load_from_checkpoint(*tmp_path.rglob("*.ckpt"))
    pd.testing.assert_frame_equal(*(each.sample(100, seed=0) for each in (restored, fedcm.load(tmp_path / "run"))))


def test_more_processes_than_sites_are_refused():
    with pytest.raises(fedcm.FedcmError, match="more than the 3 sites"):
        fedcm.fit(TABLE, GRAPH, overrides=[*SETTINGS, "trainer.devices=4"])

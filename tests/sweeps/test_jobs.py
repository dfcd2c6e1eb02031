"""Jobs, the GPUs that they hold, and their summary."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import wandb

import fedcm_lightning as fedcm
from fedcm_lightning.cli import summarise
from fedcm_lightning.config.composing import CONF, compose_config
from fedcm_lightning.config.logs import routed
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.data.synthetic import front_door_example
from fedcm_lightning.sweeps import devices
from fedcm_lightning.sweeps.jobs import FigureSpec, Job, read_jobs, tracked

FIGURE = FigureSpec(title="Error", metric="truth/error", label="error", axis="dataset.rows", paper={"50": 0.4})


def finish(folder, metrics, figure=FIGURE, **settings):
    with tracked(
        Job(settings={key.replace("_", "."): str(each) for key, each in settings.items()}, figure=figure), folder
    ):
        pd.DataFrame([{"step": 0}, metrics]).to_csv(folder / "metrics.csv", index=False)


def summarised(monkeypatch, sweep, *more):
    monkeypatch.setattr("sys.argv", ["summarise", f"sweep={sweep}", *more])
    summarise.main()
    return pd.read_csv(sweep / "summary" / "table.csv")


def test_seeds_are_averaged_and_a_failed_job_is_named_and_left_out(tmp_path, monkeypatch, capsys):
    for job, (rows, seed, error) in enumerate([(50, 0, 0.1), (50, 1, 0.3), (200, 0, 0.05)]):
        finish(tmp_path / str(job), {"truth/error": error}, dataset_rows=rows, seed=seed)
    with pytest.raises(ValueError), tracked(Job(settings={"dataset.rows": "200", "seed": "1"}), tmp_path / "3"):
        raise ValueError("It diverged.")
    table = summarised(monkeypatch, tmp_path)
    assert table[["dataset.rows", "jobs", "truth/error"]].to_numpy().tolist() == [[50, 2, 0.2], [200, 1, 0.05]]
    assert table["sd"][0] == pytest.approx(0.02**0.5) and table["paper"][0] == 0.4
    assert "Job 3 is left out: It diverged." in capsys.readouterr().err
    assert (tmp_path / "summary" / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="already exists"):
        summarised(monkeypatch, tmp_path)
    with pytest.raises(SystemExit, match="truth/error"):
        summarised(monkeypatch, tmp_path, "metric=truth/eror")


def test_a_job_that_warned_stands_out(tmp_path, monkeypatch, capsys):
    for job, notes in enumerate([[], ["No overlap.", "A misfit."], ["No overlap."]]):
        with tracked(Job(settings={"seed": str(job)}, warnings=notes), tmp_path / str(job)):
            (tmp_path / str(job) / "metrics.csv").write_text("effect/estimate\n1\n")
    assert summarised(monkeypatch, tmp_path)[["jobs", "warned"]].to_numpy().tolist() == [[3, 2]]
    assert capsys.readouterr().err.splitlines() == ["Warning: Jobs 1, 2: No overlap.", "Warning: Job 1: A misfit."]
    assert pd.read_csv(tmp_path / "summary" / "jobs.csv")["warnings"].notna().tolist() == [False, True, True]


def test_a_record_stays_with_the_run_that_it_describes(tmp_path):
    with tracked(Job(settings={"seed": "0"}), tmp_path):
        (tmp_path / "manifest.json").write_text("old")
    with pytest.raises(ValueError), tracked(Job(settings={"seed": "1"}), tmp_path):
        raise ValueError("It diverged.")
    assert read_jobs(tmp_path)[tmp_path].model_dump(include={"settings", "status"}) == {
        "settings": {"seed": "0"},
        "status": "finished",
    }
    with pytest.raises(KeyboardInterrupt), tracked(Job(settings={"seed": "1"}), tmp_path):
        (tmp_path / "manifest.json").write_text("new")
        raise KeyboardInterrupt
    assert "another run has replaced" in read_jobs(tmp_path)[tmp_path].error


def test_bounds_are_listed_by_site(tmp_path, monkeypatch):
    ends = {"effect/sites/a/bounds_low": -0.1, "effect/sites/a/bounds_high": 0.4, "effect/bounds_low": -0.1}
    finish(tmp_path / "0", ends | {"truth/effect": 0.2}, None, seed=0)
    summarised(monkeypatch, tmp_path)
    assert pd.read_csv(tmp_path / "summary" / "bounds.csv").iloc[0, -3:].tolist() == ["a", -0.1, 0.4]


def test_a_folder_without_jobs_is_explained(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="holds no job"):
        summarised(monkeypatch, tmp_path)


@pytest.mark.parametrize("name", [path.stem for path in (CONF / "experiment").iterdir()])
def test_each_experiment_composes(name):
    config = compose_config([f"experiment={name}", "dataset.path=somewhere"])
    assert Settings.of(config).federation.share and FigureSpec.of(config["figure"]).metric.startswith("truth/")


def test_each_job_gets_a_gpu_of_its_own_and_the_next_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(devices.tempfile, "gettempdir", lambda: str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=f"card-{device}"))
    monkeypatch.setattr(devices, "POLL_SECONDS", 0)
    second = devices.free_gpu(None)
    with routed(pytest.fail), devices.free_gpu(None) as first:
        assert (first, second.__enter__()) == (0, 1)
        with routed(lambda waiting: second.__exit__(None, None, None)), devices.free_gpu(None) as third:
            assert third == 1

    def busy(waiting):
        raise TimeoutError

    with routed(pytest.fail), ExitStack() as running:
        assert [running.enter_context(devices.free_gpu(None, 3)) for _ in range(5)] == [0, 1, 0, 1, 0]
        for wanted, jobs_per_gpu in ((0, 3), (None, 1), (1, 2)):
            with pytest.raises(TimeoutError), routed(busy), devices.free_gpu(wanted, jobs_per_gpu):
                pass
        assert running.enter_context(devices.free_gpu(None, 3)) == 1


@pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")
def test_the_artifact_holds_no_rows_and_still_answers(tmp_path, monkeypatch, quick):
    sent = []
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    monkeypatch.setattr(wandb.Run, "log_artifact", lambda run, artifact, **_: sent.append(artifact))
    silent = "logger.settings={x_disable_stats:true,x_disable_meta:true,x_disable_machine_info:true}"
    logged = ["logger=wandb", silent, "logger.artifact=true", f"output_dir={tmp_path / 'run'}", "report=false"]
    table = front_door_example().sample(1000)
    run = fedcm.fit({"north": table}, "Z -> X -> Y\nZ -> Y", overrides=[*quick, *logged, "federation.rounds=30"])
    (files,) = (set(each.manifest.entries) for each in sent if each.type == "model")
    assert {name for name in files if name.startswith("sites/")} == {"sites/north/model.safetensors"}
    (tmp_path / "download/sites/north").mkdir(parents=True)
    for name in files:
        shutil.copy(tmp_path / "run" / name, tmp_path / "download" / name)
    loaded = fedcm.load(tmp_path / "download")
    assert loaded.sample(20, seed=0).equals(run.sample(20, seed=0))
    ours, theirs = (each.effect("X", "Y", values=(0, 1)) for each in (run, loaded))
    assert (
        theirs.estimate == pytest.approx(ours.estimate, abs=0.03) and "generated rows stand in" in theirs.warnings[-1]
    )

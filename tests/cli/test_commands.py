"""The commands, each in a process of its own, as a user runs them."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from fedcm_lightning.data.synthetic import LinearSCM, front_door_example
from fedcm_lightning.graph import ADMG
from fedcm_lightning.sweeps.summary import SweepSummary

ROOT = Path(__file__).parents[2]
DISCOVER = [
    "-c",
    f"import sys; sys.path.insert(0, {str(ROOT)!r}); from fedcm_lightning.cli.discover import main; main()",
]


def python(*arguments, cwd, check=True):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, check=False)
    assert (done.returncode == 0) == check, done.stderr
    return done


def test_train_then_evaluate_on_a_folder_of_tables(tmp_path, quick):
    (tmp_path / "sites").mkdir()
    for seed, name in enumerate(("north", "south")):
        front_door_example().sample(300, seed).to_csv(tmp_path / "sites" / f"{name}.csv", index=False)
    (tmp_path / "graph.txt").write_text("Z -> X\nX -> Y\nZ <-> Y\n")
    inputs = ["dataset=csv", "dataset.path=sites/", "graph=file", "graph.path=graph.txt", "federation.share=[X]"]
    trained = python(ROOT / "train.py", *inputs, "output_dir=run", "seed=0", *quick, cwd=tmp_path)
    assert "categorical (20 levels" in trained.stdout
    assert {path.name for path in tmp_path.iterdir()} == {"sites", "graph.txt", "run"}

    python(
        ROOT / "evaluate.py", "run=run", "treatment=Z", "outcome=Y", "out=effect.json", "report=page.html", cwd=tmp_path
    )
    effect = json.loads((tmp_path / "effect.json").read_text())
    assert f"{effect['estimate']:.4g}" in (tmp_path / "page.html").read_text()
    for each in (effect, effect["sites"]["north"], effect["sites"]["south"]):
        assert each["interval"][0] < each["estimate"] < each["interval"][1]
        assert each["identifiable"] is True and each["bounds"] is None

    asked = python("-X", "importtime", ROOT / "evaluate.py", "run=run", "treatment=Z", "outcome=Y", cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in asked.stderr.splitlines()}
    assert "torch" in imported and not imported & {"lightning", "torchmetrics", "matplotlib", "sympy", "scipy.stats"}

    python(ROOT / "evaluate.py", "run=run", "do={Z:1}", "samples=100", "out=samples.csv", cwd=tmp_path)
    assert pd.read_csv(tmp_path / "samples.csv")["Z"].tolist() == [1] * 100

    again = python(ROOT / "evaluate.py", "run=run", "samples=5", "out=samples.csv", cwd=tmp_path, check=False)
    assert again.stderr.startswith("Error: samples.csv already exists") and len(again.stderr.splitlines()) == 1


def test_a_sweep_of_two_jobs_gives_two_offline_wandb_runs(tmp_path, quick):
    silent = "logger.settings={x_disable_stats:true,x_disable_meta:true,x_disable_machine_info:true}"
    small = [*quick, "dataset.rows=100", "dataset.sites=2", "logger=wandb", "logger.offline=true", silent]
    swept = python(ROOT / "train.py", "-m", "seed=0,1", "output_dir=sweep", *small, cwd=tmp_path)
    assert swept.stdout.count("True effect: 0.2752") == swept.stdout.count("Naive association") == 2
    groups = set()
    for job in ("0", "1"):
        (stored,) = (tmp_path / "sweep" / job / "wandb").glob("offline-run-*/*.wandb")
        losses = pd.read_csv(tmp_path / "sweep" / job / "metrics.csv")["proxies/generator_loss"].dropna()
        assert all(f"{loss:.12f}"[:10].encode() in stored.read_bytes() for loss in losses) and len(losses) == 4
        groups.add(re.search(rb'"group":"([^"]+)"', stored.read_bytes())[1])
    assert len(groups) == 1


def test_a_search_in_parallel_jobs_finds_the_setting_that_learns_and_can_be_repeated(tmp_path, quick):
    small = [*quick, "graph=backdoor", "dataset=linear", "dataset.rows=200", "dataset.sites=2", "model.components=1"]
    small += ["+model.mechanisms={Z:linear,X:linear,Y:linear}"]  # grown terms would fit at any rate
    search = ["search=optuna", "launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweeper.n_trials=4"]
    command = [ROOT / "train.py", *search, *small, "federation.lr=choice(1e-5,0.04)", "output_dir=sweep"]
    python(*command, cwd=tmp_path)
    table = SweepSummary.of(tmp_path / "sweep").table()
    assert table["federation.lr"].tolist() == ["0.04", "1e-05"] and table["jobs"].sum() == 4
    assert python(*command, cwd=tmp_path).stdout.count("has finished before") == 4
    assert SweepSummary.of(tmp_path / "sweep").table().equals(table)


def test_discover_then_train_on_the_discovered_graph(tmp_path, quick):
    LinearSCM.random(ADMG.parse("A -> C\nB -> C\nC -> D"), seed=0).sample(3000).to_csv(
        tmp_path / "all.csv", index=False
    )
    data = ["dataset=csv", "dataset.path=all.csv", "dataset.sites=2"]
    python(*DISCOVER, *data, "anchored=frugal_pc", "out=graph.txt", cwd=tmp_path)
    assert ADMG.parse((tmp_path / "graph.txt").read_text()) == ADMG.parse("A -> C\nB -> C\nC -> D")
    python(ROOT / "train.py", *data, "graph=discovered", "output_dir=run", "report=false", *quick, cwd=tmp_path)
    assert ADMG.parse((tmp_path / "run" / "graph.txt").read_text()) == ADMG.parse("A -> C\nB -> C\nC -> D")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["federation.round=3"], 'no setting "federation.round" (closest: "federation.rounds")'),
        (["-m", "seed=0,1", "dataset.site_column=ward"], "is a setting of dataset=csv"),
        (["dataset=csv", "dataset.path=."], "add graph=file graph.path=FILE"),
        (["dataset=csv", "dataset.path=.", "output_dir=./"], "would be read as sites"),
    ],
)
def test_a_slip_gets_one_line_that_says_what_to_do(arguments, message, tmp_path):
    (tmp_path / "north.csv").write_text("dose,level\n1,2\n")
    (line,) = python(ROOT / "train.py", *arguments, cwd=tmp_path, check=False).stderr.splitlines()
    assert line.startswith("Error: ") and message in line


@pytest.mark.parametrize("command", [[ROOT / "train.py"], [ROOT / "evaluate.py"], DISCOVER])
def test_help_needs_no_torch(command, tmp_path):
    done = python("-X", "importtime", *command, "--help", cwd=tmp_path)
    assert "seed: 0" in done.stdout and " torch\n" not in done.stderr


def test_the_wheel_holds_every_module_and_config(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "multirun")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=source)
    (wheel,) = tmp_path.glob("*.whl")
    folders = {"fedcm_lightning": "", "anchored": "", "conf": "fedcm_lightning/"}
    files = ((prefix, path) for folder, prefix in folders.items() for path in (source / folder).rglob("*"))
    expected = {prefix + path.relative_to(source).as_posix() for prefix, path in files if path.is_file()}
    assert expected <= set(zipfile.ZipFile(wheel).namelist())

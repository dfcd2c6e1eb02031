import json
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch

import fedcm_lightning as fedcm
from fedcm_lightning.data.synthetic import front_door_example
from fedcm_lightning.training import callbacks

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "Z -> X -> Y\nZ <-> Y"
SITES = {"north": front_door_example().sample(300, 1), "../Süd": front_door_example().sample(200, 2)}


def answers(run):
    return run.effect("Z", "Y").to_dict(), run.sample(50, do={"Z": 1}, seed=0).to_dict()


@pytest.fixture(scope="module")
def run(quick):
    return fedcm.fit(SITES, GRAPH, overrides=quick)


def test_the_seed_decides_the_result_and_the_callers_random_state_is_untouched(run, quick):
    torch.manual_seed(123)
    state = torch.get_rng_state()
    assert answers(fedcm.fit(SITES, GRAPH, seed=0, overrides=quick)) == answers(run)
    assert torch.equal(state, torch.get_rng_state())
    assert answers(fedcm.fit(SITES, GRAPH, seed=1, overrides=quick)) != answers(run)


def test_a_moved_folder_gives_the_same_answers_without_a_pickle(run, tmp_path):
    run.save(tmp_path / "first")
    moved = Path(shutil.move(tmp_path / "first", tmp_path / "second"))
    loaded = fedcm.load(moved)
    assert loaded.sites == list(SITES) and answers(loaded) == answers(run) and loaded.warnings == run.warnings
    assert {path.suffix for path in moved.rglob("*") if path.is_file()} == {".json", ".yaml", ".txt", ".safetensors"}
    assert [path.name for path in tmp_path.iterdir()] == ["second"]


def test_a_site_can_take_its_subfolder_alone(run, tmp_path):
    run.save(tmp_path)
    shutil.rmtree(tmp_path / "sites" / "north")
    with pytest.warns(fedcm.FedcmWarning, match="holds ../Süd alone"):
        alone = (loaded := fedcm.load(tmp_path)).effect("Z", "Y")
    assert alone.interval[0] < run.effect("Z", "Y", site="../Süd").estimate < alone.interval[1]
    assert loaded.sample(100, site="../Süd", seed=0).equals(run.sample(100, site="../Süd", seed=0))


def test_a_folder_of_format_1_still_gives_its_answers(tmp_path):
    """The archive is a run as its release wrote it. It is never regenerated: a new format adds an archive."""
    with zipfile.ZipFile(Path(__file__).with_name("format_1.zip")) as archive:
        archive.extractall(tmp_path)
    run, expected = fedcm.load(tmp_path), json.loads((tmp_path / "answers.json").read_text())
    for question, estimate, interval in expected:
        effect = run.effect(**question)
        assert (effect.estimate, *effect.interval) == pytest.approx((estimate, *interval), abs=0.02)
    assert run.sample(10).notna().all(axis=None)


def test_nothing_is_overwritten_unasked(run, quick, tmp_path):
    run.save(tmp_path / "run")
    (tmp_path / "run" / "notes.txt").write_text("mine")
    with pytest.raises(fedcm.FedcmError, match="already holds a run"):
        fedcm.fit(SITES, GRAPH, overrides=[*quick, f"output_dir={tmp_path / 'run'}"])
    assert answers(fedcm.load(tmp_path / "run")) == answers(run)
    run.save(tmp_path / "run", overwrite=True)
    assert (tmp_path / "run" / "notes.txt").read_text() == "mine"

    (tmp_path / "sites").mkdir()
    (tmp_path / "sites" / "north.csv").write_text("mine")
    with pytest.raises(fedcm.FedcmError, match="is no run folder"):
        run.save(tmp_path, overwrite=True)
    assert (tmp_path / "sites" / "north.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "manifest.json").write_text('{"format": 99}'), "format 99"),
        (lambda folder: (folder / "manifest.json").unlink(), "no run folder"),
        (lambda folder: (folder / "sites/north/model.safetensors").write_bytes(b"x"), "damaged"),
    ],
)
def test_a_folder_that_cant_be_read_says_why(run, tmp_path, damage, message):
    run.save(tmp_path)
    damage(tmp_path)
    with pytest.raises(fedcm.FedcmError, match=message):
        fedcm.load(tmp_path)


@pytest.mark.parametrize("stop", [("proxies", 2), ("latents", 1)])
def test_a_run_that_was_cut_short_resumes_to_the_same_result(run, quick, tmp_path, monkeypatch, stop):
    overrides, log = (
        [*quick, f"output_dir={tmp_path}", "trainer.checkpoint_seconds=0", "report=false"],
        callbacks.log_records,
    )

    def dying(records, *to):
        if any((record["stage"], record["round"]) == stop for record in records):
            raise MemoryError
        log(records, *to)

    with monkeypatch.context() as patch:
        patch.setattr(callbacks, "log_records", dying)
        with pytest.raises(MemoryError):
            fedcm.fit(SITES, GRAPH, overrides=overrides)
    with pytest.raises(fedcm.FedcmError, match="unfinished run with other data"):
        fedcm.fit(SITES | {"north": SITES["north"].iloc[1:]}, GRAPH, overrides=overrides)
    with pytest.raises(fedcm.FedcmError, match="repeat its command"):
        fedcm.load(tmp_path)
    assert answers(fedcm.fit(SITES, GRAPH, overrides=overrides)) == answers(run)
    assert pd.read_csv(tmp_path / "metrics.csv")["proxies/round"].dropna().tolist() == [0, 1, 2, 3]
    assert not (tmp_path / "unfinished").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"graph": "Z -> X -> Y -> Z"}, "cycle"),
        ({"graph": "Z -> X -> W"}, '"W"'),
        ({"data": SITES | {"east": SITES["north"].iloc[:0]}}, "east"),
        ({"share": ["Y"]}, "accept_offer"),
        ({"overrides": ["federation.lr=1e4"]}, "diverged"),
        ({"overrides": ["federation.lr=30"]}, "diverged"),
        ({"overrides": ["federation.rounds=0"]}, "federation.rounds=0"),
        ({"overrides": ["federation.round=3"]}, "federation.round"),
        ({"overrides": ["objective=gan"]}, "hybrid"),
        ({"overrides": ["trainer=gpu", "trainer.device=99"]}, "trainer=cpu"),
    ],
)
def test_mistakes_get_a_clear_error(changes, message):
    with pytest.raises(fedcm.FedcmError, match=message):
        fedcm.fit(**{"data": SITES, "graph": GRAPH} | changes)

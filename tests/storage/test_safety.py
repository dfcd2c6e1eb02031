"""A run folder that is killed or damaged gives the old answer, the new one or a refusal, never a third number."""

import json
import random
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

import fedcm_lightning as fedcm
from fedcm_lightning.cli import discover, summarise, train
from fedcm_lightning.data.synthetic import LinearSCM
from fedcm_lightning.errors import RunFolderError
from fedcm_lightning.graph import ADMG
from fedcm_lightning.storage import answers
from fedcm_lightning.storage import format as storage
from fedcm_lightning.storage.folder import claim, replacing
from fedcm_lightning.sweeps.summary import SweepSummary
from fedcm_lightning.training import callbacks

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "X -> T -> Y\nX -> Y"
TABLE = LinearSCM.random(ADMG.parse(GRAPH), 0, ["T"]).sample(240, 0)
OLD, NEW = {"north": TABLE[:60], "south": TABLE[60:120]}, {"north": TABLE[120:180], "east": TABLE[180:]}
CHANGES = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")


def answer(run):
    return run.effect("T", "Y").estimate, run.sample(3, seed=0).to_numpy().tolist()


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def laid_out(folder, state):
    for name, content in state.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def damaged(content, rng):
    at, line = rng.randrange(len(content)), content.rstrip().rfind(b"\n") + 1
    flipped = content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]
    return rng.choice([content[:at], content[:at].ljust(len(content), b"\0"), content[:line], flipped, flipped])


@pytest.fixture(scope="module")
def study(quick, tmp_path_factory):
    """One run replaces another. `states` has the files as a kill would leave them, before each change to the disk."""
    folder, states, watching = tmp_path_factory.mktemp("run"), [], []

    def fit(sites, place, *more):
        settings = [*quick, "objective=likelihood", "trainer.checkpoint_seconds=0", "report=false"]
        return fedcm.fit(sites, GRAPH, overrides=[*settings, f"output_dir={place}", *more])

    def watch(event, arguments):
        if watching and event in CHANGES and watching.pop():
            states.extend([state] if [state := files(folder)] != states[-1:] else [])
            watching.append(True)

    old = answer(fit(OLD, folder))
    (folder / "sites" / "south" / "notes.txt").write_text("mine")
    sys.addaudithook(watch)
    watching.append(True)
    try:
        new = fit(NEW, folder, "overwrite=true")
    finally:
        watching.clear()
    return SimpleNamespace(fit=fit, old=old, new=answer(new), states=[*states, files(folder)])


def test_a_kill_at_any_point_leaves_the_old_run_or_the_new(study, tmp_path):
    first, found = study.states[0], []
    for number, state in enumerate(study.states):
        assert state["sites/south/notes.txt"] == b"mine"
        untouched = first.items() <= state.items() and not any(name.startswith("unfinished/ready") for name in state)
        if untouched and number % 20:
            continue
        found.append(answer(fedcm.load(laid_out(tmp_path / str(number), state))))
    olds = found.count(study.old)
    assert found == [study.old] * olds + [study.new] * (len(found) - olds) and 1 < olds < len(found) - 15
    assert not [name for name in study.states[-1] if name.startswith(("unfinished", "sites/south/m", ".lock"))]
    assert study.states[-1]["metrics.csv"] != first["metrics.csv"]


def test_a_killed_and_damaged_folder_never_gives_a_third_answer(study, tmp_path):
    rng, outcomes = random.Random(0), []
    for number in range(80):
        state = dict(rng.choice(study.states))
        for name in rng.sample(sorted(name for name in state if state[name]), rng.randint(1, 3)):
            state[name] = damaged(state[name], rng)
        try:
            outcomes.append(answer(fedcm.load(laid_out(tmp_path / str(number), state))))
        except RunFolderError:
            outcomes.append("refused")
    assert set(map(str, outcomes)) == set(map(str, (study.old, study.new, "refused")))


@pytest.mark.parametrize("seed", range(5))
def test_a_killed_and_damaged_run_ends_as_if_nothing_had_happened(study, tmp_path, seed):
    rng = random.Random(seed)
    state = dict(study.states[int((seed + rng.random()) * len(study.states) / 5)])
    for name in (name for name in sorted(state) if name.startswith("unfinished/") and state[name]):
        state[name] = damaged(state[name], rng) if rng.random() < 0.3 else state[name]
    study.fit(NEW, laid_out(tmp_path, state), "overwrite=true")
    assert answer(fedcm.load(tmp_path)) == study.new and files(tmp_path).keys() == study.states[-1].keys()


@pytest.mark.parametrize(
    ("names", "message"), [(["ckpt"], "checkpoint before it"), (["ckpt", "previous.ckpt"], "afresh")]
)
def test_a_truncated_checkpoint_is_named_and_passed_over(study, tmp_path, names, message):
    state = dict(next(each for each in study.states if "unfinished/draft/graph.txt" in each))
    for name in names:
        state[f"unfinished/proxies.{name}"] = state[f"unfinished/proxies.{name}"][:1000]
    with pytest.warns(fedcm.FedcmWarning, match=f"proxies.ckpt is damaged.*{message}"):
        assert answer(study.fit(NEW, laid_out(tmp_path, state), "overwrite=true")) == study.new


def test_an_unfinished_run_of_format_1_starts_afresh(study, tmp_path):
    began = json.dumps({"settings": "a", "graph": "b", "data": "c"}).encode()
    laid_out(tmp_path, {"unfinished/fingerprint.json": began, "unfinished/proxies.pt": b"x", "metrics.csv": b"x"})
    with pytest.warns(fedcm.FedcmWarning, match="format 1.*afresh"):
        assert answer(study.fit(NEW, tmp_path)) == study.new


def test_an_interrupted_replacement_goes_on_only_with_overwrite(study, tmp_path):
    laid_out(tmp_path, next(each for each in study.states if "unfinished/proxies.ckpt" in each))
    with pytest.raises(RunFolderError, match="already holds a run"):
        study.fit(NEW, tmp_path)


def test_what_may_be_left_out_of_a_folder_or_changed(study, tmp_path):
    state = study.states[-1]
    manifest = {key: each for key, each in json.loads(state["manifest.json"]).items() if key != "checksums"}
    windows = {name: each.replace(b"\n", b"\r\n") for name, each in state.items() if "sites" not in name}
    for name, changes in {"unsealed": {"manifest.json": json.dumps(manifest).encode()}, "crlf": windows}.items():
        assert answer(fedcm.load(laid_out(tmp_path / name, state | changes))) == study.new
    shutil.rmtree(laid_out(tmp_path / "part", state) / "sites" / "east")
    (tmp_path / "part" / "sites" / "north" / "rows.safetensors").unlink()
    storage.amend(tmp_path / "part", [fedcm.Finding("later", "A later warning.")])
    assert fedcm.load(tmp_path / "part").warnings[0] == "A later warning."


@pytest.mark.parametrize("name", ["graph.txt", "sites/north/model.safetensors", "manifest.json"])
def test_a_file_that_still_parses_is_named(study, tmp_path, name):
    state = study.states[-1]
    weights = state["sites/north/model.safetensors"]
    changed = {
        "graph.txt": b"".join(state["graph.txt"].splitlines(keepends=True)[:-1]),
        "sites/north/model.safetensors": weights[: len(weights) // 2].ljust(len(weights), b"\0"),
        "manifest.json": state["manifest.json"].replace(b'"north": "north"', b'"north": "east"'),
    }
    with pytest.raises(RunFolderError, match=f'damaged: "{name}"'):
        fedcm.load(laid_out(tmp_path, state | {name: changed[name]}))


def test_any_file_that_the_writer_adds_is_covered(study, tmp_path):
    with claim(tmp_path, False), replacing(tmp_path) as draft:
        laid_out(draft, study.states[-1] | {"sites/north/more.bin": b"1"})
    (tmp_path / "sites" / "north" / "more.bin").unlink()
    with pytest.raises(RunFolderError, match=r"more\.bin"):
        fedcm.load(tmp_path)


def test_a_querys_table_replaces_no_file_of_the_users_and_goes_with_its_run(study, tmp_path):
    TABLE[:3].to_csv(rows := tmp_path / "people.csv", index=False)
    asked = ["query.treatment=T", "query.outcome=Y", f"query.rows={rows}", "overwrite=true"]
    folder = laid_out(tmp_path / "run", {"individual_effects.csv": b"mine", "survival.csv": b"mine"})
    table = folder / "individual_effects.csv"
    with pytest.raises(RunFolderError, match=r"would replace .*individual_effects\.csv"):
        study.fit(NEW, folder, *asked)
    assert files(folder) == {"individual_effects.csv": b"mine", "survival.csv": b"mine"}
    table.unlink()
    study.fit(NEW, folder, *asked)
    study.fit(OLD, folder, *asked)
    assert len(table.read_text().splitlines()) == 4
    written = files(folder)
    fedcm.load(folder).save(folder, overwrite=True)
    assert not table.exists() and (folder / "survival.csv").read_text() == "mine"
    laid_out(folder, written | {"individual_effects.csv": b"edited"})
    fedcm.load(folder).save(folder, overwrite=True)
    assert table.read_text() == "edited"


def test_the_config_tells_which_tables_a_folder_of_format_2_wrote(tmp_path):
    state = {"manifest.json": b'{"format": 2}', "config.yaml": b"query: {rows: null, times: [1]}"}
    laid_out(tmp_path, state | {"survival.csv": b"its own", "individual_effects.csv": b"mine"})
    assert [*answers.own(tmp_path)] == ["survival.csv"]


def test_the_lock_excludes_others_and_is_released_before_it_is_removed(tmp_path, monkeypatch):
    unlink, removed = Path.unlink, []

    def as_on_windows(path, **options):
        if path.name == ".lock":
            with FileLock(path, timeout=0):
                removed.append(path)
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", as_on_windows)
    with claim(tmp_path / "a" / "run", False), pytest.raises(RunFolderError, match="Another process"):
        claim(tmp_path / "a" / "run", True).__enter__()
    assert removed and not [*tmp_path.iterdir()]


def command(module, monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["command", *arguments])
    module.main()


SMALL = [
    "dataset=linear",
    "graph=backdoor",
    "dataset.rows=60",
    "dataset.sites=2",
    "objective=likelihood",
    "report=false",
]


def test_ctrl_c_says_how_to_resume(tmp_path, monkeypatch, capsys, quick):
    log, handler = callbacks.log_records, signal.getsignal(signal.SIGINT)

    def interrupted(records, loggers, history, *more):
        if len(history) == 3:
            raise KeyboardInterrupt
        log(records, loggers, history, *more)

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(callbacks, "log_records", interrupted)
        command(train, monkeypatch, *SMALL, *quick, "trainer.checkpoint_seconds=0")
    (folder,) = Path("runs").iterdir()
    assert f"Interrupted. Repeat the command with output_dir={folder} to" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is handler
    command(train, monkeypatch, *SMALL, *quick, f"output_dir={folder}")
    assert "Resuming" in capsys.readouterr().out


def test_a_refused_command_leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="diverged"):
        command(train, monkeypatch, *SMALL, "federation.lr=1e4")
    with pytest.raises(SystemExit, match="doesn't exist"):
        command(discover, monkeypatch, "dataset.path=nowhere", "out=a/b/graph.txt")
    assert not [*tmp_path.iterdir()]


def test_a_sweep_keeps_the_warnings_that_its_job_printed(tmp_path, monkeypatch, capsys, quick):
    query = ["query.treatment=Z", "query.outcome=Y", "query.values=[0,50]"]
    command(train, monkeypatch, "-m", *SMALL, *quick, *query, f"output_dir={tmp_path}", f"hydra.sweep.dir={tmp_path}")
    printed = {line.removeprefix("Warning: ") for line in capsys.readouterr().err.splitlines() if "Warning" in line}
    assert set(SweepSummary.of(tmp_path).warnings()) == printed > set(fedcm.load(tmp_path / "0").warnings)
    laid_out(tmp_path, {"summary/bounds.csv": b"of an earlier sweep"})
    command(summarise, monkeypatch, f"sweep={tmp_path}", "overwrite=true")
    assert files(tmp_path / "summary").keys() == {"table.csv", "jobs.csv", "plot.png"}


def test_help_lists_the_groups_that_the_command_reads(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        command(discover, monkeypatch, "--help")
    groups = capsys.readouterr().out.partition("== Config ==")[0]
    assert [line.partition(":")[0] for line in groups.splitlines() if ": " in line] == ["anchored", "dataset"]

"""Holding a run folder for one run, without overwriting anything. docs/runs.md describes it."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from fedcm_lightning.errors import RunFolderError

MANIFEST = "manifest.json"
UNFINISHED = "unfinished"
RESULT = "result.json"  # of a launched study
_OURS = (MANIFEST, UNFINISHED, "config.yaml", "graph.txt", "schema.json", "model.json", "history.json", "sites")
_BESIDE = ("metrics.csv", "hparams.yaml", "report.html", "discovery.png")
_LOCK = ".lock"


@contextmanager
def claim(folder: Path, overwrite: bool, fingerprint: Mapping[str, str] | None = None) -> Iterator[Path]:
    """Hold `folder` for one run, and give the place for its checkpoints.

    A run that was cut short goes on if its `fingerprint` is the same. Anything else that is there stops us, unless
    it is a run and `overwrite` is set. Files of the user's own are never removed.
    """
    lock, work = FileLock(folder / _LOCK), folder / UNFINISHED
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout as error:
        raise RunFolderError(
            f"Another process is writing the run folder {folder}. Choose another output_dir."
        ) from error
    except OSError as error:
        raise RunFolderError(f"{folder} can't be used as a run folder: {error.strerror}.") from error
    try:
        _make_room(folder, overwrite, fingerprint)
        work.mkdir(exist_ok=True)
        (work / "fingerprint.json").write_text(json.dumps(fingerprint), encoding="utf-8")
        yield work
        shutil.rmtree(work)
    finally:
        if work.is_dir() and not has_checkpoints(work):  # nothing was finished that a second try could lose
            _clear(folder, (UNFINISHED,) if (folder / MANIFEST).exists() else (*_OURS, *_BESIDE))
        (folder / _LOCK).unlink(missing_ok=True)
        lock.release()


def has_checkpoints(work: Path) -> bool:
    return any(work.glob("*.ckpt")) or any(work.glob("*.pt"))


def subfolders(sites: Sequence[str]) -> dict[str, str]:
    """A name that is safe on any file system, and distinct even where letter case doesn't count."""
    names: dict[str, str] = {}
    for index, site in enumerate(sites):
        name = quote(site, safe="").strip(".")[:100]
        names[site] = name if name and name.lower() not in map(str.lower, names.values()) else f"{name}+{index}"
    return names


def _make_room(folder: Path, overwrite: bool, fingerprint: Mapping[str, str] | None) -> None:
    finished, began = (folder / MANIFEST).exists(), folder / UNFINISHED / "fingerprint.json"
    advice = "Choose another folder, or replace the run with overwrite=true."
    if not (began.exists() or (finished and (folder / "sites").is_dir())):
        if taken := [name for name in (*_OURS, *_BESIDE) if (folder / name).exists()]:
            raise RunFolderError(
                f"{folder} is no run folder, and a run would overwrite its {taken[0]}. Choose another folder."
            )
    elif overwrite:
        _clear(folder, (*_OURS, *_BESIDE))
    elif finished:
        raise RunFolderError(f"{folder} already holds a run. {advice}")
    elif (earlier := json.loads(began.read_text(encoding="utf-8") or "null")) != fingerprint:
        changed = [key for key in fingerprint or () if (earlier or {}).get(key) != (fingerprint or {})[key]]
        raise RunFolderError(
            f"{folder} holds an unfinished run with other {' and '.join(changed) or 'settings'}. "
            f"Repeat its command to resume it. {advice}"
        )


def _clear(folder: Path, names: tuple[str, ...]) -> None:
    for path in (folder / name for name in names):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

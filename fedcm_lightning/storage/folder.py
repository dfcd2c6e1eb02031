"""Holding a run folder for one run, so that no moment of a kill loses a run or mixes two. docs/runs.md describes it.

A run is written to `unfinished/draft`, which one rename makes `unfinished/ready`. From then on that is the run: it is
what `load` opens, until it has been copied over the old one, by this process or by the next to hold the folder.
"""

import json
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from fedcm_lightning.errors import FedcmWarning, RunFolderError
from fedcm_lightning.storage import answers, checksums
from fedcm_lightning.storage.checksums import MANIFEST, read_if_whole

UNFINISHED = "unfinished"
RESULT = "result.json"  # of a launched study
METRICS = "metrics.csv"
_OURS = (MANIFEST, UNFINISHED, "config.yaml", "graph.txt", "schema.json", "model.json", "history.json", "sites")
_BESIDE = (METRICS, "hparams.yaml", "report.html")
_OF_SITES = ("sites/*/*.safetensors", "sites/*/report.html")
_BEGAN, _DRAFT, _READY, _INSTALLED = "fingerprint.json", "draft", "ready", "installed"  # in `unfinished`
_LOCK = ".lock"
OWNER_ONLY = 0o700  # of a folder that holds rows


@contextmanager
def claim(
    folder: Path, overwrite: bool, fingerprint: Mapping[str, str] | None = None, resumes: bool = False
) -> Iterator[Path]:
    """Hold `folder` for one run, and give the place for its checkpoints, and for its metrics while an old run stands.

    A run that was cut short goes on if it `resumes` and its `fingerprint` is the same. Anything else that is there
    stops us, unless it is a run and `overwrite` is set. Files of the user's own are never removed.
    """
    work = folder / UNFINISHED
    with _locked(folder):
        _install(folder)
        _make_room(folder, overwrite, fingerprint or {}, resumes)
        try:
            yield work
        except BaseException as error:
            failed_in_its_query = isinstance(error, Exception) and (work / _INSTALLED).exists()
            if (work / _READY).exists() or (has_checkpoints(work) and not failed_in_its_query):
                error.add_note(f"Repeat the command with output_dir={folder} to resume the run.")
            else:
                _release(folder)
            raise
        _release(folder)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Give an empty folder to write a run in, which then takes the place of any in the claimed `folder`."""
    (draft := folder / UNFINISHED / _DRAFT).mkdir()
    yield draft
    checksums.seal(draft)
    draft.rename(draft.with_name(_READY))
    _install(folder)


def current(folder: Path) -> Path:
    """Where the whole run of `folder` is."""
    return ready if (ready := folder / UNFINISHED / _READY).is_dir() else folder


def has_checkpoints(work: Path) -> bool:
    return any(work.glob("*.ckpt")) or any(work.glob("*.pt"))


def subfolders(sites: Sequence[str]) -> dict[str, str]:
    """A name that is safe on any file system, and distinct even where letter case doesn't count."""
    names: dict[str, str] = {}
    for index, site in enumerate(sites):
        name = quote(site, safe="").strip(".")[:100]
        names[site] = name if name and name.lower() not in map(str.lower, names.values()) else f"{name}+{index}"
    return names


def make_folder(folder: Path) -> list[Path]:
    """Make `folder`, and give those that are new, for `remove_empty`."""
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    return new


def remove_empty(folders: Iterable[Path]) -> None:
    for each in sorted(folders, reverse=True):
        with suppress(OSError):
            each.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / _LOCK)
    try:
        new = make_folder(folder)
        lock.acquire(timeout=0)
    except Timeout as error:
        raise RunFolderError(
            f"Another process is writing the run folder {folder}. Choose another output_dir."
        ) from error
    except OSError as error:
        raise RunFolderError(f"{folder} can't be used as a run folder: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):  # Windows refuses if another process has opened it since
            (folder / _LOCK).unlink()
        remove_empty(new)


def _make_room(folder: Path, overwrite: bool, fingerprint: Mapping[str, str], resumes: bool) -> None:
    work, finished = folder / UNFINISHED, (folder / MANIFEST).exists()
    began, earlier = {"overwrite": overwrite, **fingerprint}, read_if_whole(work / _BEGAN)
    advice = "Choose another folder, or replace the run with overwrite=true."
    remove_empty([work])
    begun = (work / _BEGAN).exists() or (any(work.glob("*.ckpt")) and (folder / METRICS).exists())
    if not (begun or (finished and (folder / "sites").is_dir())):
        if taken := [name for name in (*_OURS, *_BESIDE) if (folder / name).exists()]:
            raise RunFolderError(
                f"{folder} is no run folder, and a run would overwrite its {taken[0]}. Choose another folder."
            )
    elif resumes and (earlier == began or (earlier == began | {"overwrite": True} and not finished)):
        _remove(work / name for name in (_DRAFT, _INSTALLED))
        return
    elif finished and not overwrite:
        raise RunFolderError(f"{folder} already holds a run. {advice} start_from={folder} goes on from its weights.")
    elif not overwrite and "overwrite" not in earlier and has_checkpoints(work):
        why = "of format 1, whose checkpoints this release can't read" if earlier else f"whose {_BEGAN} is damaged"
        warnings.warn(f"{folder} holds an unfinished run {why}, so it starts afresh.", FedcmWarning, stacklevel=2)
    elif not overwrite and has_checkpoints(work):
        changed = [key for key in fingerprint if earlier.get(key) != fingerprint[key]]
        raise RunFolderError(
            f"{folder} holds an unfinished run with other {' and '.join(changed) or 'settings'}. "
            f"Repeat its command to resume it. {advice}"
        )
    _empty(work)
    work.mkdir(OWNER_ONLY, exist_ok=True)
    (work / _BEGAN).write_text(json.dumps(began), encoding="utf-8")


def _install(folder: Path) -> None:
    """Copy a run that is ready over the old one. Doing so again, from any point, does no harm."""
    if (ready := current(folder)) == folder:
        return
    try:
        checksums.verify(ready, manifest := json.loads((ready / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError, RunFolderError):
        warnings.warn(f"The run in {ready} is damaged, and is discarded.", FedcmWarning, stacklevel=2)
        _remove([ready])
        return
    if (folder / MANIFEST).exists():
        answers.remove(folder)
        with suppress(TypeError):  # a damaged manifest
            old = checksums.listed(read_if_whole(folder / MANIFEST))
            _remove(folder / name for name in old if (folder / name).is_file())
        _remove(folder / name for name in _BESIDE)
        _remove(path for pattern in _OF_SITES for path in list(folder.glob(pattern)))
        remove_empty(folder.glob("sites/*"))
    for name in checksums.listed(manifest):
        (home := (folder / name).parent).mkdir(parents=True, exist_ok=True)
        if home != folder:
            home.chmod(OWNER_ONLY)
        shutil.copyfile(ready / name, folder / name)
    checksums.write_manifest(folder, manifest)
    ready.rename(ready.with_name(_INSTALLED))


def _release(folder: Path) -> None:
    """Remove what is left of the work, which was finished or never came as far as a checkpoint."""
    work = folder / UNFINISHED
    if (work / _INSTALLED).exists() and (work / METRICS).exists():
        (work / METRICS).replace(folder / METRICS)
    elif not (folder / MANIFEST).exists():
        _remove(folder / name for name in _BESIDE)
    _empty(work)
    _remove([work])


def _empty(work: Path) -> None:
    """The fingerprint goes last, since it marks the folder as ours."""
    _remove(sorted(work.glob("*"), key=lambda path: path.name == _BEGAN))


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

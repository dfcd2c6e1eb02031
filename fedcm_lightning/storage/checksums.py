"""The checksums in a run folder's manifest, by which a damaged folder is refused instead of misread."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from fedcm_lightning.errors import RunFolderError, some

MANIFEST = "manifest.json"
ROWS, PICTURES = "rows.safetensors", "pictures.safetensors"  # a W&B artifact has neither
_KEY = "checksums"
_TEXT = (".json", ".yaml", ".txt", ".csv")


def seal(folder: Path) -> None:
    """Add the SHA-256 of every file below `folder` to its manifest."""
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    write_manifest(folder, json.loads((folder / MANIFEST).read_bytes()) | of_files(folder, files))


def of_files(folder: Path, names: Iterable[str]) -> dict[str, Any]:
    """A manifest's entry for these files."""
    return {_KEY: {name: of_file(folder / name) for name in names}}


def read_if_whole(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def write_manifest(folder: Path, manifest: Mapping[str, Any], name: str = MANIFEST) -> None:
    """Replace the manifest in one step. Its own checksum covers all else that it says."""
    if _KEY in manifest:
        as_read = json.loads(json.dumps(manifest))  # where keys are text, and so sort otherwise
        manifest = {**manifest, _KEY: manifest[_KEY] | {name: _of_manifest(as_read, name)}}
    draft = folder / f"{name}.draft"
    draft.write_text(json.dumps(manifest, indent=1, ensure_ascii=False), encoding="utf-8")
    draft.replace(folder / name)


def verify(folder: Path, manifest: Mapping[str, Any], name: str = MANIFEST) -> None:
    """Refuse a folder whose files have changed since they were written. A manifest without checksums passes."""
    if _KEY not in manifest:
        return
    intact = dict(manifest[_KEY]).get(name) == _of_manifest(manifest, name)
    if damaged := [each for each in _damaged(folder, manifest) if each != name] if intact else [name]:
        raise RunFolderError(
            f"The run folder {folder} is damaged: {some(damaged)} changed or went missing after the run was written, "
            "so its answers could be wrong. Copy the folder again, or train it again with overwrite=true."
        )


def listed(manifest: Mapping[str, Any]) -> list[str]:
    """The run's files beside its manifest, as paths within its folder."""
    paths = (PurePosixPath(name) for name in manifest.get(_KEY, ()) if name != MANIFEST and not {*name} & {*"\\:"})
    return [str(path) for path in paths if not path.is_absolute() and ".." not in path.parts]


def _damaged(folder: Path, manifest: Mapping[str, Any]) -> Iterator[str]:
    """A site may be left out on purpose, or its pictures, or its rows with whatever else it keeps to itself."""
    for name in listed(manifest):
        path, parts = folder / name, name.split("/")
        if path.is_file():
            if of_file(path) != manifest[_KEY][name]:
                yield name
        elif parts[0] != "sites" or (path.name != PICTURES and folder.joinpath(*parts[:2], ROWS).exists()):
            yield name


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def of_file(path: Path) -> str:
    """Git and some file transfers change the line ends of text, which does no harm."""
    if path.suffix in _TEXT:
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _of_manifest(manifest: Mapping[str, Any], own: str) -> str:
    others = {name: each for name, each in dict(manifest[_KEY]).items() if name != own}
    return digest({**manifest, _KEY: others})

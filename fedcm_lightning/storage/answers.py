"""The files that answer a config's query, beside a run or a launched study.

Their names are also ones that a user would choose. So the manifest lists those that we wrote, with their checksums, and
no other is ever replaced or removed.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from fedcm_lightning.errors import RunFolderError
from fedcm_lightning.storage.checksums import MANIFEST, of_file, read_if_whole, write_manifest

TABLES = {"times": "survival.csv", "rows": "individual_effects.csv"}  # by the key of the query that asks for each
KEY = "answers"


def tables_for(query: Mapping[str, Any]) -> list[str]:
    return [name for key, name in TABLES.items() if query.get(key) is not None]


def own(folder: Path, manifest: str = MANIFEST) -> dict[str, str | None]:
    """Those that are as we wrote them, with their checksums. Before format 3, only the config tells of them."""
    stated, listed = read_if_whole(folder / manifest), dict[str, str | None]()
    with suppress(OSError, AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError):
        listed = dict(stated.get(KEY, {}))
        if stated and KEY not in stated and stated.get("format", 2) < 3:
            listed = dict.fromkeys(tables_for(yaml.safe_load((folder / "config.yaml").read_bytes())["query"]))
    files = (each for each in folder.glob("*") if each.name in listed and each.is_file())
    return {each.name: listed[each.name] for each in files if listed[each.name] in (None, of_file(each))}


def require_room(folder: Path, names: Iterable[str], manifest: str = MANIFEST) -> None:
    for name in (each for each in names if (folder / each).exists() and each not in own(folder, manifest)):
        raise RunFolderError(
            f"The query would replace {folder / name}, which no run wrote, or which has changed since. Move that file, "
            "or choose another output_dir."
        )


def add(path: Path, write: Callable[[Path], object], manifest: str = MANIFEST) -> None:
    """It is listed before it is written, so that a kill leaves no file that seems to be the user's."""

    def list_as(checksum: str | None) -> None:
        listed = own(path.parent, manifest) | {path.name: checksum}
        write_manifest(path.parent, read_if_whole(path.parent / manifest) | {KEY: listed}, manifest)

    require_room(path.parent, [path.name], manifest)
    list_as(None)
    write(path)
    list_as(of_file(path))


def remove(folder: Path, manifest: str = MANIFEST, suffix: str = "") -> None:
    for name in own(folder, manifest):
        if name.endswith(suffix):
            (folder / name).unlink()

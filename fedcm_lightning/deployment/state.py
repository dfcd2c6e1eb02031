"""What a site keeps for itself, outside its kit: the coordinator makes the kit, and a new one replaces it."""

import json
import secrets
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from platformdirs import user_state_path

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.storage.folder import OWNER_ONLY, subfolders

SECRET, _TABLE = "secret", "table.txt"


@dataclass(frozen=True)
class State:
    """docs/deployment.md lists what the `folder` holds."""

    folder: Path

    @classmethod
    def of(cls, site: str, kit: Path, stated: str | Path | None = None) -> "State":
        folder = Path(stated).expanduser() if stated else user_state_path("fedcm") / subfolders([site])[site]
        if folder.resolve().is_relative_to(kit.resolve()):
            raise ConfigError(f"Keep the site's state outside its kit, which the coordinator made. {folder} is inside.")
        folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        return cls(folder.resolve())

    @cached_property
    def secret(self) -> int:
        """The seed of the site's splits, folds and batches."""
        return int(self.once(SECRET, str(secrets.randbits(128)).encode()))

    def serve(self, table: Path | str) -> None:
        """A kit names its site, and under a new name the table would start with no memory and a whole budget."""
        path = str(table.resolve() if isinstance(table, Path) else table)
        for other in self.folder.parent.glob(f"*/{_TABLE}"):
            if other.parent != self.folder and other.read_text(encoding="utf-8") == path:
                raise ConfigError(
                    f"{table} was served under another name. To go on with its budget and with the memory of what it "
                    f"released, add state={other.parent}."
                )
        write(self.folder / _TABLE, path.encode())

    def once(self, name: str, content: bytes) -> bytes:
        """What was first kept under this name."""
        if not (path := self.folder / name).exists():
            write(path, content)
        return path.read_bytes()

    def first(self, study: str, name: str, terms: object) -> object:
        """The terms that a study first gave for something that can't change later."""
        return json.loads(self.once(f"studies/{study}/{name}", json.dumps(terms).encode()))


def write(path: Path, content: bytes) -> None:
    """In one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(content)
    draft.replace(path)

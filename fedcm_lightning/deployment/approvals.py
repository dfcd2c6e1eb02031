"""The requests that wait for a site's approval. `fedcm-site` files them, and `fedcm-approve` decides them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedcm_lightning.deployment.state import State, write


@dataclass(frozen=True)
class Waiting:
    """`keys` stand for the study and the question that the `text` describes, as far as they are undecided."""

    keys: list[str]
    text: str
    launch: dict[str, Any] | None  # the settings with which a study can be rehearsed


class Approvals:
    def __init__(self, state: State) -> None:
        self.waiting = state.folder / "waiting"
        self.approved, self.declined = state.folder / "approved", state.folder / "declined"

    def undecided(self, keys: Sequence[str]) -> list[str]:
        return [key for key in keys if not (self.approved / key).exists()]

    def take_decline(self, keys: Sequence[str]) -> bool:
        """A decline is told once. Its text stays, under a name that no request has."""
        found = [path for key in keys if (path := self.declined / key).exists()]
        for path in found:
            path.replace(path.with_suffix(".told"))
        return bool(found)

    def texts(self, study: str) -> list[str]:
        """Of what was approved of a study, the oldest first."""
        paths = sorted(self.approved.glob("*"), key=lambda path: path.stat().st_mtime)
        return [text for path in paths if (text := path.read_text(encoding="utf-8")).startswith(f"Study {study}\n")]

    def is_filed(self, keys: Sequence[str]) -> bool:
        return self._path(keys).exists()

    def file(self, request: Waiting) -> None:
        write(self._path(request.keys), json.dumps(asdict(request)).encode())

    def pending(self) -> list[Waiting]:
        """The oldest first."""
        files = sorted(self.waiting.glob("*.json"), key=lambda path: path.stat().st_mtime)
        return [each for path in files if self.undecided((each := Waiting(**json.loads(path.read_bytes()))).keys)]

    def decide(self, request: Waiting, approved: bool) -> None:
        """The text stays, as the record of what was decided."""
        for key in request.keys:
            write((self.approved if approved else self.declined) / key, request.text.encode())
        self._path(request.keys).unlink(missing_ok=True)

    def _path(self, keys: Sequence[str]) -> Path:
        return self.waiting / f"{keys[-1]}.json"

"""What a site remembers of what it sent: the log for people, and the releases that used up its privacy budget."""

import hashlib
import json
import math
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from fedcm_lightning.deployment.messages import ROUND, Message
from fedcm_lightning.deployment.policy import Budget
from fedcm_lightning.errors import PolicyError
from fedcm_lightning.recording import digest
from fedcm_lightning.settings import Privacy

SENT = "sent.jsonl"
_SPENT = "spent.json"
_MOST_SHOWN = 256  # numbers of one sum


def log_sent(kit: Path, study: str | None, reply: Message, payload: bytes, encrypted: bool, keep_payload: bool) -> None:
    """One line for each message, written before it leaves. Of an `encrypted` one it shows what lies inside."""
    checksum = hashlib.sha256(payload).hexdigest()
    if keep_payload:
        _write(kit / "sent" / f"{checksum}.safetensors", payload)
    sums = {} if reply.kind == ROUND else reply.tensors
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "study": study,
        "kind": reply.kind,
        "content": reply.body,
        "tensors": ["x".join(map(str, each.shape)) for each in reply.tensors.values()],
        "sums": {name: each.tolist() for name, each in sums.items() if each.numel() <= _MOST_SHOWN},
        "encrypted": encrypted,
        "bytes": len(payload),
        "sha256": checksum,
    }
    with (kit / SENT).open("a", encoding="utf-8") as log:
        log.write(json.dumps(entry, ensure_ascii=False) + "\n")


class Releases:
    """A private study's messages, on disk. Asked again, a site repeats itself: fresh noise would spend more."""

    def __init__(self, kit: Path, study: str) -> None:
        self.folder = kit / "releases" / study

    def require_affordable(self, privacy: Privacy, budget: Budget | None) -> None:
        """The budgets of a site's studies add up."""
        others = [
            json.loads(each.read_bytes())
            for each in self.folder.parent.glob(f"*/{_SPENT}")
            if each.parent != self.folder
        ]
        for key, allowed in budget.model_dump().items() if budget else ():
            spent, asked = math.fsum(each[key] for each in others), getattr(privacy, key)
            if spent + asked > allowed * (1 + 1e-9):
                raise PolicyError(
                    f"its `budget` has {key} {max(0, allowed - spent):.3g} left, and the study asks for {asked:g}"
                )

    def charge(self, privacy: Privacy, budget: Budget | None) -> None:
        """Count a study's whole budget as spent, before its first release."""
        self.require_affordable(privacy, budget)
        self._once(_SPENT, lambda: privacy.model_dump_json(include={"epsilon", "delta"}).encode())

    def pin(self, name: str, terms: object) -> None:
        """The noise was calibrated to these terms, so they can't change later."""
        if self._once(name, lambda: digest(terms).encode()) != digest(terms).encode():
            raise PolicyError(f"the {name} of this private study changed after its first release")

    def holds(self, name: str) -> bool:
        return (self.folder / f"{name}.safetensors").exists()

    def once(self, name: str, release: Callable[[], Message]) -> Message:
        return Message.from_bytes(self._once(f"{name}.safetensors", lambda: release().to_bytes()))

    def keep(self, name: str, message: Message) -> None:
        """Unlike a release, it replaces the one before."""
        _write(self.folder / f"{name}.safetensors", message.to_bytes())

    def _once(self, name: str, make: Callable[[], bytes]) -> bytes:
        if not (path := self.folder / name).exists():
            _write(path, make())
        return path.read_bytes()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(content)
    draft.replace(path)

"""A site's accounts: the log of what it sent, and the releases that used up its privacy budget."""

import hashlib
import json
import math
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from fedcm_lightning.config.settings import Privacy
from fedcm_lightning.deployment.messages import ROUND, Message
from fedcm_lightning.deployment.policy import Budget
from fedcm_lightning.deployment.state import State, write
from fedcm_lightning.errors import ConfigError, PolicyError
from fedcm_lightning.storage.checksums import digest

SENT, SPENT = "sent.jsonl", "spent"
_MOST_SHOWN = 256  # numbers of one sum


def log_sent(kit: Path, study: str | None, message: Message, payload: bytes, keep_payload: bool) -> None:
    """One line for each message, written before it leaves. Of an encrypted one it shows what lies inside."""
    checksum, reply = hashlib.sha256(payload).hexdigest(), message.inside or message
    if keep_payload:
        write(kit / "sent" / f"{checksum}.safetensors", payload)
    sums = {} if reply.kind == ROUND else reply.tensors
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "study": study,
        "kind": reply.kind,
        "content": reply.body,
        "tensors": ["x".join(map(str, each.shape)) for each in reply.tensors.values()],
        "sums": {name: each.tolist() for name, each in sums.items() if each.numel() <= _MOST_SHOWN},
        "encrypted": message.inside is not None,
        "bytes": len(payload),
        "sha256": checksum,
    }
    with (kit / SENT).open("a", encoding="utf-8") as log:
        log.write(json.dumps(entry, ensure_ascii=False) + "\n")


def take_over(kit: Path, state: State) -> None:
    """Release 0.1.0 kept the account in the kit. What it says can only add to what is spent, under names of its own."""
    for path in sorted(kit.glob("releases/*/spent.json")):
        content = _charge(path).model_dump_json()
        state.once(f"{SPENT}/kit-{digest([path.parent.name, content])[:16]}.json", content.encode())


class Ledger:
    """A private study's charge and messages, on disk. Asked again, a site repeats itself: new noise costs more."""

    def __init__(self, state: State, study: str) -> None:
        self.state, self.study = state, study
        self.folder, self.own = state.folder / "studies" / study, state.folder / SPENT / f"{study}.json"

    def require_affordable(self, privacy: Privacy, budget: Budget | None) -> None:
        """The budgets of a site's studies add up."""
        others = [_charge(each) for each in self.own.parent.glob("*.json") if each != self.own]
        for key, allowed in budget.model_dump().items() if budget else ():
            spent, asked = math.fsum(getattr(each, key) for each in others), getattr(privacy, key)
            if spent + asked > allowed * (1 + 1e-9):
                raise PolicyError(
                    f"its `budget` has {key} {max(0, allowed - spent):.3g} left, and the study asks for {asked:g}"
                )

    def charge(self, privacy: Privacy, budget: Budget | None) -> None:
        """Count a study's whole budget as spent, before its first release."""
        self.require_affordable(privacy, budget)
        if not self.own.exists():
            write(self.own, privacy.model_dump_json(include={"epsilon", "delta"}).encode())

    def pin(self, name: str, terms: object) -> None:
        """The noise was calibrated to these terms, so they can't change later."""
        if self.state.first(self.study, name, digest(terms)) != digest(terms):
            raise PolicyError(f"the {name} of this private study changed after its first release")

    def holds(self, name: str) -> bool:
        return self._path(name).exists()

    def once(self, name: str, release: Callable[[], Message]) -> Message:
        if not self.holds(name):
            self.keep(name, release())
        return Message.from_bytes(self._path(name).read_bytes())

    def keep(self, name: str, message: Message) -> None:
        """Unlike a release, it replaces the one before."""
        write(self._path(name), message.to_bytes())

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


def _charge(path: Path) -> Budget:
    try:
        return Budget.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise ConfigError(
            f"{path} is no charge that a site made: its epsilon and delta must be above zero. If it came with the kit, "
            "tell the other sites, and remove it."
        ) from error

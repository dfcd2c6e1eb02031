"""What travels between the coordinator and a site: JSON and tensors in one safetensors string. Nothing is unpickled."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from fedcm_lightning.gate.statistic import BySite
from fedcm_lightning.privacy.encryption import layout_of
from fedcm_lightning.storage.format import installed_version

PROTOCOL = 2  # of these messages. Those of release 0.1.0, the first, don't say theirs.

# A request is of one of these kinds, or has the name of a `Statistic`. A reply has its request's kind...
OFFER = "offer"  # nothing is sent or charged until the sites have accepted it
ROUND = "round"
FINISH = "finish"
CONSENT = "consent"
CLOSE = "close"
AGREE, GROW, DECRYPT = "agree", "grow", "decrypt"  # under secure aggregation, of one site
# ...or one of these.
BEHIND = "behind"  # the site lacks earlier decisions
WAITING = "waiting"  # for the site's approval
REFUSED = "refused"
FAILED = "failed"

LOSSES = ("generator", "critic", "held_out")  # that a round may report


@cache
def own_version() -> str:
    """Parties must have the same, since they have to train and to sum alike."""
    return f"release {installed_version()} (protocol {PROTOCOL})"


@dataclass(frozen=True)
class Message:
    kind: str
    body: dict[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    inside: "Message | None" = None  # of an encrypted one, for the site's own log. It doesn't travel.
    version: str = field(default_factory=own_version)  # of its sender

    def to_bytes(self) -> bytes:
        text = bytearray(json.dumps([self.kind, self.body, [*self.tensors]]).encode())
        numbered = {
            str(index): each.detach().cpu().clone(memory_format=torch.contiguous_format)
            for index, each in enumerate(self.tensors.values())
        }
        texts = {"json": text, "version": bytearray(self.version.encode())}
        return save({name: torch.frombuffer(each, dtype=torch.uint8) for name, each in texts.items()} | numbered)

    @classmethod
    def from_bytes(cls, payload: bytes) -> "Message":
        """Raises ValueError for anything that `to_bytes` can't have written."""
        try:
            parts = load(payload)
            kind, body, names = json.loads(parts.pop("json").numpy().tobytes())
            tensors = {str(name): parts[str(index)] for index, name in enumerate(names)}
            version = (
                parts["version"].numpy().tobytes().decode() if "version" in parts else "release 0.1.0 (protocol 1)"
            )
            return cls(str(kind), dict(body), tensors, version=version)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ValueError("it is no message of this release") from error

    def under(self, prefix: str) -> dict[str, Tensor]:
        """The tensors whose names `prefixed` began with this."""
        return {name.partition(":")[2]: each for name, each in self.tensors.items() if name.startswith(f"{prefix}:")}


def joined(replies: Mapping[str, Message]) -> BySite:
    """Of the replies that have the commonest layout."""
    kept = commonest(replies, lambda each: layout_of(each.tensors))
    first = next(iter(kept.values()), Message(""))
    return BySite(
        tuple(kept),
        {name: torch.cat([each.tensors[name] for each in kept.values()]) for name in first.tensors},
        {name: [each.body[name] for each in kept.values()] for name in first.body},
    )


def commonest(replies: Mapping[str, Message], trait: Callable[[Message], object]) -> dict[str, Message]:
    traits = {site: repr(trait(each)) for site, each in replies.items()}
    counts = Counter(traits.values())
    return {site: each for site, each in replies.items() if traits[site] == counts.most_common(1)[0][0]}


def prefixed(prefix: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}:{name}": each for name, each in tensors.items()}

"""What travels between the coordinator and a site: JSON and tensors in one safetensors string. Nothing is unpickled."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

# A request is of one of these kinds, or has the name of a `Statistic`. A reply has its request's kind...
OFFER = "offer"  # nothing is sent or charged until the sites have accepted it
ROUND = "round"
FINISH = "finish"
CONSENT = "consent"
CLOSE = "close"
# ...or one of these.
BEHIND = "behind"  # the site lacks earlier decisions
REFUSED = "refused"
FAILED = "failed"


@dataclass(frozen=True)
class Message:
    kind: str
    body: dict[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        text = bytearray(json.dumps([self.kind, self.body, [*self.tensors]]).encode())
        numbered = {
            str(index): each.detach().cpu().clone(memory_format=torch.contiguous_format)
            for index, each in enumerate(self.tensors.values())
        }
        return save({"json": torch.frombuffer(text, dtype=torch.uint8), **numbered})

    @classmethod
    def from_bytes(cls, payload: bytes) -> "Message":
        """Raises ValueError for anything that `to_bytes` can't have written."""
        try:
            parts = load(payload)
            kind, body, names = json.loads(parts.pop("json").numpy().tobytes())
            return cls(str(kind), dict(body), {str(name): parts[str(index)] for index, name in enumerate(names)})
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ValueError("it is no message of this release") from error

    def under(self, prefix: str) -> dict[str, Tensor]:
        """The tensors whose names `prefixed` began with this."""
        return {name.partition(":")[2]: each for name, each in self.tensors.items() if name.startswith(f"{prefix}:")}


def prefixed(prefix: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}:{name}": each for name, each in tensors.items()}

"""What travels between the coordinator and a site: JSON and tensors in one safetensors string. Nothing is unpickled."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor


class Kind(StrEnum):
    """A reply has its request's kind, or one of the last two."""

    OFFER = "offer"  # nothing is sent or charged until the sites have accepted it
    COVARIANCES = "covariances"
    SUMMARY = "summary"
    COUNTS = "counts"
    ROUND = "round"
    HELD_OUT = "held_out"
    FINISH = "finish"
    REFUSED = "refused"
    FAILED = "failed"


@dataclass(frozen=True)
class Message:
    kind: Kind
    body: dict[str, Any] = field(default_factory=dict)
    tensors: Sequence[Tensor] = ()

    def to_bytes(self) -> bytes:
        text = bytearray(json.dumps([self.kind, self.body]).encode())
        numbered = {
            str(index): each.cpu().clone(memory_format=torch.contiguous_format)
            for index, each in enumerate(self.tensors)
        }
        return save({"json": torch.frombuffer(text, dtype=torch.uint8), **numbered})

    @classmethod
    def from_bytes(cls, payload: bytes) -> "Message":
        """Raises ValueError for anything that `to_bytes` can't have written."""
        try:
            parts = load(payload)
            kind, body = json.loads(parts.pop("json").numpy().tobytes())
            return cls(Kind(kind), dict(body), [parts[str(index)] for index in range(len(parts))])
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ValueError("it is no message of this release") from error

"""The processes among which the sites of a simulation are dealt out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from fedcm_lightning.errors import ConfigError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """All must make the same calls in the same order. A single process needs no `torch.distributed`."""

    rank: int = 0
    size: int = 1

    def dealt(self, sites: Sequence[str]) -> Sequence[str]:
        if self.size > len(sites):
            raise ConfigError(f"{self.size} processes are more than the {len(sites)} sites. Lower trainer.devices.")
        return sites[self.rank :: self.size]

    def gathered(self, own: T) -> list[T]:
        found: list[Any] = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(found, own)
        return found

    def first(self, own: T) -> T:
        return self.gathered(own)[0]

    def added(self, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """One all-reduce, on the tensors' device."""
        if self.size == 1 or not own:
            return dict(own)
        distributed.all_reduce(flat := torch.cat([each.flatten() for each in own.values()]))
        parts = flat.split([each.numel() for each in own.values()])
        return {name: part.view_as(each) for (name, each), part in zip(own.items(), parts, strict=True)}

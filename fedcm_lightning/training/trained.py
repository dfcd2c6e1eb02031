"""What training leaves at the sites."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import QueryError, closest
from fedcm_lightning.images.model import TrainedImages
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import M, map_members, some_sites
from fedcm_lightning.models.rows import Rows, side_by_side
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.copies import Copies, folds_of

CPU = torch.device("cpu")

Record = dict[str, Any]  # one round of a stage: its number and its losses


@dataclass(frozen=True)
class Trained:
    """What training leaves, on the CPU, with `sites` along the site axis. Rows are padded only when they are read."""

    agreement: Agreement
    settings: Settings
    sites: tuple[str, ...]
    dcm: DCM
    proxies: dict[Conditional, Generator]
    own: Sequence[dict[str, Tensor]]  # each site's `(1, ..., rows)` part of the tensors below, as it is stored
    history: list[Record]
    images: TrainedImages = field(default_factory=TrainedImages)
    device: torch.device = CPU  # where effects and samples are worked out

    @cached_property
    def placed(self) -> "Trained":
        """With its networks and rows on its `device`. Work on them belongs in a `with device` block."""
        if self.device == CPU:
            return self

        def moved(module: M) -> M:
            return map_members(module).to(self.device)

        return replace(
            self,
            dcm=moved(self.dcm),
            proxies={key: moved(each) for key, each in self.proxies.items()},
            own=[{name: each.to(self.device) for name, each in site.items()} for site in self.own],
            images=TrainedImages({name: moved(each) for name, each in self.images.models.items()}),
            device=CPU,
        )

    @cached_property
    def counts(self) -> Tensor:
        return torch.tensor([each["values"].shape[-1] for each in self.own])

    @cached_property
    def rows(self) -> Rows:
        """With one draw of each value that is missing or blurred, and the weights of the `copies`."""
        return Rows(tuple(self.agreement.schema), self._padded("values"), self._padded("weights"), self.counts)

    @cached_property
    def seen(self) -> Tensor:
        """The same rows' values as they were given, NaN where missing."""
        return self._padded("seen")

    @cached_property
    def design(self) -> Tensor:
        """`(sites, 2, rows)`: each row's unit, which is its cluster or else its position, and its sampling weight."""
        return self._padded("design")

    @cached_property
    def sizes(self) -> Tensor:
        """`(sites, 1, rows)`: the people whom each row stands for, which is one without `dataset.counts`."""
        return self._padded("sizes").clamp(min=1) if "sizes" in self.own[0] else torch.ones_like(self.design[:, 1:])

    @cached_property
    def shares(self) -> np.ndarray:
        """Of each site among the people."""
        people = (self.sizes[:, 0] * (self.design[:, 1] > 0)).sum(-1)
        return people.numpy() / people.sum().item()

    @cached_property
    def identity(self) -> Tensor:
        """`(sites, 2, rows)`: the number of each row's person, and the mark by which its site remembers it."""
        return self._padded("identity")

    @cached_property
    def draws(self) -> Tensor:
        """`(sites, imputations, columns, rows)`: the rows as replicas completed them, where many have gaps."""
        return self._padded("draws")

    def follow_up(self, column: str) -> Tensor:
        """Of a time to an event: each row's entry, its end, and its cause from 1 or else 0, `(sites, 3, rows)`.

        Rows that were stored without them know them only as the grid of times has them.
        """
        if any("follow_up" not in each for each in self.own):
            variable, seen = self.dcm.variables[column], self.seen[:, 0, self.rows.columns.index(column)]
            end, entry, cause = variable.code(seen.nan_to_num()).unbind(1)
            ends = (variable.column.decode(each.flatten().numpy()).to_numpy() for each in (entry, end))
            return torch.stack([*(torch.tensor(each).view_as(cause).float() for each in ends), cause], 1)
        times = [name for name, each in self.agreement.schema.items() if each.kind == "survival"]
        return self._padded("follow_up")[:, times.index(column)]

    @property
    def copies(self) -> Copies:
        folds = folds_of(self.settings)
        return Copies(folds, self.own[0]["weights"].shape[1] - 1 - folds)

    def site(self, name: str) -> "Trained":
        """One site's part."""
        return self.among([name])

    def among(self, names: Sequence[str]) -> "Trained":
        """The part of these sites."""
        for name in (each for each in names if each not in self.sites):
            raise QueryError(
                f'The run has no site "{name}"{closest(name, self.sites)}. It has: {", ".join(self.sites)}.'
            )
        if tuple(names) == self.sites:
            return self
        which = [self.sites.index(name) for name in names]
        own, proxies = (
            [self.own[at] for at in which],
            {key: some_sites(each, which) for key, each in self.proxies.items()},
        )
        dcm, images = some_sites(self.dcm, which), self.images.among(which)
        return replace(self, sites=tuple(names), dcm=dcm, proxies=proxies, own=own, images=images)

    def _padded(self, name: str) -> Tensor:
        return side_by_side([each[name] for each in self.own])

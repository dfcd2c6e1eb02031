"""What training leaves at the sites."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import QueryError, closest
from fedcm_lightning.images.model import TrainedImages
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import some_sites
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.copies import Copies, folds_of

Record = dict[str, Any]  # one round of a stage: its number and its losses
BY_ROW = ("seen", "design", "identity", "draws")


@dataclass(frozen=True)
class Trained:
    """What training leaves, on the CPU, with `sites` along the site axis."""

    agreement: Agreement
    settings: Settings
    sites: tuple[str, ...]
    dcm: DCM
    proxies: dict[Conditional, Generator]
    rows: Rows  # with one draw of each value that is missing or blurred, and the weights of the `copies`
    seen: Tensor  # the same rows' values as they were given, NaN where missing
    history: list[Record]
    design: Tensor  # (sites, 2, rows): each row's unit, which is its cluster or else its position, and sampling weight
    identity: Tensor  # (sites, 2, rows): the number of each row's person, and the mark by which its site remembers it
    draws: Tensor  # (sites, imputations, columns, rows): the rows as replicas completed them, where many have gaps
    images: TrainedImages = field(default_factory=TrainedImages)

    @property
    def copies(self) -> Copies:
        folds = folds_of(self.settings)
        return Copies(folds, self.rows.weights.shape[1] - 1 - folds)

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
        rows, proxies = self.rows.among(which), {key: some_sites(each, which) for key, each in self.proxies.items()}
        by_row = {name: getattr(self, name)[which, ..., : len(rows)] for name in BY_ROW}
        dcm, images = some_sites(self.dcm, which), self.images.among(which)
        return replace(self, sites=tuple(names), dcm=dcm, proxies=proxies, rows=rows, images=images, **by_row)

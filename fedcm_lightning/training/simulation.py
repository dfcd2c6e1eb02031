"""Training all sites in one process."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pandas as pd
from torch import Tensor

from fedcm_lightning.errors import QueryError, closest
from fedcm_lightning.federation.local import LocalTraining
from fedcm_lightning.federation.study import Study
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import map_members, one_site
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.settings import Settings
from fedcm_lightning.training.causal_model import CausalModelTraining
from fedcm_lightning.training.images import TrainedImages, train_images
from fedcm_lightning.training.proxies import train_proxies
from fedcm_lightning.training.stages import Record, Stages


@dataclass(frozen=True)
class Trained:
    """What training leaves, on the CPU, with `sites` along the site axis."""

    study: Study
    settings: Settings
    sites: tuple[str, ...]
    dcm: DCM
    proxies: dict[Conditional, Generator]
    rows: Rows  # with one draw of each value that is missing or blurred, and the replicas' bootstrap weights
    seen: Tensor  # the same rows' values as they were given, NaN where missing
    history: list[Record]
    images: TrainedImages = field(default_factory=TrainedImages)

    def site(self, name: str) -> "Trained":
        """One site's part."""
        if name not in self.sites:
            raise QueryError(
                f'The run has no site "{name}"{closest(name, self.sites)}. It has: {", ".join(self.sites)}.'
            )
        index = self.sites.index(name)
        rows, proxies = self.rows.site(index), {key: one_site(each, index) for key, each in self.proxies.items()}
        seen = self.seen[index : index + 1, ..., : len(rows)]
        dcm, images = one_site(self.dcm, index), self.images.site(index)
        return replace(self, sites=(name,), dcm=dcm, proxies=proxies, rows=rows, seen=seen, images=images)


def simulate(study: Study, tables: Mapping[str, pd.DataFrame], settings: Settings, stages: Stages) -> Trained:
    images, tables = train_images(study, tables, settings, stages)
    return replace(train_causal_models(train_proxies(study, tables, settings, stages), stages), images=images)


def train_causal_models(local: LocalTraining, stages: Stages) -> Trained:
    """What the sites of `local` do on their own, once their proxies are fitted."""
    study, settings = local.study, local.settings
    proxies, rows = local.proxies.generators(), local.completed_rows()
    dcm = CausalModelTraining(study, study.graph, local.variables, proxies, rows, settings).train(stages)
    at_home = {key: map_members(each).cpu() for key, each in proxies.items()}
    return Trained(
        study, settings, tuple(local.sites), dcm.cpu(), at_home, rows.to("cpu"), local.seen.values.cpu(), stages.history
    )

"""What training leaves at the sites."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from fedcm_lightning.agreement import Agreement
from fedcm_lightning.errors import QueryError, closest
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import map_members, some_sites
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.settings import Settings
from fedcm_lightning.training.callbacks import Record
from fedcm_lightning.training.causal_model import CausalModelTraining
from fedcm_lightning.training.images import TrainedImages
from fedcm_lightning.training.proxies import LocalTraining
from fedcm_lightning.training.stages import Stages


@dataclass(frozen=True)
class Trained:
    """What training leaves, on the CPU, with `sites` along the site axis."""

    agreement: Agreement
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
        seen, dcm, images = self.seen[which, ..., : len(rows)], some_sites(self.dcm, which), self.images.among(which)
        return replace(self, sites=tuple(names), dcm=dcm, proxies=proxies, rows=rows, seen=seen, images=images)


def train_causal_models(local: LocalTraining, stages: Stages) -> Trained:
    """What the sites of `local` do on their own, once their proxies are fitted."""
    agreement, settings = local.agreement, local.settings
    proxies, rows = local.proxies.generators(), local.imputed_rows()
    dcm = CausalModelTraining(agreement, agreement.graph, local.variables, proxies, rows, settings).train(stages)
    at_home = {key: map_members(each).cpu().eval() for key, each in proxies.items()}
    return Trained(
        agreement,
        settings,
        tuple(local.sites),
        dcm.cpu().eval(),
        at_home,
        rows.to("cpu"),
        local.seen.values.cpu(),
        stages.history,
    )

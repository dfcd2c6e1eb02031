"""The sites' tables, as Lightning takes them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from lightning import LightningDataModule

from fedcm_lightning.api.preparing import Prepared, config_for, prepare
from fedcm_lightning.data.sources import Frames
from fedcm_lightning.errors import ConfigError


class SitesDataModule(LightningDataModule):
    """Reads and checks the sites' tables, and has the sites agree on their columns. It takes what `fit` takes.

    An epoch has one batch: a round, in which each site takes its local steps on its own rows.
    """

    def __init__(
        self,
        data: Frames | str | Path,
        graph: object,
        share: str | Sequence[str] | None = None,
        seed: int | None = None,
        overrides: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.prepared = prepare(*config_for(data, graph, share, seed, overrides))
        settings = self.prepared.settings
        unused = {
            "callbacks": settings.callbacks,
            "logger": settings.logger != {"name": "csv"},
            "output_dir": settings.output_dir,
            "federation.engine": settings.federation.engine != "simulation",
            **{f"trainer.{key}": True for key in settings.trainer.stated},
        }
        for key in filter(unused.get, unused):
            raise ConfigError(f"{key} is for fedcm.fit. Here your own Trainer decides, and Run.save writes the folder.")

    @classmethod
    def of(cls, prepared: Prepared) -> Self:
        LightningDataModule.__init__(data := cls.__new__(cls))
        data.prepared = prepared
        return data

    @property
    def sites(self) -> list[str]:
        return list(self.prepared.sites.names)

    def train_dataloader(self) -> Any:
        return self._module().train_dataloader()

    def val_dataloader(self) -> Any:
        return self._module().val_dataloader()

    def _module(self) -> Any:
        if self.trainer is None:
            raise ConfigError("What a round holds depends on the model's stage, so only a Trainer can draw one.")
        return self.trainer.lightning_module

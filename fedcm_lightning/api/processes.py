"""Starting the processes that `trainer.devices` and `trainer.num_nodes` ask for. Each runs the same command."""

import os
import sys

from lightning import Fabric
from lightning.fabric.utilities.exceptions import MisconfigurationException

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.training.ranks import Ranks
from fedcm_lightning.training.stages import Stages, find_device, quiet_lightning


class Processes:
    def __init__(self, settings: Settings, sites: int) -> None:
        hardware, self.ranks, self._fabric = settings.trainer, Ranks(), None
        if hardware.devices is None and (hardware.num_nodes or 1) == 1:
            return
        try:
            with quiet_lightning():
                self._fabric = Fabric(
                    accelerator=find_device(hardware).type,
                    strategy="ddp",
                    devices=hardware.devices or "auto",
                    num_nodes=hardware.num_nodes or 1,
                )
        except (ValueError, TypeError, RuntimeError, MisconfigurationException) as error:
            raise ConfigError(f"trainer.devices={hardware.devices} can't be used: {error}") from error
        self.ranks = Ranks(self._fabric.global_rank, self._fabric.world_size)
        self.ranks.dealt([""] * sites)
        if self.ranks.size > 1 and settings.federation.engine == "flare":
            raise ConfigError("With federation.engine=flare each site has its own process. Unset trainer.devices.")

    def launch(self, stages: Stages) -> None:
        """Also tells the `stages` this process's device, and the first process's folders."""
        if self._fabric is None:
            return
        if self.ranks.size > 1:
            if (stages.hardware.num_nodes or 1) == 1 and sys.platform == "linux":
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            with quiet_lightning():
                self._fabric.launch()
        stages.hardware = stages.hardware.model_copy(update={"device": self._fabric.device.index or 0})
        stages.ranks = self.ranks
        stages.checkpoints, stages.folder = self.ranks.first((stages.checkpoints, stages.folder))

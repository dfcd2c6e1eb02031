"""The federated loop of the simulation: all sites step as one computation, and are averaged on the device."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from fedcm_lightning.federation.aggregate import average, participants, rows_taking_part, update_of
from fedcm_lightning.models.pair import Pair

P = TypeVar("P", bound=Pair)


class FedAvg(Callback):
    """After each round of local steps, replaces every site's shared proxies with their weighted average."""

    def __init__(self, rows: Mapping[P, Tensor], site_fraction: float, seed: int) -> None:
        """`rows` holds, for each shared pair, the `(conditionals, sites)` rows that weigh the sites."""
        self.rows, self.site_fraction, self.seed = rows, site_fraction, seed

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        sent = 0
        for pair, rows in self.rows.items():
            if self.site_fraction < 1:
                mask: np.ndarray = participants(pair.sites, self.site_fraction, self.seed, batch[0])
                rows = rows_taking_part(rows, torch.from_numpy(mask).to(rows.device))
            for update in update_of(pair, trainer.optimizers):
                update.copy_(average(update, rows))
                sent += update.numel() * update.element_size() // pair.sites
        outputs["bytes_sent"] = torch.tensor(sent, dtype=torch.float64)

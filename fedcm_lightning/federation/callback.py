"""The federated loop: after each round of local steps, the sites' shared tensors are replaced with their aggregate.

In a simulation the sites lie along a tensor axis, and nothing leaves the device. At a coordinator, the round has
fetched the sites' updates, and the aggregate goes into its own copy of the networks.
"""

from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.training.stages import Stage


def participants(sites: int, fraction: float, seed: int, round_: int) -> np.ndarray:
    """Which sites take part in a round, as a mask: a fraction of them, and at least one."""
    order = np.random.default_rng([seed, round_]).permutation(sites)
    return order < max(1, round(fraction * sites))


def rows_taking_part(rows: Tensor, settings: Settings, round_: int) -> Tensor:
    """A conditional whose columns no drawn site has is trained by the sites that do have them."""
    if (fraction := settings.federation.site_fraction) == 1:
        return rows
    drawn = rows * torch.from_numpy(participants(rows.shape[1], fraction, settings.seed, round_)).to(rows.device)
    return torch.where(drawn.sum(1, keepdim=True) > 0, drawn, rows)


class Aggregation(Callback):
    def __init__(self, stage: Stage, settings: Settings) -> None:
        assert stage.pair.strategy is not None
        self.stage, self.settings, self.strategy = stage, settings, stage.pair.strategy

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        own = self.stage.update(trainer.optimizers)
        sent, answered = getattr(pl_module, "received", (own, slice(None)))
        for name, tensor in own.items():
            rows = rows_taking_part(self.stage.rows(name), self.settings, batch.number)[:, answered]
            tensor.copy_(self.strategy.aggregate(name, sent[name], rows))
        outputs["bytes_sent"] = torch.tensor(sum(each[:, 0].nbytes for each in own.values()))

    def state_dict(self) -> dict[str, Any]:
        return self.strategy.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.strategy.state = state_dict

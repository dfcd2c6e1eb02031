"""The federated loop: after each round of local steps, the sites' shared tensors are replaced with their aggregate.

In a simulation the sites lie along a tensor axis, and nothing leaves the device. At a coordinator, the round has
fetched the sites' updates, and the aggregate goes into its own copy of the networks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.federation.strategy import weighted
from fedcm_lightning.training.module import StageModule
from fedcm_lightning.training.ranks import Ranks
from fedcm_lightning.training.stage import Stage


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


class FederatedLoop(Callback):
    """The callback that averages: after each round, every site gets the aggregate of the shared proxies.

    `federation.algorithm` picks the aggregate. In several processes, the sites' weighted mean is an all-reduce.
    """

    def __init__(self) -> None:
        self._state: dict[str, Tensor] = {}  # the strategy's

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._state = {}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert isinstance(pl_module, StageModule)
        sent = self.average(pl_module.stage, trainer.optimizers, batch.number, pl_module.ranks)
        outputs["bytes_sent"] = torch.tensor(sent)

    def average(self, stage: Stage, optimizers: Sequence[Optimizer], round_: int, ranks: Ranks) -> int:
        """Replace the shared weights and their moments, and give the bytes that one site sent."""
        own, strategy = stage.update(optimizers), stage.pair.strategy
        assert strategy is not None
        sent, strategy.state = getattr(stage.pair, "received", (own,))[0], self._state
        everyone = {name: stage.taking_part(stage.rows(name), round_) for name in own}
        rows = {name: each[:, stage.answered] for name, each in everyone.items()}
        if ranks.size > 1:
            sent = ranks.added({name: weighted(sent[name], rows[name] / everyone[name].sum(1, True)) for name in own})
            rows = {name: torch.ones_like(each[:, :1]) for name, each in rows.items()}
        for name, tensor in own.items():
            tensor.copy_(strategy.aggregate(name, sent[name], rows[name]))
        return sum(each[:, 0].nbytes for each in own.values())

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict

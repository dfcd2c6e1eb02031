"""What every generator/critic pair has in common: one training step, with or without Lightning's trainer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from fedcm_lightning.models.critic import Critic
from fedcm_lightning.settings import Objective

Losses = dict[str, Tensor]

COOLING = 20  # rounds after a plateau: weights that stopped at a high learning rate would keep its noise
LIKELIHOOD = Objective(name="likelihood", likelihood=1.0, observational=0.0, interventional=0.0)


@dataclass(frozen=True)
class Schedule:
    """`rounds` of `steps` each, over which the learning rates fall to zero along a cosine."""

    rounds: int
    steps: int
    lr: float
    critic_lr: float = 0.0
    plateau: int | None = None  # the round from which the fall is hurried, since the fit no longer improves

    @property
    def end(self) -> int:
        return self.rounds if self.plateau is None else min(self.rounds, self.plateau + COOLING)

    def decay(self, round_: int) -> float:
        progress = round_ / self.rounds
        if self.plateau is not None and round_ > self.plateau:
            reached = self.plateau / self.rounds
            progress = reached + (1 - reached) * (round_ - self.plateau) / (self.end - self.plateau)
        return 0.5 * (1 + math.cos(math.pi * progress))


class Pair(LightningModule):
    """Generators and the critics that judge them. To Lightning, a round is an epoch with a single batch."""

    objective = LIKELIHOOD
    schedule: Schedule
    sites: int  # of a pair that is averaged

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def losses(self, batch: Any) -> Losses:
        """Per member: what the generators minimise under "generator", and what the critics do under "critic"."""
        raise NotImplementedError

    def start_round(self, round_: int) -> None:
        """Prepare whatever stays fixed during a round."""

    def regularise(self) -> None:
        """Add the penalties' gradients to those of the generators' loss."""

    def critic_parameters(self) -> list[nn.Parameter]:
        return [p for module in self.modules() if isinstance(module, Critic) for p in module.parameters()]

    def generator_parameters(self) -> list[nn.Parameter]:
        critics = set(self.critic_parameters())
        return [p for p in self.parameters() if p not in critics and p.requires_grad]

    def configure_optimizers(self) -> list[Optimizer]:
        """The generators' optimiser, then any critics'. Adam works cell by cell, so members stay apart."""
        fused = next(self.parameters()).device.type in ("cpu", "cuda")
        betas = (0.9 if self.objective.likelihood else 0.5, 0.99)
        optimizers: list[Optimizer] = [Adam(self.generator_parameters(), self.schedule.lr, betas, fused=fused)]
        if critics := self.critic_parameters():
            optimizers.append(Adam(critics, self.schedule.critic_lr, (0.5, 0.99), fused=fused))
        return optimizers

    def local_update(self, batches: Iterable[Any], optimizers: Sequence[Optimizer], round_: int) -> Losses:
        """One round of steps on a site's own batches, or on many sites' at once. Returns the mean of each loss."""
        self.start_round(round_)
        for optimizer, lr in zip(optimizers, (self.schedule.lr, self.schedule.critic_lr), strict=False):
            optimizer.param_groups[0]["lr"] = lr * self.schedule.decay(round_)
        steps = [self.step(batch, optimizers) for batch in batches]
        return {name: torch.stack([losses[name] for losses in steps]).mean() for name in steps[0]}

    def step(self, batch: Any, optimizers: Sequence[Optimizer]) -> Losses:
        """Generators and critics move at once, from one forward pass."""
        losses = self.losses(batch)
        for name, optimizer in zip(("generator", "critic"), optimizers, strict=False):
            optimizer.zero_grad()
            losses[name].sum().backward(inputs=optimizer.param_groups[0]["params"])
        self.regularise()
        for optimizer in optimizers:
            optimizer.step()
        return {name: loss.detach()[:, 0].mean() for name, loss in losses.items()}

    def training_step(self, batch: tuple[int, Iterator[Any]]) -> Losses:
        round_, batches = batch
        return self.local_update(batches, self.trainer.optimizers, round_)


def add_losses(parts: Iterable[Losses]) -> Losses:
    total: Losses = {}
    for part in parts:
        for name, loss in part.items():
            total[name] = total[name] + loss if name in total else loss
    return total

"""A site's proxies, driven one round at a time.

A request says which round is wanted and brings the last average, and that is all a site needs. One that was restarted,
slow or not drawn trains the rounds that it missed on the spot: its unshared proxies depend on nobody else.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedcm_lightning.errors import TrainingError
from fedcm_lightning.federation.aggregate import update_of
from fedcm_lightning.federation.local import LocalTraining
from fedcm_lightning.federation.tuning import choose_strength
from fedcm_lightning.models.proxies import Bank
from fedcm_lightning.randomness import seeded

Stage = Literal["tuning", "proxies"]


class Position(NamedTuple):
    """The start of a round. `chosen` has the strengths that tuning chose for each shared, replicated bank."""

    stage: Stage
    round: int
    chosen: Sequence[Sequence[int]] = ()

    @property
    def order(self) -> tuple[bool, int]:
        return self.stage == "proxies", self.round


class Rounds:
    at: Position
    _optimizers: list[Optimizer]

    def __init__(self, build: Callable[[], LocalTraining]) -> None:
        self._build = build
        self._reset()

    def reach(self, goal: Position, average: Sequence[Tensor] | None) -> None:
        """Stand at `goal`, with the shared proxies at `average`. At the start of a stage, that is the last stage's."""
        if goal.order < self.at.order:
            self._reset()
        if goal.stage != self.at.stage:
            self._catch_up(self.local.proxies.schedule.rounds, None if goal.round else average)
            self._start_fitting(goal.chosen)
        self._catch_up(goal.round, average if goal.round else None)

    def train(self) -> None:
        """One round, seeded as in a simulation."""
        local, (stage, round_, _) = self.local, self.at
        with seeded(local.settings.seed, stage, round_):
            self._batches = list(local.batches(round_))
            self._losses = local.proxies.local_update(self._batches, self._optimizers, round_)
        self.at = self.at._replace(round=round_ + 1)

    def update(self) -> list[tuple[Bank, Tensor]]:
        """All that is averaged, each `(conditionals, 1, ...)`."""
        return [(bank, each) for bank in self.local.proxies.shared_banks for each in update_of(bank, self._optimizers)]

    def second_moments(self) -> list[int]:
        """Where in the `update` they are."""
        own = {state["exp_avg_sq"].data_ptr() for each in self._optimizers for state in each.state.values()}
        return [index for index, (_, each) in enumerate(self.update()) if each.data_ptr() in own]

    def shared_loss(self) -> float:
        """On the round's last batch. The loss that training minimises would tell of the unshared proxies too."""
        pairs = zip(self.local.proxies.active, self._batches[-1], strict=True)
        with seeded(self.local.settings.seed, "shared loss"):
            losses = [bank.losses(batch)["generator"].detach() for bank, batch in pairs if bank.kind.shared]
        return sum(float(each[:, 0].sum()) for each in losses)

    def shared_held_out_losses(self) -> list[tuple[Bank, Tensor]]:
        return [(bank, losses) for bank, losses in self.local.held_out_losses().items() if bank.kind.shared]

    def require_converged(self) -> None:
        if not math.isfinite(self._losses["generator"]):
            raise TrainingError("The loss of this site's proxies diverged. Lower federation.lr.")

    def _reset(self) -> None:
        self.local = self._build()
        if self.local.tunes:
            self.local.start_tuning()
            self._begin("tuning")
        else:
            self._start_fitting(())

    def _start_fitting(self, shared_choices: Sequence[Sequence[int]]) -> None:
        given, losses = iter(shared_choices), self.local.held_out_losses() if self.local.tunes else {}
        self.local.start_fitting(
            {
                bank: torch.tensor(next(given), device=own.device)[:, None]
                if bank.kind.shared
                else choose_strength(own, bank.rows.view(-1, 1))
                for bank, own in losses.items()
            }
        )
        self._begin("proxies")

    def _begin(self, stage: Stage) -> None:
        self.at, self._optimizers = Position(stage, 0), self.local.proxies.configure_optimizers()

    def _catch_up(self, round_: int, average: Sequence[Tensor] | None) -> None:
        while True:
            if average is not None and self.at.round:  # before its first step, Adam has no moments to replace
                for (_, own), given in zip(self.update(), average, strict=True):
                    own.copy_(given)
            if self.at.round >= round_:
                return
            self.train()

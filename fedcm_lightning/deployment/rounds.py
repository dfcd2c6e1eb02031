"""A site's stage, driven one round at a time.

A request says which round is wanted and brings the last aggregate, and that is all a site needs. One that was
restarted, slow or not drawn trains the rounds that it missed on the spot: what it doesn't share depends on nobody else.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import PolicyError, TrainingError
from fedcm_lightning.privacy.training import PrivateProxies
from fedcm_lightning.training.stage import Stage


class Rounds:
    def __init__(self, stage: Stage, settings: Settings) -> None:
        self.stage, self.seed, self.done, self.losses = stage, settings.seed, 0, dict[str, float]()
        stage.pair.hardware = settings.trainer
        self._optimizers = stage.pair.configure_optimizers()

    def train(self, number: int, plateau: int | None, aggregate: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Round `number`, and the update that it gives."""
        self._advance_to(number, self.stage.pair.schedule.rounds - 1, plateau, aggregate, self.update())
        self._step()
        return self.update()

    def end(self, rounds: int, plateau: int | None, weights: Mapping[str, Tensor]) -> None:
        self._advance_to(rounds, self.stage.pair.schedule.rounds, plateau, weights, self.stage.update(()))
        if not all(map(math.isfinite, self.losses.values())):
            raise TrainingError(f'The loss of this site diverged in the stage "{self.stage.name}". Lower its rate.')

    def update(self) -> dict[str, Tensor]:
        return self.stage.update(self._optimizers)

    @torch.no_grad()
    def _advance_to(
        self, goal: int, last: int, plateau: int | None, given: Mapping[str, Tensor], own: Mapping[str, Tensor]
    ) -> None:
        if type(goal) is not int or not self.done <= goal <= last:
            raise PolicyError("the round that was asked for is no part of the study")
        self.stage.pair.schedule = replace(self.stage.pair.schedule, plateau=plateau)
        while goal:
            for name, each in own.items():
                each.copy_(given[name])
            if self.done == goal:
                return
            self._make_up()

    def _make_up(self) -> None:
        """A round that the site missed."""
        self._step()

    @torch.enable_grad()
    def _step(self) -> None:
        batches = self.stage.round(self.done, self.seed).batches
        losses = self.stage.pair.local_update(batches, self._optimizers, self.done)
        self.done, self.losses = self.done + 1, {name: float(each.mean()) for name, each in losses.items()}


class PrivateRounds(Rounds):
    """A site's own terms learn from noisy gradients and shape its later updates, so no round may teach them twice."""

    def __init__(self, stage: Stage, settings: Settings, kept: Callable[[], Mapping[str, Tensor]]) -> None:
        """`kept` gives the terms as the last round that was sent left them."""
        super().__init__(stage, settings)
        assert isinstance(stage.pair, PrivateProxies)
        self.proxies, self.kept = stage.pair, kept

    def _make_up(self) -> None:
        noisy, self.proxies.add_noisy_gradients = self.proxies.add_noisy_gradients, None
        self._step()
        self.proxies.add_noisy_gradients = noisy
        for name, each in self.kept().items():
            self.proxies.site_terms[name].copy_(each)

    def _step(self) -> None:
        super()._step()
        self.losses = {}  # they are of the exact rows

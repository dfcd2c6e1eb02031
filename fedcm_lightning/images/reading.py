"""Training the encoder: what does a picture tell about the columns around it?

An effect through an image is right if its kind holds all that the picture tells about its parents, or all that it
tells about its children. The encoder's scores aim at both, as a propensity score and a prognostic score do.
"""

import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.optim import Optimizer

from fedcm_lightning.images.model import ImageModel, scored
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import spread
from fedcm_lightning.models.pair import Losses, Pair
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.models.variables import Features, Variables

HIDDEN = (16,)
GAIN = 3.0  # the regressions on the other columns have further to go than a convolution's weights
SLACK = 0.02  # of the held-out loss per row: within it, the later weights are the better guess
SHIFT = 1 / 16  # of a side


class Sitting(NamedTuple):
    """Pictures with their rows."""

    pictures: Tensor  # (sites, n, channels, size, size)
    features: Features  # zero where a cell is missing
    seen: dict[str, Tensor]  # (sites, 1, n): whether the row has both a picture and this column


def shifted(pictures: Tensor) -> Tensor:
    """All moved by the same few pixels. Nothing is mirrored: left and right can matter."""
    size = pictures.shape[-1]
    most = math.ceil(SHIFT * size)
    down, across = torch.randint(2 * most + 1, (2,), device="cpu").tolist()
    padded = pad(pictures.flatten(0, 1), [most] * 4, "replicate")
    return padded[..., down : down + size, across : across + size].unflatten(0, pictures.shape[:2])


class Reading(Pair):
    """The encoder adds its scores to a regression of each taught column on its other inputs."""

    least: Tensor

    def __init__(
        self, model: ImageModel, lessons: Sequence[Conditional], variables: Variables, held_out: Sitting
    ) -> None:
        super().__init__()
        self.encoder, self.common, self.held_out = model.encoder, model.wiring.common, held_out
        self.sites = len(held_out.pictures)
        self.regressions = [
            spread(Generator.untrained(each, variables, HIDDEN, (), 1), self.sites, 1) for each in lessons
        ]
        self.learner = nn.ModuleList([self.encoder, *self.regressions])
        self.best = deepcopy(self.learner).requires_grad_(False)
        self.register_buffer("least", torch.full((self.sites,), math.inf))

    def losses(self, batch: Sitting) -> Losses:
        return {"generator": self._row_losses(self.encoder(shifted(batch.pictures)), batch).mean(-1)}

    def local_update(self, batches: Iterable[Sitting], optimizers: Sequence[Optimizer], round_: int) -> Losses:
        return {"held_out": self.review().mean()} | super().local_update(batches, optimizers, round_)

    @torch.no_grad()
    def review(self) -> Tensor:
        """Each site's held-out loss. These weights are kept, unless they have begun to learn the rows by heart."""
        losses = self._row_losses(self.encoder(self.held_out.pictures), self.held_out)
        loss = (self._total(losses) / self._held_out_rows()).flatten()
        self.least.copy_(self.least.minimum(loss))
        good = loss <= self.least + SLACK
        for kept, current in zip(self.best.parameters(), self.learner.parameters(), strict=True):
            kept.copy_(torch.where(good.view(-1, *[1] * (kept.dim() - 1)), current, kept))
        return loss

    def keep_best(self) -> None:
        self.review()
        self.learner.load_state_dict(self.best.state_dict())

    @torch.no_grad()
    def evidence(self) -> Tensor:
        """For each site, in standard errors, how much better held-out rows are predicted with their pictures."""
        scores = self.encoder(self.held_out.pictures)
        usual = (self._total(scores.mT * self._present()) / self._held_out_rows()).mT.expand_as(scores)
        gain = self._row_losses(usual, self.held_out) - self._row_losses(scores, self.held_out)
        return (self._total(gain) / self._total(gain.square()).sqrt().clamp(min=1e-12)).flatten()

    def _row_losses(self, scores: Tensor, batch: Sitting) -> Tensor:
        """`(sites, 1, n)`."""
        parts, total = scores.mT[:, None].split([scored(each.variable.head) for each in self.regressions], 2), []
        for regression, own in zip(self.regressions, parts, strict=True):
            name, head = regression.column, regression.variable.head
            params = GAIN * regression.params(batch.features) + pad(own, (0, 0, 0, head.outputs - own.shape[2]))
            total.append(batch.seen[name] * head.loss(params, GAIN * regression.log_scale, batch.features.codes[name]))
        return torch.stack(total).sum(0)

    def _present(self) -> Tensor:
        return torch.stack([self.held_out.seen[each.column] for each in self.regressions]).amax(0)

    def _held_out_rows(self) -> Tensor:
        return self._total(self._present()).clamp(min=1)

    def _total(self, values: Tensor) -> Tensor:
        """`(sites, width, n)` summed over each site's rows, and over the sites if they share the encoder."""
        sums = values.sum(-1, keepdim=True)
        return sums.sum(0).expand_as(sums) if self.common else sums

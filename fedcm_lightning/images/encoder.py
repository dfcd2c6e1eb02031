"""Training the encoder: what does a picture tell about the columns around it?

An effect through an image is right if its kind holds all that the picture tells about its parents, or all that it
tells about its children. The encoder's scores aim at both, as a propensity score and a prognostic score do.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fedcm_lightning.images.model import ImageModel, scored
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import spread
from fedcm_lightning.models.mechanisms.default import Default
from fedcm_lightning.models.pair import Losses, Pair
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.models.variables import Features, Variables

HIDDEN = (16,)
GAIN = 3.0  # the regressions on the other columns have further to go than a convolution's weights
SLACK = 0.02  # of the held-out loss per row: within it, the later weights are the better guess
UNSCORED = 1e4
SHIFT = 1 / 16  # of a side


class EncoderBatch(NamedTuple):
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


class EncoderTraining(Pair):
    """The encoder adds its scores to a regression of each taught column on its other inputs."""

    member_axes = 1
    held_out: EncoderBatch
    least: Tensor
    latest: Tensor

    def __init__(self, model: ImageModel, taught: Sequence[Conditional], variables: Variables) -> None:
        super().__init__()
        self.encoder = model.encoder
        self.sites = len(model.centres)
        plain = {name: replace(each, mechanism=Default(HIDDEN)) for name, each in variables.items()}  # type: ignore[type-var]
        self.regressions = [spread(Generator.untrained(each, plain, (), 1), self.sites, 1) for each in taught]
        self.learner = nn.ModuleList([self.encoder, *self.regressions])
        self.best = deepcopy(self.learner).requires_grad_(False)
        for name in ("least", "latest"):  # held-out losses
            self.register_buffer(name, torch.full((self.sites,), UNSCORED))
        self.validate = lambda round_: self.review()

    def losses(self, batch: EncoderBatch) -> Losses:
        return {"generator": self._row_losses(self.encoder(shifted(batch.pictures)), batch).mean(-1)}

    def shared_tensors(self) -> dict[str, Tensor]:
        """The averaging pools the held-out losses, and keeps a site that missed rounds in step."""
        return {**dict(self.named_parameters()), "least": self.least, "latest": self.latest}

    @torch.no_grad()
    def review(self) -> Tensor:
        """Each site's held-out loss. These weights are kept, unless the last round began to learn the rows by heart."""
        good = self.latest <= self.least + SLACK
        self.least.copy_(self.least.minimum(self.latest))
        for kept, current in zip(self.best.parameters(), self.learner.parameters(), strict=True):
            kept.copy_(torch.where(good.view(-1, *[1] * (kept.dim() - 1)), current, kept))
        losses = self._row_losses(self.encoder(self.held_out.pictures), self.held_out)
        return self.latest.copy_((losses.sum(-1) / self.present().sum(-1).clamp(min=1))[:, 0]).clone()

    def keep_best(self) -> None:
        self.review()
        self.learner.load_state_dict(self.best.state_dict())

    @torch.no_grad()
    def gains(self) -> Tensor:
        """How much better each held-out row is predicted with its picture than with the usual one, `(sites, n)`."""
        scores, present = self.encoder(self.held_out.pictures), self.present().mT
        usual = ((scores * present).sum(1, keepdim=True) / present.sum(1, keepdim=True).clamp(min=1)).expand_as(scores)
        return (self._row_losses(usual, self.held_out) - self._row_losses(scores, self.held_out))[:, 0]

    def _row_losses(self, scores: Tensor, batch: EncoderBatch) -> Tensor:
        """`(sites, 1, n)`."""
        parts, total = scores.mT[:, None].split([scored(each.variable.head) for each in self.regressions], 2), []
        for regression, own in zip(self.regressions, parts, strict=True):
            name, head = regression.column, regression.variable.head
            params = GAIN * regression.params(batch.features) + pad(own, (0, 0, 0, head.outputs - own.shape[2]))
            total.append(batch.seen[name] * head.loss(params, GAIN * regression.log_scale, batch.features.codes[name]))
        return torch.stack(total).sum(0)

    def present(self) -> Tensor:
        return torch.stack([self.held_out.seen[each.column] for each in self.regressions]).amax(0)

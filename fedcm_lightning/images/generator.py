"""Training the generator, in two steps, as latent diffusion does (Rombach et al., 2022).

First a decoder learns to redraw real pictures from their condition and a short style, against a critic. Then a flow
learns which styles each condition has (Lipman et al., 2023). Styles drawn from a plain normal would blend classes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import Optimizer

from fedcm_lightning.config.settings import Images, Target
from fedcm_lightning.images.model import ImageModel
from fedcm_lightning.images.sitewise import build
from fedcm_lightning.models.pair import Losses, Pair

SMOOTHING = 0.0004  # the weight of the styles' divergence from a normal, which keeps near styles alike
LIKENESS = 0.1  # the weight of the encoder's verdict. Pixel errors alone would drop a small lesion.
JUDGED = 1 / 2  # the share of a batch that the critic and the encoder see
WARM_UP = 1 / 3  # the share of the rounds before they do


class GeneratorBatch(NamedTuple):
    subjects: Tensor  # pictures `(sites, n, channels, size, size)`, or styles `(sites, 1, style, n)`
    condition: Tensor  # (sites, 1, width, n)


def noise_level(residuals: Tensor) -> Tensor:
    """Each site's spread of white noise, from the finest diagonal detail (Donoho and Johnstone, 1994)."""
    detail = residuals.diff(dim=-1).diff(dim=-2)[..., ::2, ::2] / 2
    sizes = detail.abs().flatten(2).sort().values  # `median` has no deterministic kernel in CUDA
    return sizes[..., (sizes.shape[-1] - 1) // 2].mean(1, keepdim=True) / 0.6745


class GeneratorTraining(Pair):
    """The convolutional generator and its critic. The `inverse` finds a real picture's style."""

    member_axes = 1

    def __init__(self, model: ImageModel, settings: Images, adversarial: bool) -> None:
        super().__init__()
        self.sites, self.decoder, self.weight = len(model.centres), model.decoder, settings.critic.weight
        # Methods, so that the model's other networks don't become part of this stage.
        self.decode: Callable[[Tensor, Tensor], Tensor] = model.decode
        self.scores: Callable[[Tensor], Tensor] = model.scores
        self.grainy: Callable[[Tensor], Tensor] = model.grainy
        self.grain, self.judging = model.grain, False

        def reader(key: str, network: Target, outputs: int) -> nn.Module:
            channels, size, _ = model.shape
            return build(
                key, network, self.sites, model.shape, (outputs,), channels=channels, size=size, outputs=outputs
            )

        self.inverse = reader("images.styles.network", settings.styles.network, 2 * model.style)
        self.critic = (
            reader("images.critic.network", settings.critic.network, 1 + model.condition_width)
            if adversarial and self.weight
            else None
        )

    def critic_parameters(self) -> list[nn.Parameter]:
        return [] if self.critic is None else [*self.critic.parameters()]

    def start_round(self, round_: int) -> None:
        self.judging = round_ >= WARM_UP * self.schedule.rounds

    def moving(self, optimizers: Sequence[Optimizer]) -> Sequence[Optimizer]:
        return optimizers if self.judging else optimizers[:1]

    def styles(self, pictures: Tensor) -> Tensor:
        return self.inverse(pictures).chunk(2, -1)[0]

    def losses(self, batch: GeneratorBatch) -> Losses:
        real, condition = batch
        mean, log_sd = self.inverse(real).mT[:, None].chunk(2, 2)
        log_sd = log_sd.clamp(-6, 3) - 1
        redrawn = self.decode(mean + log_sd.exp() * torch.randn_like(mean), condition)
        error = (redrawn - real).square().flatten(1).mean(1, keepdim=True) + 1e-4
        divergence = ((mean.square() + (2 * log_sd).exp() - 1) / 2 - log_sd).sum(2).mean(-1)
        loss = error.log() / 2 + SMOOTHING * divergence  # a normal likelihood, at its best spread
        loss = loss + (self.grain - noise_level(real - redrawn.detach())).square()
        if not self.judging:
            return {"generator": loss}
        judged = max(1, round(JUDGED * real.shape[1]))
        real, fake, condition = real[:, :judged], self.grainy(redrawn[:, :judged]), condition[..., :judged]
        loss = loss + LIKENESS * (2 * (self.scores(fake) - self.scores(real))).square().sum(2).mean(1, keepdim=True)
        if self.critic is None:
            return {"generator": loss}
        return {
            "generator": loss - self.weight * self._verdict(fake, condition).mean(-1),
            "critic": (
                softplus(self._verdict(fake.detach(), condition)) + softplus(-self._verdict(real, condition))
            ).mean(-1),
        }

    def _verdict(self, pictures: Tensor, condition: Tensor) -> Tensor:
        """High where a picture looks real under its condition, `(sites, 1, n)` (Miyato and Koyama, 2018)."""
        assert self.critic is not None
        outputs = self.critic(pictures).mT[:, None]
        return outputs[:, :, 0] + 0.3 * (outputs[:, :, 1:] * condition).sum(2)


class StyleTraining(Pair):
    """The flow from noise to styles, fitted along straight lines."""

    def __init__(self, model: ImageModel) -> None:
        super().__init__()
        self.sites, self.flow = len(model.centres), model.flow
        self.velocity: Callable[[Tensor, Tensor, Tensor], Tensor] = model.velocity

    def losses(self, batch: GeneratorBatch) -> Losses:
        style, condition = batch
        noise, time = torch.randn_like(style), torch.rand_like(style[:, :, :1])
        error = self.velocity(torch.lerp(noise, style, time), time, condition) - (style - noise)
        return {"generator": error.square().mean((2, 3))}

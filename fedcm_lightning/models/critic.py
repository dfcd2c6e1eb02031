"""The Wasserstein critic."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedcm_lightning.models.layers import MLP

PENALTY = 1.0


class Critic(nn.Module):
    """Scores rows of features, `(sites, replicas, width, rows)`, high where they look real (FeDCM, equation 1)."""

    def __init__(self, width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.mlp = MLP(width, hidden, 1)

    def forward(self, rows: Tensor) -> Tensor:
        return self.mlp(rows)[:, :, 0]

    def loss(self, real: Tensor, fake: Tensor, weights: Tensor) -> Tensor:
        """Per member. `weights`, `(sites, replicas, rows)`, sum to one; a fake row counts as much as its real twin.

        The gradient penalty is centred on zero, so that the critic goes flat once the two distributions agree.
        """
        real, fake = torch.broadcast_tensors(real, fake.detach())
        between = torch.lerp(real, fake, torch.rand(real.shape[-1], device=real.device)).requires_grad_()
        (slope,) = torch.autograd.grad(self(between).sum(), between, create_graph=True)
        return (weights * (self(fake) - self(real) + PENALTY * slope.square().sum(2))).sum(-1)

    def fooling_loss(self, fake: Tensor, weights: Tensor) -> Tensor:
        """The generator's loss, per member."""
        return -(weights * self(fake)).sum(-1)

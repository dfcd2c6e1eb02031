"""The Wasserstein critics."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedcm_lightning.models.layers import MLP

PENALTY = 1.0
TABLE_GAIN = 30.0  # a cell has one weight to move its score with, where a perceptron has many
REAL_SHARE = 0.2  # of a table's penalty: more lets generators drop rare levels, and none leaves the scores unbounded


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


class TableCritic(Critic):
    """One score for each cell of a small discrete table: a linear critic of the cell's one-hot code."""

    def __init__(self, cells: int) -> None:
        super().__init__(cells, hidden=())

    def contest(self, real: Tensor, generated: Tensor, weight: float = 1.0) -> dict[str, Tensor]:
        """Both sides' losses per member, as exact expectations. Tables are `(sites, replicas, outcomes, conditions)`.

        `real` holds the shares of the rows, and `generated` the probabilities of the outcomes under each condition.
        Any two cells are one step apart, so the penalised slope is a cell's score less that of the generated cells.
        """
        scores = TABLE_GAIN * self.mlp.weights[0].view(*self.mlp.weights[0].shape[:2], *generated.shape[2:])
        fake = generated * real.sum(2, keepdim=True)
        fixed, fake_mean = fake.detach(), (generated.detach() * scores).sum(2, keepdim=True)
        squared_slope = 2 * torch.lerp(fixed, real, REAL_SHARE) * (scores - fake_mean).square()
        return {
            "generator": -weight * (fake * scores.detach()).sum((2, 3)),
            "critic": ((fixed - real) * scores + PENALTY * squared_slope).sum((2, 3)),
        }

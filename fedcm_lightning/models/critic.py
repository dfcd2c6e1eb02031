"""The Wasserstein critics."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fedcm_lightning.models.layers import MLP, perceptron

PENALTY = 1.0
TABLE_GAIN = 30.0  # a cell has one weight to move its score with, where a perceptron has many
REAL_SHARE = 0.2  # of a table's penalty: more lets generators drop rare levels, and none leaves the scores unbounded


def critic_loss(scores: Tensor, real: bool) -> Tensor:
    return -scores if real else scores


class Game(NamedTuple):
    """What each side pays for a row's score. As it stands, it is Wasserstein's."""

    critic: Callable[[Tensor, bool], Tensor] = critic_loss
    generator: Callable[[Tensor], Tensor] = torch.neg


class Critic(nn.Module):
    """Scores rows of features, `(sites, copies, width, rows)`, high where they look real (FeDCM, equation 1)."""

    game = Game()

    def __init__(self, width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.mlp = MLP(width, hidden, 1)


class CriticBatch(NamedTuple):
    """Real and generated rows before their critic. `weights`, `(sites, copies, rows)`, sum to one over the rows."""

    critic: Critic
    real: Tensor
    fake: Tensor
    weights: Tensor


def adversarial_loss(batches: Sequence[CriticBatch], weight: float = 1.0) -> dict[str, Tensor]:
    """Both sides' losses per member, summed over batches of equally many rows. Their critics run as one perceptron.

    The gradient penalty is centred on zero, so that a critic goes flat once the two distributions agree.
    """
    members, width = (
        batches[0].critic.mlp.weights[0].shape[:2],
        max(each.real.shape[2] for each in batches),
    )

    def joined(tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([each.expand(*members, *each.shape[2:]) for each in tensors])

    def widened(rows: Tensor) -> Tensor:
        return pad(rows, (0, 0, 0, width - rows.shape[2]))

    first, *later = zip(*(each.critic.mlp.weights for each in batches), strict=True)
    layers = [joined(pad(each, (0, width - each.shape[3])) for each in first), *map(joined, later)]
    biases = [*map(joined, zip(*(each.critic.mlp.biases for each in batches), strict=True))]

    def score(rows: Tensor) -> Tensor:
        return perceptron(layers, biases, rows)[:, :, 0]

    real, fake = (
        joined(widened(each.real) for each in batches),
        joined(widened(each.fake) for each in batches),
    )
    between = torch.lerp(real, fake.detach(), torch.rand(real.shape[-1], device=real.device)).requires_grad_()
    (slope,) = torch.autograd.grad(score(between).sum(), between, create_graph=True)
    game = batches[0].critic.game
    by_row = {
        "generator": weight * game.generator(score(fake)),
        "critic": game.critic(score(fake.detach()), False)
        + game.critic(score(real), True)
        + PENALTY * slope.square().sum(2),
    }
    weights = joined(each.weights for each in batches)
    return {side: (weights * loss).sum(-1).view(-1, *members).sum(0) for side, loss in by_row.items()}


class TableCritic(Critic):
    """One score for each cell of a small discrete table: a linear critic of the cell's one-hot code."""

    def __init__(self, cells: int) -> None:
        super().__init__(cells, hidden=())

    def adversarial_loss(self, real: Tensor, generated: Tensor, weight: float = 1.0) -> dict[str, Tensor]:
        """Both sides' losses per member, as exact expectations. Tables are `(sites, copies, outcomes, conditions)`.

        `real` holds the shares of the rows, and `generated` the probabilities of the outcomes under each condition.
        Any two cells are one step apart, so the penalised slope is a cell's score less that of the generated cells.
        """
        scores = TABLE_GAIN * self.mlp.weights[0].view(*self.mlp.weights[0].shape[:2], *generated.shape[2:])
        fake = generated * real.sum(2, keepdim=True)
        fixed, fake_mean = fake.detach(), (generated.detach() * scores).sum(2, keepdim=True)
        squared_slope = 2 * torch.lerp(fixed, real, REAL_SHARE) * (scores - fake_mean).square()
        paid = fixed * self.game.critic(scores, False) + real * self.game.critic(scores, True)
        return {
            "generator": weight * (fake * self.game.generator(scores.detach())).sum((2, 3)),
            "critic": (paid + PENALTY * squared_slope).sum((2, 3)),
        }

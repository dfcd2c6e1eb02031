"""Computing in pieces, or many critics at once, changes no loss and no gradient."""

import pytest
import torch

from fedcm_lightning.models import pieces
from fedcm_lightning.models.critic import PENALTY, Critic, CriticBatch, adversarial_loss
from fedcm_lightning.models.layers import map_members, spread
from fedcm_lightning.models.mechanisms.default import WideAndDeep


def members(module, sites, copies):
    return map_members(spread(module, sites, copies), lambda p: torch.randn_like(p) / 2)


def gradients(loss, parameters):
    return torch.autograd.grad(loss.sum(), list(parameters), retain_graph=True, materialize_grads=True)


def test_pieces_give_the_whole_banks_loss_and_gradient(monkeypatch):
    torch.manual_seed(0)
    network, x, upstream = members(WideAndDeep(3, [4], 2), 7, 2), torch.randn(7, 1, 3, 5), torch.rand(7, 2)
    for parameter in network.mlp.parameters():
        parameter.detach()[:3] = 0  # one piece has switched its perceptron off, and another only in part
    parts = []

    def loss_of(each, part):
        parts.append(part)
        return each(x[part]).square().mean((2, 3))

    monkeypatch.setattr(pieces, "CACHED", 2 * 2 * 4 * 5)
    found, whole = pieces.in_pieces(loss_of, network, rows=5), loss_of(network, slice(None))
    assert len(parts) == 4 + 1
    torch.testing.assert_close(found, whole)
    torch.testing.assert_close(*(gradients(each * upstream, network.parameters()) for each in (found, whole)))


@pytest.mark.parametrize("side", ["generator", "critic"])
def test_critics_of_different_widths_batched_equal_each_alone(side):
    torch.manual_seed(0)
    batches = [
        CriticBatch(members(Critic(width, [6, 6]), 3, 2), *torch.randn(2, 3, 1, width, 8), torch.rand(3, 2, 8))
        for width in (2, 5)
    ]
    torch.manual_seed(1)
    share, expected = torch.rand(8), 0
    for critic, real, fake, weights in batches:
        between = torch.lerp(real, fake, share).expand(3, 2, -1, -1).requires_grad_()
        (slope,) = torch.autograd.grad(critic.mlp(between).sum(), between, create_graph=True)
        gap = critic.mlp(fake) - critic.mlp(real) + PENALTY * slope.square().sum(2, keepdim=True)
        expected = expected + (weights * (gap if side == "critic" else -0.5 * critic.mlp(fake))[:, :, 0]).sum(-1)
    torch.manual_seed(1)
    found, parameters = (
        adversarial_loss(batches, 0.5)[side],
        [p for each in batches for p in each.critic.parameters()],
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(found, parameters), gradients(expected, parameters))

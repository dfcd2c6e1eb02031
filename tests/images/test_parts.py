"""The pieces that image training is made of."""

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans

from fedcm_lightning.config.settings import Target
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.images.kinds import Moments, find_centres, moments, nearest
from fedcm_lightning.images.networks import ConvDecoder, ConvEncoder
from fedcm_lightning.images.sitewise import SiteWise, build
from fedcm_lightning.training.images import pace


class Normed(torch.nn.Sequential):
    def __init__(self, outputs):
        super().__init__(torch.nn.Linear(3, outputs), torch.nn.BatchNorm1d(outputs))


class Branching(torch.nn.Linear):
    def __init__(self, outputs):
        super().__init__(3, outputs)

    def forward(self, x):
        return super().forward(x) * (1 if x.sum() > 0 else 0)


def centres_of(scores, present, kinds):
    def total(centres):
        return Moments(*(each.sum(0) for each in moments(scores, present, centres)))

    return find_centres(total, scores.shape[-1], kinds)


def test_kinds_from_the_sites_sums_are_as_tight_as_pooled_k_means():
    torch.manual_seed(0)
    scores = torch.randn(3, 400, 2) * torch.tensor([2.0, 0.5]) + torch.randn(3, 1, 2)
    present = torch.arange(400) < torch.tensor([[400], [250], [30]])
    centres = centres_of(scores.masked_fill(~present[..., None], 99.0), present, 12)
    pooled = scores[present]
    spread = (pooled - centres[nearest(pooled, centres)]).square().sum()
    assert spread < 1.1 * KMeans(12, n_init=3, random_state=0).fit(pooled.numpy()).inertia_
    assert np.corrcoef(centres[:, 0], np.arange(12))[0, 1] > 0.9


@pytest.mark.parametrize("rows", [[500], [100, 100, 100], [900, 50, 50, 0]])
def test_the_pace_makes_up_for_the_noise_that_averaging_removes(rows):
    rows = torch.tensor(rows).float()
    averaged = torch.randn(20_000, len(rows), generator=torch.Generator().manual_seed(0)) @ (rows / rows.sum())
    assert pace(rows, 1.0) * averaged.std() == pytest.approx(1, abs=0.02)


def test_fewer_distinct_pictures_than_kinds():
    scores = torch.tensor([0.0, 0, 1, 1, 5]).view(1, 5, 1)
    centres = centres_of(scores, torch.ones(1, 5), 8)
    assert torch.allclose(centres[nearest(scores, centres)], scores)


def test_each_site_runs_its_own_weights_on_its_own_rows():
    torch.manual_seed(0)
    network, x = SiteWise(torch.nn.Linear(3, 2), 4), torch.randn(4, 5, 3)
    weight, bias = network.module.weight, network.module.bias
    torch.nn.init.normal_(weight)
    assert torch.allclose(network(x), x @ weight.mT + bias[:, None], atol=1e-6)
    network(x)[1].sum().backward()
    assert weight.grad.flatten(1).any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("make", "takes"),
    [(lambda: ConvEncoder(3, 16, 2, 4, True, True), (3, 16, 16)), (lambda: ConvDecoder(5, 1, 16, 4), (5,))],
)
def test_batched_convolutions_give_each_sites_own_outputs_and_gradients(make, takes):
    torch.manual_seed(0)
    alone, together, x = [make() for _ in range(3)], SiteWise(make(), 3), torch.randn(3, 4, *takes)
    together.module.load_state_dict(torch.func.stack_module_state(alone)[0])
    expected = torch.stack([network(rows) for network, rows in zip(alone, x, strict=True)])
    torch.testing.assert_close(found := together(x), expected)
    (found.square().sum() + expected.square().sum()).backward()
    for joint, *own in zip(together.parameters(), *(each.parameters() for each in alone), strict=True):
        torch.testing.assert_close(joint.grad, torch.stack([each.grad for each in own]), atol=1e-4, rtol=1e-4)


def test_a_network_that_branches_on_values_still_runs():
    network = build("images.encoder.network", Target(_target_=f"{__name__}:Branching"), 2, (3,), (2,), outputs=2)
    assert network(torch.stack([torch.ones(1, 3), -torch.ones(1, 3)])).any(-1).tolist() == [[True], [False]]


@pytest.mark.parametrize("size", [8, 9, 24, 28, 33, 100])
def test_the_default_networks_take_any_size(size):
    pictures = ConvDecoder(5, 3, size, width=4)(torch.zeros(2, 5))
    assert pictures.shape == (2, 3, size, size)
    assert all(ConvEncoder(3, size, 7, 4, pooled, True)(pictures).shape == (2, 7) for pooled in (True, False))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"_target_": "builtins.print"}, "no torch Module"),
        ({"_target_": "nowhere.Net"}, "must be importable"),
        ({"_target_": "torch.nn.Identity"}, r"into \(2,\), not \(3,\)"),
        ({"_target_": f"{__name__}:Normed"}, "batch norm"),
    ],
)
def test_an_unusable_network_is_refused(network, message):
    with pytest.raises(ConfigError, match=message):
        build("images.encoder.network", Target(**network), 2, (3,), (2,), outputs=2)

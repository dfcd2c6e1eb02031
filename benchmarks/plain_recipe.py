"""FeDCM's algorithms 1 and 2 on the front door, written plainly: WGAN-GP alone, and one site after another.

The paper states no architecture. These are the usual choices: perceptrons that are fed noise, straight-through Gumbel
samples, five critic steps for each of the generators', and a gradient penalty of 10 (Gulrajani et al., 2017).
"""

from collections.abc import Callable, Sequence
from copy import deepcopy

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import gumbel_softmax, one_hot

NOISE, HIDDEN, BATCH, CRITIC_STEPS, PENALTY, LOCAL_STEPS = 8, 64, 256, 5, 10.0, 10

Rows = Callable[[], Tensor]


def perceptron(inputs: int, outputs: int) -> nn.Module:
    hidden = (nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU())
    return nn.Sequential(*hidden, nn.Linear(HIDDEN, outputs))


def draw(generator: nn.Module, *inputs: Tensor) -> Tensor:
    return gumbel_softmax(generator(torch.cat([*inputs, torch.randn(len(inputs[0]), NOISE)], 1)), hard=True)


class Contest:
    """Generators against one critic for each pair of real and generated rows."""

    def __init__(self, generators: Sequence[nn.Module], games: Sequence[tuple[Rows, Rows]], lr: float) -> None:
        self.games, self.critics = games, nn.ModuleList(perceptron(real().shape[1], 1) for real, _ in games)
        self.generators = torch.optim.Adam(nn.ModuleList(generators).parameters(), lr, (0.5, 0.9))
        self.judges = torch.optim.Adam(self.critics.parameters(), lr, (0.5, 0.9))

    def step(self) -> None:
        for _ in range(CRITIC_STEPS):
            self.judges.zero_grad()
            for critic, (real_rows, fake_rows) in zip(self.critics, self.games, strict=True):
                with torch.no_grad():
                    real, fake = real_rows(), fake_rows()
                between = torch.lerp(real, fake, torch.rand(BATCH, 1)).requires_grad_()
                (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
                (critic(fake) - critic(real) + PENALTY * (slope.norm(dim=1, keepdim=True) - 1) ** 2).mean().backward()
            self.judges.step()
        self.generators.zero_grad()
        for critic, (_, fake_rows) in zip(self.critics, self.games, strict=True):
            (-critic(fake_rows()).mean()).backward()
        self.generators.step()


class Site:
    def __init__(self, table: pd.DataFrame, levels: int, proxy: nn.Module, lr: float) -> None:
        widths = {"Z": 2, "X": levels, "Y": 2}
        columns = (one_hot(torch.tensor(table[name].to_numpy()), width) for name, width in widths.items())
        self.rows, self.levels, self.proxy = torch.cat([*columns], 1).float(), levels, proxy
        self.z, self.x = perceptron(2 * NOISE, 2), perceptron(2 + NOISE, levels)
        self.y = perceptron(levels + 2 * NOISE, 2)
        fitted = (lambda: self.batch()[:, :-2], lambda: self.mediated(proxy, self.batch()[:, :2]))
        intervened = (lambda: self.mediated(proxy, self.uniform()), lambda: self.mediated(self.x, self.uniform()))
        self.federated = Contest([proxy], [fitted], lr)
        self.local = Contest([self.z, self.x, self.y], [(self.batch, self.sample), intervened], lr)

    def batch(self) -> Tensor:
        return self.rows[torch.randint(len(self.rows), (BATCH,))]

    @staticmethod
    def uniform() -> Tensor:
        return one_hot(torch.arange(BATCH) % 2).float()

    @staticmethod
    def mediated(generator: nn.Module, z: Tensor) -> Tensor:
        return torch.cat([z, draw(generator, z)], 1)

    def sample(self, rows: int = BATCH) -> Tensor:
        latent = torch.randn(rows, NOISE)
        x = draw(self.x, z := draw(self.z, latent))
        return torch.cat([z, x, draw(self.y, x, latent)], 1)

    @torch.no_grad()
    def table(self, rows: int) -> pd.DataFrame:
        parts = self.sample(rows).split([2, self.levels, 2], 1)
        return pd.DataFrame(np.stack([part.argmax(1) for part in parts], 1), columns=[*"ZXY"])


class PlainFederation:
    """Sites of equal size, which share the mechanism of X."""

    def __init__(self, tables: Sequence[pd.DataFrame], levels: int, lr: float) -> None:
        proxy = perceptron(2 + NOISE, levels)
        self.sites = [Site(table, levels, deepcopy(proxy), lr) for table in tables]

    def run_round(self) -> None:
        for site in self.sites:
            for _ in range(LOCAL_STEPS):
                site.federated.step()
                site.local.step()
        states = [site.proxy.state_dict() for site in self.sites]
        average = {key: torch.stack([state[key] for state in states]).mean(0) for key in states[0]}
        for site in self.sites:
            site.proxy.load_state_dict(average)

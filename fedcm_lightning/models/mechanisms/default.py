"""The default mechanism: a regression, and a perceptron for what that misses."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcm_lightning.models import prior
from fedcm_lightning.models.heads import Head
from fedcm_lightning.models.layers import MLP, Evidence, Network, Penalty, apply_weight, zeros
from fedcm_lightning.models.mechanism import Mechanism
from fedcm_lightning.settings import Model


@dataclass(frozen=True)
class Default(Mechanism):
    name = "default"
    pads = True

    hidden: tuple[int, ...]

    @classmethod
    def of(cls, column: str, settings: Model) -> "Default":
        return cls(tuple(settings.hidden))

    def network(self, inputs: int, outputs: int, confounded: bool = False) -> Network:
        return WideAndDeep(inputs, self.hidden, outputs, gated=not confounded)


class WideAndDeep(Network):
    """A linear path, the same again gated by the first input, and a perceptron, summed.

    The first input is the one most like a treatment, so the two linear paths fit one regression per arm. Small tables
    are carried by those; the perceptron adds what the rows can support.
    """

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, gated: bool = True) -> None:
        super().__init__(outputs)
        self.linear = zeros(outputs, inputs)
        self.gated = zeros(outputs, inputs if gated else 0)
        self.mlp = MLP(inputs, hidden, outputs)
        self.deep, self.widest = True, max(*hidden, outputs)

    def unbiased(self, x: Tensor) -> Tensor:
        out = apply_weight(self.linear, x)
        if self.gated.shape[-1]:
            out = out + apply_weight(self.gated, x * x[:, :, :1])
        return out + self.mlp(x) if self.deep else out

    def penalties(self, head: Head, evidence: Evidence) -> list[Penalty]:
        return [
            *prior.on_slopes(self.linear, self.gated, self.log_scale, head, evidence),
            *prior.on_perceptron(list(self.mlp.weights), self.log_scale, head, evidence),
        ]

    @torch.no_grad()
    def keep_flexible(self, members: Tensor) -> None:
        for parameter in self.mlp.parameters():
            parameter.mul_(members)

    def rest_if_unused(self) -> None:
        self.deep = bool(self.mlp.weights[-1].any())
        self.mlp.requires_grad_(self.deep)

    @torch.no_grad()
    def ignore_padding(self, real: Tensor) -> None:
        self.mlp.weights[0].mul_(real)

    def drop_padding(self, inputs: int) -> None:
        for weight in (self.linear, self.gated, self.mlp.weights[0]):
            weight.data = weight.data[..., :inputs]

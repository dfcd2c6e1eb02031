"""The default mechanism: a regression with curves, and a perceptron for what that misses."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fedcm_lightning.config.settings import Model
from fedcm_lightning.models import prior
from fedcm_lightning.models.heads import Head
from fedcm_lightning.models.layers import MLP, Evidence, Network, Penalty, apply_weight, later_layers, zeros
from fedcm_lightning.models.lookups import Lookups
from fedcm_lightning.models.mechanism import Mechanism

FAN_IN = 32


@dataclass(frozen=True)
class Default(Mechanism):
    name = "default"
    pads = looks_up = grows = True

    hidden: tuple[int, ...]
    bends: int = 0

    @classmethod
    def of(cls, column: str, settings: Model) -> "Default":
        return cls(tuple(settings.hidden), settings.bends)

    def network(self, inputs: int, outputs: int, confounded: bool = False) -> Network:
        return WideAndDeep(inputs, self.hidden, outputs, gated=not confounded, bends=self.bends)

    def is_tuned(self, saturated: bool) -> bool:
        return not saturated


class WideAndDeep(Network):
    """A linear path, the same again gated by the first input, and a perceptron, summed.

    The first input is the one most like a treatment, so the two linear paths fit one regression per arm. Small tables
    are carried by those; curves in single inputs and the perceptron add what the rows can support.
    """

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, gated: bool = True, bends: int = 0) -> None:
        super().__init__(outputs)
        self.linear = zeros(outputs, inputs)
        self.gated = zeros(outputs, inputs if gated else 0)
        self.curves: nn.Parameter | None = None  # (sites, copies, plain and gated leads, numeric inputs * terms)
        self.mlp = MLP(inputs, hidden, outputs)
        self.gains = layer_gains(hidden)
        for weight, gain in zip(self.mlp.weights, self.gains, strict=True):
            weight.data /= gain
        self.deep, self.widest, self.bends = True, max(*hidden, outputs), bends

    def add_curves(self, inputs: int, leads: int) -> None:
        if inputs and leads and self.bends:
            self.curves, self.terms = zeros(2 * leads, inputs * self.bends), self.bends

    def unbiased(self, x: Tensor) -> Tensor:
        x, cosines = x.tensor_split([self.linear.shape[-1]], 2)
        return self._summed(apply_weight(self._first_weights(), x), x[:, :, :1], cosines)

    def looked_up(self, x: Lookups) -> Tensor:
        return self._summed(x.product(self._first_weights()), x.lines[:, :, :1], x.lines[:, :, x.columns.shape[-1] :])

    def _first_weights(self) -> Tensor:
        """All that read the inputs, for one product."""
        gated = [self.gated] * bool(self.gated.shape[-1])
        return torch.cat([self.linear, *gated, *[self.mlp.weights[0]] * self.deep], 2)

    def _summed(self, first: Tensor, gate: Tensor, cosines: Tensor) -> Tensor:
        outputs = self.linear.shape[2]
        widths = [outputs, *[outputs] * bool(self.gated.shape[-1]), *[self.mlp.weights[0].shape[2]] * self.deep]
        out, *rest = first.split(widths, 2)
        if self.gated.shape[-1]:
            out = out.addcmul(gate, rest[0])
        if self.curves is not None:
            plain, gated = apply_weight(self.curves, cosines).chunk(2, 2)
            bends = plain.addcmul(gate, gated)
            out = out + (bends if bends.shape[2] == outputs else pad(bends, (0, 0, 0, outputs - bends.shape[2])))
        if not self.deep:
            return out
        weights = [each if gain == 1 else gain * each for each, gain in zip(self.mlp.weights, self.gains, strict=True)]
        return out + later_layers(weights[1:], list(self.mlp.biases), rest[-1])

    def penalties(self, head: Head, evidence: Evidence) -> list[Penalty]:
        found = prior.on_slopes(self.linear, self.gated, self.log_scale, head, evidence)
        if self.deep:
            found += prior.on_perceptron(list(self.mlp.weights), self.gains, self.log_scale, head, evidence)
        if self.curves is not None:
            found.append(prior.on_curves(self.curves, self.terms, self.log_scale, head, evidence))
        return found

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

    def drop_padding(self, inputs: int, curves: int) -> None:
        for weight in (self.linear, self.gated, self.mlp.weights[0]):
            weight.data = weight.data[..., :inputs]
        if self.grown is not None:
            self.grown.by_label.data = self.grown.by_label.data[..., :inputs]
        if self.curves is not None and curves:
            self.curves.data = self.curves.data[..., : curves * self.terms]
        else:
            self.curves, self.terms = None, 0


def layer_gains(hidden: Sequence[int]) -> list[float]:
    """Adam moves each weight alike, so a layer that reads more units is scaled down to move its output no faster."""
    return [1.0, *(min(1.0, FAN_IN / width) for width in hidden)]

"""The user's own `torch.nn.Module` as a column's network. It knows nothing of sites or copies: `vmap` adds those."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.modules.batchnorm import _BatchNorm

from fedcm_lightning.config.classes import resolve
from fedcm_lightning.config.settings import Model
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.models import prior
from fedcm_lightning.models.heads import Head
from fedcm_lightning.models.layers import Evidence, Network, Penalty
from fedcm_lightning.models.mechanism import Mechanism

FAN_IN = 16  # a layer that reads more moves more slowly, so that one learning rate suits any width


@dataclass(frozen=True)
class Custom(Mechanism):
    column: str
    target: str | None
    arguments: str  # as JSON, which can be hashed

    @classmethod
    def of(cls, column: str, settings: Model) -> "Custom":
        stated = (settings.networks or {})[column]
        return cls(column, stated.target, json.dumps(stated.arguments))

    def network(self, inputs: int, outputs: int, confounded: bool = False) -> Network:
        key = f"model.networks.{self.column}"
        kind, blank = resolve(key, self.target, nn.Module), torch.zeros(1, 1, inputs, 3)
        try:
            module = kind(inputs=inputs, outputs=outputs, **json.loads(self.arguments))
            if any(isinstance(each, _BatchNorm) for each in module.modules()):
                raise ValueError("it has a batch norm, which makes a row depend on the others. Use a LayerNorm")
            if (found := tuple(module(blank[0, 0].T).shape)) != (3, outputs):
                raise ValueError(f"it must turn (3, {inputs}) into (3, {outputs}), not {found}")
            (network := Stacked(module, outputs))(blank)
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"{key} can't use {self.target}: {error}. It is built with the arguments inputs and outputs, maps "
                "(rows, inputs) to (rows, outputs), and must work under torch.vmap."
            ) from error
        return network


class Stacked(Network):
    """Holds the module's weights with member axes. Its buffers and frozen weights are stored too, and never move."""

    def __init__(self, module: nn.Module, outputs: int) -> None:
        super().__init__(outputs)
        tensors = dict([*module.named_parameters(), *module.named_buffers()])
        learned = {name: each for name, each in tensors.items() if each.requires_grad}
        fixed = {name: each for name, each in tensors.items() if name not in learned}
        self.names = [*learned, *fixed]
        self.gains = [min(1.0, FAN_IN / each[0].numel()) if each.dim() > 1 else 1.0 for each in learned.values()]
        self.weights = nn.ParameterList(
            (each.detach() / gain)[None, None] for each, gain in zip(learned.values(), self.gains, strict=True)
        )
        self.fixed = nn.ParameterList(each.detach().float()[None, None] for each in fixed.values())
        self.types = [each.dtype for each in fixed.values()]
        self.module = (module,)  # in a tuple, so that its own weights are none of ours

    def unbiased(self, x: Tensor) -> Tensor:
        (module,), members = self.module, np.broadcast_shapes(self.bias.shape[:2], x.shape[:2])
        module.train(self.training and torch.is_grad_enabled())
        weights = [
            *(gain * each for each, gain in zip(self.weights, self.gains, strict=True)),
            *(each.detach().to(kind) for each, kind in zip(self.fixed, self.types, strict=True)),
        ]

        def one(rows: Tensor, *own: Tensor) -> Tensor:
            return functional_call(module, dict(zip(self.names, own, strict=True)), (rows,))

        flat = (each.expand(*members, *each.shape[2:]).flatten(0, 1) for each in (x.mT, *weights))
        return vmap(one, randomness="same")(*flat).unflatten(0, members).mT

    def penalties(self, head: Head, evidence: Evidence) -> list[Penalty]:
        decay = prior.decay(self.log_scale, head, evidence) / evidence.rows
        return [
            Penalty(each, gain**2 * decay.view(*decay.shape[:2], *[1] * (each.dim() - 2)), each)
            for each, gain in zip(self.weights, self.gains, strict=True)
            if each.dim() > 3
        ]

"""Networks whose weights have the member axes `(sites, replicas)`, and the operations on those axes."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

M = TypeVar("M", bound=nn.Module)


def apply_weight(weight: Tensor, x: Tensor) -> Tensor:
    """`weight @ x` for `(sites, replicas, out, in)` and `(sites, replicas, in, rows)`."""
    if x.shape[1] == 1:  # replicas that share their input share one matrix product
        return (weight.flatten(1, 2) @ x[:, 0]).unflatten(1, weight.shape[1:3])
    return weight @ x


def perceptron(weights: Sequence[Tensor], biases: Sequence[Tensor], x: Tensor) -> Tensor:
    for weight, bias in zip(weights, biases, strict=False):
        x = silu(apply_weight(weight, x) + bias)
    return apply_weight(weights[-1], x)


def zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(1, 1, *shape))


class MLP(nn.Module):
    """A perceptron without an output bias. With all weights at zero it gets no gradient, and so stays switched off."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, output_gain: float = 0.1) -> None:
        super().__init__()
        shapes = pairwise([inputs, *hidden, outputs])
        weights = [torch.randn(1, 1, after, before) / before**0.5 for before, after in shapes]
        weights[-1] *= output_gain
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(0.5 * torch.randn(1, 1, width, 1) for width in hidden)

    def forward(self, x: Tensor) -> Tensor:
        return perceptron(list(self.weights), list(self.biases), x)


class Network(nn.Module):
    """A linear path, the same again gated by the first input, and a perceptron, summed.

    The first input is the one most like a treatment, so the two linear paths fit one regression per arm. Small tables
    are carried by those; the perceptron adds what the rows can support.
    """

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, gated: bool = True) -> None:
        super().__init__()
        self.linear = zeros(outputs, inputs)
        self.gated = zeros(outputs, inputs if gated else 0)
        self.bias = zeros(outputs, 1)
        self.log_scale = zeros(1, 1)  # the residual spread of a numeric variable, whatever its inputs
        self.mlp = MLP(inputs, hidden, outputs)
        self.deep = True

    def forward(self, x: Tensor) -> Tensor:
        """`(sites, replicas, inputs, rows)` to `(sites, replicas, outputs, rows)`."""
        out = apply_weight(self.linear, x) + self.bias
        if self.gated.shape[-1]:
            out = out + apply_weight(self.gated, x * x[:, :, :1])
        return out + self.mlp(x) if self.deep else out

    def rest_if_unused(self) -> None:
        """Stop computing a perceptron that every member has switched off."""
        self.deep = bool(self.mlp.weights[-1].any())
        self.mlp.requires_grad_(self.deep)

    def drop_padding(self, inputs: int) -> None:
        """Forget the weights of the zeros that follow the first `inputs`."""
        for weight in (self.linear, self.gated, self.mlp.weights[0]):
            weight.data = weight.data[..., :inputs]


def view_members(module: M, view: Callable[[Tensor], Tensor]) -> M:
    """A twin of `module` whose parameters are `view` of its own. Slices go on following the original."""
    twins = {id(p): nn.Parameter(view(p.detach()), p.requires_grad) for p in module.parameters()}
    return deepcopy(module, memo=twins)


def map_members(module: M, change: Callable[[Tensor], Tensor] = lambda p: p) -> M:
    """A copy of `module` with `change` applied to each of its parameters."""
    return view_members(module, lambda p: change(p).clone(memory_format=torch.contiguous_format))


def spread(module: M, sites: int, replicas: int) -> M:
    """A copy whose single site or replica is repeated."""
    return map_members(module, lambda p: p.expand(sites, replicas, *p.shape[2:]))


def join_members(modules: Sequence[M], axis: int) -> M:
    """Modules of one shape, side by side along the site axis (0) or the replica axis (1)."""
    columns = zip(*(module.parameters() for module in modules), strict=True)
    return deepcopy(modules[0], memo={id(each[0]): nn.Parameter(torch.cat(each, axis).detach()) for each in columns})


def pick_replicas(module: M, replica: Tensor) -> M:
    """A copy that holds, for each entry of the site axis, its own `replica` alone."""
    everyone = torch.arange(len(replica), device=replica.device)
    return map_members(module, lambda p: p[everyone, replica].unsqueeze(1))


def set_main_replica(module: M, main: M) -> None:
    for every, own in zip(module.parameters(), main.parameters(), strict=True):
        every.detach()[:, :1] = own.detach()


def main_replica(module: M) -> M:
    """A copy that holds replica 0 alone: the one that is fitted to the rows as they are."""
    return map_members(module, lambda p: p[:, :1])


def one_site(module: M, site: int) -> M:
    return view_members(module, lambda p: p[site : site + 1])


def concatenate(tensors: Iterable[Tensor]) -> Tensor:
    """Join along the width axis, broadcasting the others."""
    parts = list(tensors)
    *members, rows = torch.broadcast_shapes(*((*part.shape[:2], part.shape[-1]) for part in parts))
    return torch.cat([part.expand(*members, -1, rows) for part in parts], -2)

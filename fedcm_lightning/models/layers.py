"""Networks whose weights have the member axes `(sites, copies)`, and the operations on those axes."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from fedcm_lightning.models.lookups import Lookups
from fedcm_lightning.models.terms import TermPath

if TYPE_CHECKING:
    from fedcm_lightning.models.heads import Head

M = TypeVar("M", bound=nn.Module)


def apply_weight(weight: Tensor, x: Tensor) -> Tensor:
    """`weight @ x` for `(sites, copies, out, in)` and `(sites, copies, in, rows)`."""
    if x.shape[1] == 1:  # copies that share their input share one matrix product
        return (weight.flatten(1, 2) @ x.squeeze(1)).unflatten(1, weight.shape[1:3])
    return weight @ x


def later_layers(weights: Sequence[Tensor], biases: Sequence[Tensor], first: Tensor) -> Tensor:
    """The rest of a perceptron, from the product of its `first` layer."""
    for weight, bias in zip(weights, biases, strict=True):
        first = apply_weight(weight, silu(first + bias, inplace=not torch.is_grad_enabled()))
    return first


def perceptron(weights: Sequence[Tensor], biases: Sequence[Tensor], x: Tensor) -> Tensor:
    return later_layers(weights[1:], biases, apply_weight(weights[0], x))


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


class Penalty(NamedTuple):
    """A prior that adds `precision * source` to the gradient of `parameter`."""

    parameter: Tensor
    precision: Tensor
    source: Tensor


class Evidence(NamedTuple):
    """What a prior may adapt to. Each leads with the site axis."""

    roles: Tensor  # (sites, 1, inputs, roles), one-hot and zero on padding
    variances: Tensor  # (sites, 1, 1, inputs), of the inputs
    rows: Tensor  # (sites, 1, 1, 1), behind each member
    strength: Tensor  # (sites, copies, 1, 1), of the weight decay that tuning chooses


class Network(nn.Module):
    """From a column's inputs, `(sites, copies, inputs, rows)`, to its head's parameters, `(..., outputs, rows)`."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.bias: Tensor = zeros(outputs, 1)
        self.log_scale = zeros(1, 1)  # the residual spread of a numeric variable, whatever its inputs
        self.site_term: nn.Parameter | None = None  # a second bias, which is never averaged
        self.grown: TermPath | None = None
        self.widest = outputs  # of its activations, as far as it knows
        self.terms = 0  # the cosines of each numeric input, which it reads after all the inputs

    def forward(self, x: Tensor | Lookups) -> Tensor:
        out = self.looked_up(x) if isinstance(x, Lookups) else self.unbiased(x)
        if self.grown is not None:
            grown = self.grown(x)
            first, rest = out.tensor_split([grown.shape[2]], 2)
            out = concatenate([grown.addcmul(self.grown.gain.detach(), first), rest])
        return out.float() + (self.bias if self.site_term is None else self.bias + self.site_term)

    def add_curves(self, inputs: int, leads: int) -> None:
        """Give the first `leads` outputs a curve in each of so many numeric inputs, if this network has curves."""

    @torch.no_grad()
    def absorb_site_term(self) -> None:
        if self.site_term is not None:
            self.bias += self.site_term
            self.site_term = None

    def unbiased(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def looked_up(self, x: Lookups) -> Tensor:
        """As `unbiased`, for a mechanism that `looks_up`."""
        raise NotImplementedError

    def penalties(self, head: "Head", evidence: Evidence) -> list[Penalty]:
        """The prior, per row. It is worked out once a round."""
        return []

    def keep_flexible(self, members: Tensor) -> None:
        """Tuning's plainest candidate: switch off what can be spared, but in `members`, `(..., copies, 1, 1)`."""

    def rest_if_unused(self) -> None:
        """Stop computing what every member has switched off."""

    def ignore_padding(self, real: Tensor) -> None:
        """Start without weight on the zeros that follow the `real` inputs, `(sites, 1, 1, inputs)`."""

    def drop_padding(self, inputs: int, curves: int) -> None:
        """Forget the weights of the zeros that follow the first `inputs` and `curves`."""


def _twin(item: Any, twins: dict[int, Any]) -> Any:
    """As `deepcopy` with the memo `twins`, which spends most of its time on each module's empty tables of hooks."""
    if isinstance(item, nn.Module) and id(item) not in twins:
        twins[id(item)] = twin = object.__new__(type(item))
        vars(twin).update(_twin(vars(item), twins))
    elif type(item) in (dict, OrderedDict, set) and not item:
        return item.copy()
    elif type(item) is dict:
        return {key: _twin(each, twins) for key, each in item.items()}
    elif type(item) is list:
        return [_twin(each, twins) for each in item]
    return deepcopy(item, twins)


def view_members(module: M, view: Callable[[Tensor], Tensor]) -> M:
    """A twin of `module` whose parameters are `view` of its own. Slices go on following the original."""
    return _twin(module, {id(p): nn.Parameter(view(p.detach()), p.requires_grad) for p in module.parameters()})


def map_members(module: M, change: Callable[[Tensor], Tensor] = lambda p: p) -> M:
    """A copy of `module` with `change` applied to each of its parameters."""
    return view_members(module, lambda p: change(p).clone(memory_format=torch.contiguous_format))


def spread(module: M, sites: int, copies: int) -> M:
    """A copy whose single site or copy is repeated."""
    return map_members(module, lambda p: p.expand(sites, copies, *p.shape[2:]))


def join_members(modules: Sequence[M], axis: int) -> M:
    """Modules of one shape, side by side along the site axis (0) or the copy axis (1)."""
    columns = zip(*(module.parameters() for module in modules), strict=True)
    return _twin(modules[0], {id(each[0]): nn.Parameter(torch.cat(each, axis).detach()) for each in columns})


def pick_copies(module: M, copy: Tensor) -> M:
    """A copy that holds, for each entry of the site axis, its own `copy` alone."""
    everyone = torch.arange(len(copy), device=copy.device)
    return map_members(module, lambda p: p if p.shape[1] == 1 else p[everyone, copy].unsqueeze(1))


def set_main_copy(module: M, main: M) -> None:
    for every, own in zip(module.parameters(), main.parameters(), strict=True):
        every.detach()[:, :1] = own.detach()


def main_copy(module: M) -> M:
    """A copy that holds copy 0 alone: the one that is fitted to the rows as they are."""
    return map_members(module, lambda p: p[:, :1])


def one_site(module: M, site: int) -> M:
    return view_members(module, lambda p: p[site : site + 1])


def some_sites(module: M, sites: Sequence[int]) -> M:
    return view_members(module, lambda p: p[list(sites)])


def per_member(tensor: Tensor) -> Tensor:
    """The sum over all axes but the member axes."""
    return tensor.reshape(*tensor.shape[:2], -1).sum(-1)


def concatenate(tensors: Iterable[Tensor]) -> Tensor:
    """Join along the width axis, broadcasting the others."""
    parts = list(tensors)
    if len(shapes := {(*part.shape[:2], part.shape[-1]) for part in parts}) > 1:
        *members, rows = np.broadcast_shapes(*shapes)  # torch's imports sympy
        parts = [part.expand(*members, -1, rows) for part in parts]
    return torch.cat(parts, -2)


def outer(first: Tensor, second: Tensor) -> Tensor:
    """In each row, every feature of the `first` times every feature of the `second`."""
    return (first.unsqueeze(3) * second.unsqueeze(2)).flatten(2, 3)

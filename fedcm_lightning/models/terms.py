"""Products of lines, steps, hinges and waves (after Friedman's MARS, 1991), and a network's path that sums them."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fedcm_lightning.models.lookups import Lookups

CLIP = 8.0  # standard deviations. A product of two extreme values would be one row's own term.
STEEP = 1e4
MOST_FACTORS = 4

Shape = Literal["line", "clipped", "above", "below", "rise", "fall", "wave"]
_RAMPS = {  # slope, lowest and highest value
    "line": (1, -1e30, 1e30),
    "clipped": (1, -CLIP, CLIP),
    "above": (STEEP, 0, 1),
    "below": (-STEEP, 0, 1),
    "rise": (1, 0, CLIP),
    "fall": (-1, 0, CLIP),
}


class Factor(NamedTuple):
    """A function of one feature of a column. `at` is its knot, or the number of a wave: a cosine of the rank."""

    column: str
    feature: int
    shape: Shape
    at: float = 0.0


Term = tuple[Factor, ...]  # their product; the empty one is the constant
Places = Mapping[tuple[str, int], int]  # of each column's features among the lines that are read


def tabulated(terms: Sequence[Term], places: Places) -> dict[str, Tensor]:
    """The distinct `ramps`, of which the first is the constant, and `waves`; and each term's `factors` among those.

    Waves count from the end, so that padding either table moves none of them.
    """
    distinct = dict.fromkeys(each for term in terms for each in term)
    ramps, waves = ([each for each in distinct if (each.shape == "wave") == wave] for wave in (False, True))
    numbers = {each: 1 + at for at, each in enumerate(ramps)} | {each: -1 - at for at, each in enumerate(waves)}
    order = max([1, *map(len, terms)])
    tables = {
        "ramps": ([(0, 0, 0, 1, 1), *((places[each[:2]], each.at, *_RAMPS[each.shape]) for each in ramps)], 5),
        "waves": ([(places[each[:2]], math.pi * each.at) for each in waves], 2),
        "factors": ([[numbers[each] for each in term] + [0] * (order - len(term)) for term in terms], order),
    }
    return {name: torch.tensor(rows, dtype=torch.float32).view(1, -1, width) for name, (rows, width) in tables.items()}


def evaluated(lines: Tensor, ramps: Tensor, waves: Tensor, factors: Tensor) -> Tensor:
    """From `lines`, `(members, lines, rows)`, and each member's `tabulated` terms, to `(members, terms, rows)`."""

    def picked(values: Tensor, index: Tensor) -> Tensor:
        starts = torch.arange(len(values), device=values.device)[:, None] * values.shape[1]
        found = values.flatten(0, 1).index_select(0, (starts + index.long() % values.shape[1]).flatten())
        return found.view(*index.shape, lines.shape[-1])

    (knot, slope, low, high), waves = ramps[..., 1:, None].unbind(-2), waves.flip(1)
    ranks = (1 + (picked(lines, waves[..., 0]) / math.sqrt(2)).erf()) / 2
    ramped = picked(lines, ramps[..., 0]).sub_(knot).mul_(slope).clamp(low, high)
    values = torch.cat([ramped, (ranks * waves[..., 1:]).cos()], 1)
    first, *others = (picked(values, each) for each in factors.unbind(-1))
    return reduce(torch.mul if lines.requires_grad else torch.Tensor.mul_, others, first)


class TermPath(nn.Module):
    """Adds to the first outputs of a network. Like all its weights, these lead with `(sites, copies)`.

    The coefficients start `solved`, plus the site's `own`. Training then has them `moved`, in `steps` of about their
    standard errors, so that an optimiser's noise can't undo the solution. Each of the first terms may also have a
    coefficient for each level of a label: `by_label` multiplies the inputs' one-hot codes.
    """

    solved: Tensor  # (..., outputs, terms), as are the next three
    own: Tensor
    steps: Tensor
    moved: Tensor
    by_label: Tensor  # (..., outputs, first terms, inputs)
    gain: Tensor  # (..., 1, 1): of the network's other paths, in these outputs
    ramps: Tensor  # these three are `tabulated`
    waves: Tensor
    factors: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, each in tensors.items():
            setattr(self, name, nn.Parameter(each.float(), requires_grad=name == "moved"))

    @classmethod
    def joined(cls, paths: Sequence[Mapping[str, Tensor]], inputs: int) -> "TermPath":
        """Along the site axis. Zeros pad each tensor to the largest."""
        found = {name: torch.cat(padded_alike([each[name] for each in paths])) for name in paths[0]}
        return cls(**found | {"by_label": pad(found["by_label"], (0, inputs - found["by_label"].shape[-1]))})

    def forward(self, x: Tensor | Lookups) -> Tensor:
        lines, tables = x, [each.detach()[:, :1] for each in (self.ramps, self.waves, self.factors)]
        if isinstance(lines, Lookups):
            places = [(lines.columns == each[..., :1]).float().argmax(-1, keepdim=True) for each in tables[:2]]
            tables[:2] = (torch.cat([place, each[..., 1:]], -1) for place, each in zip(places, tables, strict=False))
            lines = lines.lines
        members = max(len(lines), len(self.solved)), lines.shape[1]
        flat = (each.expand(*members, -1, -1).flatten(0, 1) for each in (lines, *tables))
        values = evaluated(*flat).unflatten(0, members)
        out = (self.solved + self.own).detach().addcmul(self.steps.detach(), self.moved) @ values
        if first := self.by_label.shape[3]:
            weights = self.by_label.detach().flatten(2, 3)
            found = x.product(weights) if isinstance(x, Lookups) else weights @ x[:, :, : weights.shape[-1]]
            out = out + (found.unflatten(2, (-1, first)) * values[:, :, None, :first]).sum(3)
        return out


def padded_alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    """With zeros at the end of each axis but the first."""
    sizes = [max(each) for each in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    return [
        pad(each, [end for most, size in zip(sizes[::-1], each.shape[:0:-1], strict=True) for end in (0, most - size)])
        for each in tensors
    ]

"""Columns of any type as terms of a regression, `(sites, terms, rows)`."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, islice

import torch
from torch import Tensor

from fedcm_lightning.models.variables import DiscreteVariable, Variable

CLIP = 3.0  # standard deviations, so that no single row decides a test
WAVES = 12
MOST_PRODUCTS = 15


def level_groups(variable: DiscreteVariable, most: int) -> Tensor:
    """Each level's group, counted from 0: its own, or past `most` levels, neighbours of about equal total share."""
    if variable.levels <= most:
        return torch.arange(variable.levels)
    shares = torch.tensor(variable.shares)
    return ((shares.cumsum(0) - shares / 2) * most).long().unique(return_inverse=True)[1]


def indicators(variable: DiscreteVariable, most: int) -> Tensor:
    """`(groups, levels)`. One indicator is enough for two levels."""
    matrix = torch.nn.functional.one_hot(level_groups(variable, most)).T.float()
    return matrix[1:] if len(matrix) == 2 else matrix


def terms(variable: Variable, values: Tensor, most: int) -> Tensor:
    """A column's number if it has one, then indicators of its spike or of at most `most` groups of its levels."""
    if not isinstance(variable, DiscreteVariable):
        return variable.features(variable.code(values))[:, 0].clamp(-CLIP, CLIP)
    table = indicators(variable, most)
    if variable.scores is not None and variable.levels > 2:
        table = torch.cat([torch.tensor([variable.scores]).clamp(-CLIP, CLIP), table])
    return table.T[values[:, 0].long()].mT


def curves(variables: Sequence[Variable], values: Sequence[Tensor], most: int) -> list[Tensor]:
    """Terms for what is not linear in these columns, the plainest first."""
    return list(islice(_curves(variables, values), most))


def _curves(variables: Sequence[Variable], values: Sequence[Tensor]) -> Iterator[Tensor]:
    numbers, factors = [], []
    for variable, value in zip(variables, values, strict=True):
        if not isinstance(variable, DiscreteVariable):
            numbers.append(value)
            factors.append(value)
        elif variable.scores is not None:
            factors.append(torch.tensor(variable.scores)[value.long()])
    yield from (each.square() for each in numbers)
    yield from (a * b for a, b in islice(combinations(factors, 2), MOST_PRODUCTS))
    yield from numbers  # unclipped
    for wave in range(1, WAVES + 1):
        yield from (torch.cos(wave * math.pi * torch.special.ndtr(each)) for each in numbers)

"""Inputs whose one-hot codes of many levels are held as positions, since multiplying them out is mostly zeros."""

from dataclasses import dataclass

import torch
from torch import Tensor

MANY_LEVELS = 128


@dataclass(frozen=True)
class Lookups:
    """Stands for `(members, 1 or copies, inputs, rows)`. Level 0 of each code stays among the `lines`."""

    lines: Tensor  # (members, 1 or copies, lines, rows): the inputs that are held as they are
    levels: Tensor  # (members, 1 or copies, codes, rows)
    columns: Tensor  # (members, 1, 1, lines), of the lines among all the inputs
    starts: Tensor  # (members, 1, codes, 1), the column of each code's level 0
    centre: Tensor  # (members, 1, inputs, 1), the shares of the levels that are looked up, and otherwise zero

    def __getitem__(self, members: slice) -> "Lookups":
        return Lookups(*(each[members] for each in vars(self).values()))

    def product(self, weight: Tensor) -> Tensor:
        """`weight @ inputs`, from the first of the `lines`: any cosines follow those."""
        members, copies, outputs, _ = weight.shape
        held, places = self.columns.shape[-1], (self.starts + self.levels.long()).flatten(2).unsqueeze(2)
        index = torch.cat([self.columns.expand(-1, places.shape[1], -1, -1), places], -1)
        own, found = weight.gather(-1, index.expand(members, copies, outputs, -1)).tensor_split([held], -1)
        found = (found.unflatten(-1, self.levels.shape[2:]) * (self.levels > 0).unsqueeze(2)).sum(3)
        centre = (weight.flatten(1, 2) @ self.centre[:, 0]).view(members, copies, outputs, 1)
        return own @ self.lines[:, :, :held] + found - centre

"""Small discrete tables, over which a critic's expectations are sums and need no samples."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.heads import Categorical
from fedcm_lightning.models.rows import Rows, cell_of, configurations, tally
from fedcm_lightning.models.variables import Constant, Features, Variables


class Counted(Rows):
    """One row for each cell, with the weight of all the rows in it. Every batch is the whole table."""

    def batch(self, step: int, size: int) -> Rows:
        return self


class Cells(Constant):
    """Every combination of the levels of some generators' columns, and of the columns that they are `given`."""

    def __init__(self, generators: Sequence[Generator], given: Sequence[str], variables: Variables) -> None:
        self.variables, self.device = variables, generators[0].log_scale.device
        self.columns = (*(each.column for each in generators), *given)
        self.conditions = math.prod(self._levels(given))
        self._all = self._configurations(self.columns)
        self._inputs = {
            each.column: Features(variables, self._configurations(each.inputs).codes(variables)) for each in generators
        }
        self._places = {each.column: self._place(self._all, (each.column, *each.inputs))[0, 0] for each in generators}

    def __len__(self) -> int:
        return len(self._all)

    def log_prob(self, generator: Generator) -> Tensor:
        """`(sites, copies, classes, cells)`. The network runs once for each combination of its own inputs."""
        head = generator.variable.head
        assert isinstance(head, Categorical)
        table = head.log_probabilities(generator.by_class(self._inputs[generator.column]))
        return table.flatten(-2).index_select(-1, self._places[generator.column])

    def counted(self, rows: Rows) -> Counted:
        weights = tally(self._place(rows, self.columns), rows.weights, len(self))
        return Counted(self.columns, self._all.values.expand(len(weights), -1, -1, -1), weights, rows.counts)

    def _levels(self, names: Sequence[str]) -> list[int]:
        return [self.variables[name].head.width for name in names]

    def _place(self, rows: Rows, names: Sequence[str]) -> Tensor:
        return cell_of(rows, names, self._levels(names))

    def _configurations(self, names: Sequence[str]) -> Rows:
        values = configurations(self._levels(names), self.device)[None, None]
        return Rows(tuple(names), values, values.new_ones(1, 1, values.shape[-1]), torch.ones(1, device=self.device))

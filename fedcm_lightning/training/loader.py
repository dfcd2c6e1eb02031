"""A site's rows, cut into the batches that its proxies learn from."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcm_lightning.models.proxies import Batch, ProxyStack
from fedcm_lightning.models.rows import Rows, cell_of, configurations, take, tally
from fedcm_lightning.models.structure import Conditional, input_parts
from fedcm_lightning.models.variables import Features, Variables

SMALLEST_BATCH = 64


class Loader:
    """Stacks of small discrete conditionals get their whole table of counts at each step, and the others get rows."""

    def __init__(self, stacks: Sequence[ProxyStack], rows: Rows, size: int, counted: dict[str, Tensor]) -> None:
        """`counted` marks, `(sites, 1, rows)`, the rows to learn a column from, where that isn't all of them."""
        self.stacks, self.rows, self.size, self.counted = stacks, rows, min(size, len(rows)), counted
        self.variables: Variables = stacks[0].variables
        self._cells = {stack: self._cell_inputs(stack) for stack in stacks if stack.signature.cells}
        self._kept: dict[ProxyStack, Batch] = {}

    def forget(self) -> None:
        """The values of `rows` have changed."""
        self._kept = {}

    def batches(self, first: int, steps: int) -> Iterator[list[Batch]]:
        for step in range(first, first + steps):
            made = dict(self._kept)
            for replicated in (True, False):
                waiting = (stack for stack in self.stacks if stack not in made and not stack.signature.cells)
                if stacks := [stack for stack in waiting if stack.signature.replicated == replicated]:
                    made |= self._row_batches(stacks, step, replicated)
            made |= {stack: self._table(stack) for stack in self._cells if stack not in made}
            self._kept = {
                stack: each
                for stack, each in made.items()
                if stack.signature.cells or self._size(stack.signature.replicated) == len(self.rows)
            }
            yield [made[stack] for stack in self.stacks]

    def _size(self, replicated: bool) -> int:
        """Blocks of covariates are many and wide, and effects don't rest on them, so they get smaller batches."""
        return self.size if replicated else min(self.size, max(SMALLEST_BATCH, self.size // 4))

    def _row_batches(self, stacks: Sequence[ProxyStack], step: int, replicated: bool) -> dict[ProxyStack, Batch]:
        size = self._size(replicated)
        rows, counted = (self.rows if replicated else self.rows.unweighted()).batch(step, size), self.counted
        if size < len(self.rows):
            counted = {name: take(mask, self.rows.positions(step, size)) for name, mask in counted.items()}
        features, shares = Features(self.variables, rows.codes(self.variables)), rows.shares
        blank = torch.zeros_like(rows.values[:, :, :1])
        return {
            stack: Batch(
                torch.cat([self._inputs(stack, each, features, blank) for each in stack.conditionals]),
                torch.cat([features.codes[each.column] for each in stack.conditionals]),
                torch.cat([shares * counted.get(each.column, 1.0) for each in stack.conditionals]),
            )
            for stack in stacks
        }

    @staticmethod
    def _inputs(stack: ProxyStack, conditional: Conditional, features: Features, blank: Tensor) -> Tensor:
        parts = input_parts(features, conditional.inputs)
        padding = stack.width - sum(part.shape[2] for part in parts)
        return torch.cat([*parts, blank.expand(-1, -1, padding, -1)], 2)

    def _levels(self, names: Sequence[str]) -> list[int]:
        return [self.variables[name].head.width for name in names]

    def _cell_inputs(self, stack: ProxyStack) -> Tensor:
        device, inputs = self.rows.values.device, []
        for each in stack.conditionals:
            cells = configurations(self._levels(each.inputs), device)[None, None]
            codes = {name: self.variables[name].code(cells[:, :, i]) for i, name in enumerate(each.inputs)}
            features = Features(self.variables, codes)
            inputs.append(self._inputs(stack, each, features, torch.zeros(1, 1, 1, cells.shape[-1], device=device)))
        most = max(x.shape[-1] for x in inputs)
        return torch.cat([pad(x, (0, most - x.shape[-1])) for x in inputs]).repeat_interleave(stack.sites, 0)

    def _table(self, stack: ProxyStack) -> Batch:
        inputs, tables = self._cells[stack], []
        for each in stack.conditionals:
            names = (each.column, *each.inputs)
            levels = self._levels(names)
            shares = self.rows.shares * self.counted.get(each.column, 1.0)
            table = tally(cell_of(self.rows, names, levels), shares, torch.Size(levels).numel()).unflatten(
                2, (levels[0], -1)
            )
            tables.append(pad(table, (0, inputs.shape[-1] - table.shape[-1])))
        return Batch(inputs, torch.cat(tables), torch.ones_like(inputs[:, :, 0]))

"""A site's rows, cut into the batches that its proxies learn from."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcm_lightning.models.proxies import Batch, ProxyStack
from fedcm_lightning.models.rows import Rows, cell_of, configurations, tally
from fedcm_lightning.models.structure import input_parts
from fedcm_lightning.models.variables import Features, Variables
from fedcm_lightning.training.row_batches import RowBatches

SMALLEST_BATCH = 32


class Loader:
    """Stacks of small discrete conditionals get their whole table of counts at each step, and the others get rows."""

    def __init__(
        self,
        stacks: Sequence[ProxyStack],
        rows: Rows,
        size: int,
        counted: dict[str, Tensor],
        looks_up: bool = False,
    ) -> None:
        """`counted` marks, `(sites, 1, rows)`, the rows to learn a column from, where that isn't all of them."""
        self.stacks, self.rows, self.size, self.counted = stacks, rows, min(size, len(rows)), counted
        self.variables: Variables = stacks[0].variables
        self._cells = {stack: self._cell_inputs(stack) for stack in stacks if stack.signature.cells}
        self._kept: dict[ProxyStack, Batch] = {}
        # Blocks of covariates are many and wide, and effects don't rest on them, so they get smaller batches.
        sources = {True: (rows, self.size), False: (rows.main(), min(self.size, max(SMALLEST_BATCH, size // 4)))}
        self._feeds = [
            RowBatches(own, *source, counted, looks_up)
            for replicated, source in sources.items()
            if (own := [each for each in stacks if each not in self._cells and each.signature.replicated == replicated])
        ]

    def forget(self) -> None:
        """The values of `rows` have changed."""
        self._kept = {}
        for each in self._feeds:
            each.whole = None

    def batches(self, first: int, steps: int) -> Iterator[list[Batch]]:
        self._kept |= {stack: self._table(stack) for stack in self._cells if stack not in self._kept}
        for step in range(first, first + steps):
            made = dict(self._kept)
            for each in (each for each in self._feeds if each.stacks[0] not in made):
                made |= (batches := each.batch(step))
                if each.size == len(self.rows):
                    self._kept |= batches
            yield [made[stack] for stack in self.stacks]

    def _levels(self, names: Sequence[str]) -> list[int]:
        return [self.variables[name].head.width for name in names]

    def _cell_inputs(self, stack: ProxyStack) -> Tensor:
        device, inputs = self.rows.values.device, []
        for each in stack.conditionals:
            cells = configurations(self._levels(each.inputs), device)[None, None]
            codes = {name: self.variables[name].code(cells[:, :, i]) for i, name in enumerate(each.inputs)}
            parts = input_parts(Features(self.variables, codes), each.inputs)
            inputs.append(torch.cat(parts, 2) if parts else torch.zeros(1, 1, 1, 1, device=device))
        most = max(x.shape[-1] for x in inputs)
        padded = [pad(x, (0, most - x.shape[-1], 0, stack.width - x.shape[2])) for x in inputs]
        return torch.cat(padded).repeat_interleave(len(self.rows.counts), 0)

    def _table(self, stack: ProxyStack) -> Batch:
        inputs, tables = self._cells[stack], []
        for each in stack.conditionals:
            names = (each.column, *each.inputs)
            levels = self._levels(names)
            shares = self.rows.shares * self.counted.get(each.column, 1.0)
            table = tally(cell_of(self.rows, names, levels), shares, torch.Size(levels).numel())
            tables.append(
                pad(table.unflatten(2, (levels[0], -1)), (0, inputs.shape[-1] - table.shape[-1] // levels[0]))
            )
        return Batch(inputs, torch.cat(tables), torch.ones_like(inputs[:, :, 0]))

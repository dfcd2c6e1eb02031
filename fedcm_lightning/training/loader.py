"""A site's rows, cut into the batches that its proxies learn from."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcm_lightning.models.layers import concatenate
from fedcm_lightning.models.proxies import Batch, ProxyStack
from fedcm_lightning.models.rows import Rows, cell_of, configurations, take, tally
from fedcm_lightning.models.structure import bent, cosines, input_parts, joint_cells
from fedcm_lightning.models.variables import Features, Variables

SMALLEST_BATCH = 32
COVARIATES_EVERY = 3  # steps
KEPT_CELLS = 2**25  # of the table of all rows' features; a larger one is made for each batch


class Loader:
    """Stacks of small discrete conditionals get their whole table of counts at each step, and the others get rows."""

    def __init__(self, stacks: Sequence[ProxyStack], rows: Rows, size: int, counted: dict[str, Tensor]) -> None:
        """`counted` marks, `(sites, 1, rows)`, the rows to learn a column from, where that isn't all of them."""
        self.stacks, self.rows, self.size, self.counted = stacks, rows, min(size, len(rows)), counted
        self.variables: Variables = stacks[0].variables
        self._cells = {stack: self._cell_inputs(stack) for stack in stacks if stack.signature.cells}
        self._kept: dict[ProxyStack, Batch] = {}
        # Blocks of covariates are many and wide, and effects don't rest on them, so they get smaller batches.
        sources = {True: (rows, self.size), False: (rows.main(), min(self.size, max(SMALLEST_BATCH, size // 4)))}
        self._feeds = [
            _RowBatches(own, *source, counted)
            for replicated, source in sources.items()
            if (own := [each for each in stacks if each not in self._cells and each.signature.replicated == replicated])
        ]

    def forget(self) -> None:
        """The values of `rows` have changed."""
        self._kept = {}
        for each in self._feeds:
            each.whole = None

    def batches(self, first: int, steps: int) -> Iterator[list[Batch]]:
        for step in range(first, first + steps):
            made = self._batch(step, self._feeds)
            yield [made[stack] for stack in self.stacks]

    def sparing_batches(self, first: int, steps: int) -> Iterator[list[Batch | None]]:
        """Covariates learn in few of the steps."""
        others = [each for each in self._feeds if each.stacks[0].signature.replicated]
        for step in range(steps):
            every = step % COVARIATES_EVERY == 0 or not any(each.signature.replicated for each in self.stacks)
            made = self._batch(first + step, self._feeds if every else others)
            yield [made[stack] if every or stack.signature.replicated else None for stack in self.stacks]

    def _batch(self, step: int, feeds: Sequence["_RowBatches"]) -> dict[ProxyStack, Batch]:
        self._kept |= {stack: self._table(stack) for stack in self._cells if stack not in self._kept}
        made = dict(self._kept)
        for each in (each for each in feeds if each.stacks[0] not in made):
            made |= (batches := each.batch(step))
            if each.size == len(self.rows):
                self._kept |= batches
        return made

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
        return torch.cat(padded).repeat_interleave(stack.sites, 0)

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


class _RowBatches:
    """All that the stacks read of a row lies in one table, so a stack's batch is a selection of its lines."""

    def __init__(self, stacks: Sequence[ProxyStack], rows: Rows, size: int, counted: dict[str, Tensor]) -> None:
        self.stacks, self.rows, self.size, self.counted = stacks, rows, size, counted
        self.variables = stacks[0].variables
        self.whole: Tensor | None = None
        wanted = {stack: [self._parts(stack, index) for index in range(len(stack.conditionals))] for stack in stacks}
        self.parts = [
            *dict.fromkeys(
                [("zero",), *(key for own in wanted.values() for each in own for keys in each for key in keys)]
            )
        ]
        widths = [each.shape[2] for each in self._pieces(torch.zeros_like(rows.counts)[:, None])]
        lines = {
            key: range(end - width, end) for key, width, end in zip(self.parts, widths, accumulate(widths), strict=True)
        }
        self.keeps = sum(widths) * rows.values[:, :, 0].numel() <= KEPT_CELLS
        starts = sum(widths) * torch.arange(rows.values.shape[:2].numel()).view(*rows.values.shape[:2], 1)

        def selection(own: Sequence[Sequence[Hashable]]) -> Tensor:
            """`(conditionals, sites, copies, lines)`, padded with the line of zeros."""
            found = [[line for key in keys for line in lines[key]] for keys in own]  # type: ignore[index]
            most = max(map(len, found))
            return torch.tensor([each + [0] * (most - len(each)) for each in found]).long()[:, None, None] + starts

        self.selections = {}
        for stack, own in wanted.items():
            inputs, curves, codes, masks = (selection(each).to(rows.values.device) for each in zip(*own, strict=True))
            self.selections[stack] = torch.cat([inputs, curves], -1), codes, masks

    def batch(self, step: int) -> dict[ProxyStack, Batch]:
        rows, size = self.rows, self.size
        positions = rows.positions(step, size)
        if self.keeps and self.whole is None:
            self.whole = concatenate(self._pieces(None))
        table = concatenate(self._pieces(positions)) if self.whole is None else take(self.whole, positions)
        fresh = torch.arange(size, device=positions.device) < rows.counts[:, None, None]
        shares = take(rows.weights, positions) * (fresh / rows.counts.clamp(max=size)[:, None, None])

        def lines(selection: Tensor) -> Tensor:
            return table.view(-1, size).index_select(0, selection.flatten()).view(-1, *selection.shape[2:], size)

        return {
            stack: Batch(
                lines(inputs), lines(codes), (lines(masks).view(*masks.shape[:3], size) * shares).flatten(0, 1)
            )
            for stack, (inputs, codes, masks) in self.selections.items()
        }

    def _parts(self, stack: ProxyStack, index: int) -> tuple[list[tuple], ...]:
        """What one conditional reads: its inputs, their cosines, its own code, and the mask of its rows."""
        each, terms = stack.conditionals[index], stack.network.terms
        inputs: list[tuple] = [("features", name) for name in each.inputs]
        inputs += [("cells", each.inputs)] * bool(joint_cells(self.variables, each.inputs))
        curves = [("cosines", name, terms) for name in bent(self.variables, each.inputs) if terms]
        mask = ("counted", each.column) if each.column in self.counted else ("one",)
        return inputs or [("zero",)], curves, [("code", each.column)], [mask]

    def _pieces(self, positions: Tensor | None) -> list[Tensor]:
        def own(tensor: Tensor) -> Tensor:
            return tensor if positions is None else take(tensor, positions)

        values = own(self.rows.values)
        codes = {
            name: self.variables[name].code(each)
            for name, each in zip(self.rows.columns, values.unbind(2), strict=True)
        }
        features = Features(self.variables, codes)
        makers = {
            "zero": lambda: torch.zeros_like(values[:, :, :1]),
            "one": lambda: torch.ones_like(values[:, :, :1]),
            "features": features.__getitem__,
            "cells": lambda inputs: input_parts(features, inputs)[-1],
            "cosines": lambda name, terms: cosines(features, [name], terms),
            "code": codes.__getitem__,
            "counted": lambda name: own(self.counted[name]).unsqueeze(2),
        }
        return [makers[kind](*arguments) for kind, *arguments in self.parts]  # type: ignore[operator]

"""Batches of rows. All that the stacks read of a row lies in one table, so a batch is a window on some of its lines.

A site's rows are cut into nearly equal batches that don't overlap. Two that did could be subtracted to show a few rows.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fedcm_lightning.models.layers import concatenate
from fedcm_lightning.models.lookups import MANY_LEVELS, Lookups
from fedcm_lightning.models.proxies import Batch, ProxyStack
from fedcm_lightning.models.rows import Rows, take
from fedcm_lightning.models.structure import Conditional, bent, cosines, input_parts, input_width, joint_cells
from fedcm_lightning.models.variables import DiscreteVariable, Features, LazyCodes

KEPT_CELLS = (2**29, 2**25)  # of the table of all rows, on an accelerator and on a CPU; beyond, each batch makes one

Part = tuple  # what makes some lines of the table, and its arguments


class _Reading(NamedTuple):
    """The parts that one conditional reads."""

    inputs: list[Part]
    cosines: list[Part]
    levels: list[Part]
    code: list[Part]
    mask: list[Part]


class RowBatches:
    def __init__(
        self, stacks: Sequence[ProxyStack], rows: Rows, size: int, counted: dict[str, Tensor], looks_up: bool
    ) -> None:
        self.stacks, self.rows, self.size, self.counted, self.looks_up = stacks, rows, size, counted, looks_up
        self.variables, device = stacks[0].variables, rows.values.device
        self.whole: Tensor | None = None
        readings = {stack: [self._reading(stack, each) for each in stack.conditionals] for stack in stacks}
        read = (part for own in readings.values() for reading in own for parts in reading for part in parts)
        self.parts = [*dict.fromkeys([("zero",), *read])]
        widths = [each.shape[2] for each in self._pieces(torch.zeros_like(rows.counts)[:, None])]
        ends = zip(self.parts, widths, accumulate(widths), strict=True)
        lines = {part: range(end - width, end) for part, width, end in ends}
        members = rows.values.shape[:2]
        cells = sum(widths) * members.numel() * (len(rows) + size)
        self.keeps = size < len(rows) and cells <= KEPT_CELLS[device.type == "cpu"]
        length = len(rows) + size if self.keeps else size
        starts = sum(widths) * torch.arange(members.numel()).view(*members, 1)
        self._selections, self._layouts = {}, {}
        for stack, own in readings.items():
            kinds = [
                _padded([[at for part in parts for at in lines[part]] for parts in each])
                for each in zip(*own, strict=True)
            ]
            inputs, curves, *others = (each.shape[1] for each in kinds)
            selection = (torch.cat(kinds, 1)[:, None, None] + starts) * length  # (conditionals, sites, copies, lines)
            self._selections[stack] = selection.to(device), [inputs + curves, *others]
            if any(each.levels for each in own):
                self._layouts[stack] = [each.to(device) for each in self._layout(stack)]
        self._counts, self._places = rows.counts[:, None], torch.arange(size, device=device)
        self._batches = (self._counts + size - 1) // size

    def batch(self, step: int) -> dict[ProxyStack, Batch]:
        rows, size = self.rows, self.size
        start, length = (step % self._batches) * self._counts, self._counts
        start, length = start // self._batches, (start % self._batches + length) // self._batches
        positions, scale = (start + self._places) % self._counts, ((self._places < length) / length)[:, None]
        if self.keeps and self.whole is None:  # it goes on round each site's rows, so that no window wraps
            self.whole = concatenate(self._pieces(rows.positions(0, len(rows) + size)))
        table = concatenate(self._pieces(positions)) if self.whole is None else self.whole
        windows, shares, made = table.view(-1).unfold(0, size, 1), take(rows.weights, positions) * scale, {}
        for stack, (selection, widths) in self._selections.items():
            starts = selection + positions[:, :1, None] if self.keeps else selection
            lines = windows.index_select(0, starts.flatten()).view(-1, *selection.shape[2:], size)
            inputs, levels, codes, mask = lines.split(widths, 2)
            read = Lookups(inputs, levels, *self._layouts[stack]) if stack in self._layouts else inputs
            made[stack] = Batch(read, codes, (mask.view(*selection.shape[:3], size) * shares).flatten(0, 1))
        return made

    def _looked_up(self, stack: ProxyStack, conditional: Conditional) -> list[str]:
        able = self.looks_up and stack.signature.mechanism.looks_up
        return [name for name in conditional.inputs if able and self.variables[name].levels >= MANY_LEVELS]

    def _reading(self, stack: ProxyStack, each: Conditional) -> _Reading:
        many, terms = self._looked_up(stack, each), stack.network.terms
        inputs: list[Part] = [("first features" if name in many else "features", name) for name in each.inputs]
        inputs += [("cells", each.inputs)] * bool(joint_cells(self.variables, each.inputs))
        curves = [("cosines", name, terms) for name in bent(self.variables, each.inputs) if terms]
        mask = ("counted", each.column) if each.column in self.counted else ("one",)
        return _Reading(
            inputs or [("zero",)], curves, [("value", name) for name in many], [("code", each.column)], [mask]
        )

    def _layout(self, stack: ProxyStack) -> list[Tensor]:
        """The `columns`, `starts` and `centre` of a stack's `Lookups`."""
        columns, starts, centre = [], [], torch.zeros(len(stack.conditionals), 1, stack.width, 1)
        for index, each in enumerate(stack.conditionals):
            ends = dict(zip(each.inputs, accumulate(self.variables[name].width for name in each.inputs), strict=True))
            codes = {
                name: range(ends[name] - self.variables[name].levels, ends[name])
                for name in self._looked_up(stack, each)
            }
            for name, code in codes.items():
                variable = self.variables[name]
                assert isinstance(variable, DiscreteVariable)
                centre[index, 0, code.start + 1 : code.stop, 0] = torch.tensor(variable.shares[1:])
            width = input_width(self.variables, each.inputs)
            columns.append([at for at in range(width) if not any(at in code[1:] for code in codes.values())])
            starts.append([code.start for code in codes.values()])
        layout = _padded(columns)[:, None, None], _padded(starts)[:, None, :, None], centre
        return [each.repeat_interleave(len(self.rows.counts), 0) for each in layout]

    def _pieces(self, positions: Tensor) -> list[Tensor]:
        values = dict(zip(self.rows.columns, take(self.rows.values, positions).unbind(2), strict=True))
        features, any_line = Features(self.variables, LazyCodes(self.variables, values)), values[self.rows.columns[0]]
        makers = {
            "zero": lambda: torch.zeros_like(any_line).unsqueeze(2),
            "one": lambda: torch.ones_like(any_line).unsqueeze(2),
            "features": features.__getitem__,
            "first features": lambda name: self.variables[name].first_features(values[name]),  # type: ignore[attr-defined]
            "value": lambda name: values[name].unsqueeze(2),
            "cells": lambda inputs: input_parts(features, inputs)[-1],
            "cosines": lambda name, terms: cosines(features, [name], terms),
            "code": features.codes.__getitem__,
            "counted": lambda name: take(self.counted[name], positions).unsqueeze(2),
        }
        return [makers[kind](*arguments) for kind, *arguments in self.parts]  # type: ignore[operator]


def _padded(lists: Sequence[list[int]]) -> Tensor:
    """With zeros: the table's first line, which is all zeros."""
    most = max(map(len, lists))
    return torch.tensor([each + [0] * (most - len(each)) for each in lists]).long()

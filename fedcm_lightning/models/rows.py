"""Weighted rows of several sites, side by side on the device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedcm_lightning.models.variables import Codes, Variables

FREE_PADDING = 2**14  # rows, which cost about as much as the extra operations of one more group


@dataclass(frozen=True)
class Rows:
    """Sites with fewer rows than the largest are padded with rows of weight zero."""

    columns: tuple[str, ...]
    values: Tensor  # (sites, 1 or copies, columns, rows), encoded
    weights: Tensor  # (sites, copies, rows); over a site's rows they average to about one
    counts: Tensor  # (sites,)

    def __len__(self) -> int:
        return self.values.shape[-1]

    def __getitem__(self, name: str) -> Tensor:
        return self.values[:, :, self.columns.index(name)]

    @property
    def shares(self) -> Tensor:
        """The weights, scaled so that a site's sum to about one."""
        return self.weights / self.counts[:, None, None]

    def codes(self, variables: Variables, names: Iterable[str] | None = None) -> Codes:
        return {name: variables[name].code(self[name]) for name in (self.columns if names is None else names)}

    def positions(self, step: int, size: int) -> Tensor:
        """The rows of batch `step`, `(sites, size)`. Each site goes round its own, which were shuffled once."""
        return (step * size + torch.arange(size, device=self.counts.device)) % self.counts[:, None]

    def batch(self, step: int, size: int) -> "Rows":
        return self if size >= len(self) else self.window(step, size)

    def window(self, step: int, size: int) -> "Rows":
        positions = self.positions(step, size)
        fresh = torch.arange(size, device=positions.device) < self.counts[:, None, None]
        return Rows(
            self.columns,
            take(self.values, positions),
            take(self.weights, positions) * fresh,
            self.counts.clamp(max=size),
        )

    def main(self) -> "Rows":
        """Copy 0, which counts each row once."""
        return replace(self, values=self.values[:, :1], weights=self.weights[:, :1])

    def unweighted(self) -> "Rows":
        """One copy that counts each row once, whatever the weights are now."""
        present = torch.arange(len(self), device=self.counts.device) < self.counts[:, None, None]
        return replace(self, values=self.values[:, :1], weights=present.float())

    def site(self, index: int) -> "Rows":
        which, count = [index], int(self.counts[index])
        return Rows(self.columns, self.values[which, ..., :count], self.weights[which, :, :count], self.counts[which])

    def to(self, device: torch.device | str) -> "Rows":
        return Rows(self.columns, self.values.to(device), self.weights.to(device), self.counts.to(device))


@dataclass(frozen=True)
class Grouped:
    """The rows of each group of sites. A group is padded only to its own largest."""

    groups: Sequence[Sequence[int]]  # of positions on the site axis
    parts: Sequence[Rows]

    @classmethod
    def of(cls, rows: Rows) -> "Grouped":
        return cls([range(len(rows.counts))], [rows])

    def map(self, change: Callable[[Rows], Rows]) -> "Grouped":
        return Grouped(self.groups, [*map(change, self.parts)])

    def joined(self) -> Rows:
        """For parts of one length."""
        tensors = zip(*((each.values, each.weights, each.counts) for each in self.parts), strict=True)
        return Rows(self.parts[0].columns, *(in_order(each, self.groups) for each in tensors))

    def batch(self, step: int, size: int) -> Rows:
        if len(self.parts) == 1:
            return self.parts[0].batch(step, size)
        longest = max(map(len, self.parts))
        return self.map(lambda rows: rows.window(step * (size < longest), min(size, longest))).joined()


def similar_sizes(counts: Sequence[int], sites: Sequence[int] = ()) -> list[list[int]]:
    """Groups of the `sites`, by default of all. One is cut in two where that saves padding of over twice its rows.

    >>> similar_sizes([50, 99_000, 60, 80_000]), similar_sizes([50, 99_000, 60, 70])
    ([[0, 1, 2, 3]], [[1], [0, 2, 3]])
    """
    order = sorted(sites or range(len(counts)), key=lambda site: -counts[site])
    saved, cut = max(((counts[order[0]] - counts[site]) * (len(order) - at), at) for at, site in enumerate(order))
    if saved <= FREE_PADDING + 2 * sum(counts[site] for site in order):
        return [sorted(order)]
    return similar_sizes(counts, order[:cut]) + similar_sizes(counts, order[cut:])


def in_order(tensors: Sequence[Tensor], groups: Sequence[Sequence[int]]) -> Tensor:
    """Join the groups' tensors along the site axis, with each site back in its place."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat([*tensors])[torch.tensor([site for each in groups for site in each]).argsort()]


def take(tensor: Tensor, positions: Tensor) -> Tensor:
    """Each site's rows at its `positions`, `(sites, size)`."""
    index = positions.view(len(positions), *[1] * (tensor.dim() - 2), -1)
    return tensor.gather(-1, index.expand(*tensor.shape[:-1], -1))


def side_by_side(tensors: Sequence[Tensor]) -> Tensor:
    """Join sites' `(1, ..., rows)` tensors along the site axis, padding the rows with zeros."""
    longest = max(tensor.shape[-1] for tensor in tensors)
    return torch.cat([torch.nn.functional.pad(tensor, (0, longest - tensor.shape[-1])) for tensor in tensors])


def join_sites(sites: Sequence[Rows]) -> Rows:
    values, weights = side_by_side([site.values for site in sites]), side_by_side([site.weights for site in sites])
    return Rows(sites[0].columns, values, weights, torch.cat([site.counts for site in sites]))


def configurations(levels: Sequence[int], device: torch.device) -> Tensor:
    """Every combination of levels, `(columns, cells)`, the last column changing fastest."""
    cells = torch.arange(torch.Size(levels).numel(), device=device)
    strides = [torch.Size(levels[position + 1 :]).numel() for position in range(len(levels))]
    columns = [cells // stride % size for stride, size in zip(strides, levels, strict=True)]
    return torch.stack(columns).float() if columns else torch.zeros(0, 1, device=device)


def cell_of(rows: Rows, names: Sequence[str], levels: Sequence[int]) -> Tensor:
    """The position of each row among the `configurations` of the discrete columns `names`."""
    cell = torch.zeros_like(rows.values[:, :, 0])
    for name, size in zip(names, levels, strict=True):
        cell = cell * size + rows[name]
    return cell.long()


def tally(cell: Tensor, weights: Tensor, cells: int) -> Tensor:
    """The weight in each cell, `(sites, copies, cells)`. Summed in float32, a million rows would be off by 0.7%."""
    total = weights.new_zeros(*weights.shape[:2], cells, dtype=torch.float64)
    return total.scatter_add_(-1, cell.expand_as(weights), weights.double()).to(weights.dtype)

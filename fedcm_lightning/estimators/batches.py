"""A site's rows in the layout that answers are computed in: beside each copy of the proxies, the rows it never saw."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import view_members
from fedcm_lightning.models.rows import take
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.models.variables import Features, LazyCodes
from fedcm_lightning.training.trained import Trained

CELLS = 2**23  # numbers in the widest tensor of a block
GAP = "\0gap of "  # before a column's name, among the `values` of a block: one where its cell is missing
MOST_PAIRS = 2**17  # of a site and a row of a population; beyond that, the sites share the rows out


@dataclass
class Block:
    """Some rows of sites of similar size. Tensors are `(sites, folds, rows)`, or have copies in the place of folds."""

    trained: Trained
    sites: Tensor  # their positions on the site axis
    copies: slice  # of the proxies
    values: dict[str, Tensor]
    weights: Tensor  # of sampling; zero on padding
    positions: Tensor  # of the rows at their site
    is_own: bool = True  # or else they are of another population
    people: Tensor | None = None  # kept by `Worlds.people`
    _generators: dict[Conditional, Generator] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.variables = self.trained.dcm.variables
        self.features = Features(self.variables, LazyCodes(self.variables, self.values))

    @cached_property
    def sizes(self) -> Tensor:
        """The people whom each row stands for. Their errors are independent, where a sampling weight's are one."""
        return (
            self.pick(self.trained.sizes[:, 0]).float()
            if self.is_own and self.trained.settings.dataset.counts
            else torch.ones(1, 1, 1)
        )

    def generator(self, conditional: Conditional) -> Generator:
        if conditional not in self._generators:
            whole = self.trained.proxies[conditional]
            self._generators[conditional] = view_members(
                whole, lambda p: (p[:, self.copies] if p.shape[1] > 1 else p)[self.sites]
            ).requires_grad_(False)
        return self._generators[conditional]

    def pick(self, by_row: Tensor) -> Tensor:
        """This block's part of a `(sites, rows)` tensor."""
        return take(by_row[self.sites], self.positions.flatten(1)).view_as(self.positions)

    def place(self, values: Tensor, by_row: Tensor) -> None:
        """The reverse of `pick`: write this block's `values` into a `(sites, rows, ...)` tensor."""
        present = self.weights > 0
        by_row[self.sites[:, None, None].expand_as(present)[present], self.positions[present]] = values[present]

    @property
    def numbers(self) -> Tensor:
        """A number for each row that no other row of the study has, wherever the site runs."""
        sites = self.trained.agreement.sites
        starts = dict(zip(sites, accumulate((each.rows for each in sites.values()), initial=0), strict=False))
        return torch.tensor([starts[name] for name in self.trained.sites])[self.sites, None, None] + self.positions


def own_rows(
    trained: Trained,
    width: int,
    cross_fitted: bool,
    draw: int | None = None,
    marked: Sequence[str] = (),
    only: Tensor | None = None,
) -> Iterator[Block]:
    """Each row with its fold's copy, or else with every copy and that copy's weight. `draw` picks an imputation.

    The `marked` columns have one value in all their missing cells, since a draw depends on the row's outcome.
    `only`, `(sites, rows)`, leaves the other rows out.
    """
    rows, folds = trained.rows, max(1, trained.copies.folds) if cross_fitted else 1
    values, names = rows.values[:, 0] if draw is None else trained.draws[:, draw], rows.columns
    for name in marked:
        gaps, shares = trained.seen[:, :, (at := names.index(name))].isnan(), trained.agreement.shares.get(name, [1])
        values, names = torch.cat([values, gaps], 1), (*names, GAP + name)
        values[:, at].masked_fill_(gaps[:, 0], shares.index(max(shares)))
    copies = slice(None) if not cross_fitted else slice(1, 1 + folds) if folds > 1 else slice(1)
    sizes = rows.counts.log2().ceil()
    for sites in ((sizes == size).nonzero()[:, 0] for size in sizes.unique()):
        units, sampling = trained.design[sites, :, : int(rows.counts[sites].max())].unbind(1)
        member = (units[:, None] % folds == torch.arange(folds)[:, None]) & (sampling[:, None] > 0)
        member = member if only is None else member & only[sites, None, : member.shape[-1]]
        order = member.argsort(dim=-1, descending=True, stable=True)[..., : int(member.sum(-1).max())]
        if cross_fitted:
            weights = member * sampling[:, None].float()
        else:
            scale = (sampling.sum(-1) / rows.counts[sites]).float()
            weights = rows.weights[sites, :, : member.shape[-1]] * scale[:, None, None] * member
        for part, positions in _pieces(order, width * weights.shape[1]):
            own = take(values[sites[part]], positions.flatten(1)).unflatten(-1, positions.shape[1:])
            held = weights[part].gather(-1, positions.expand(-1, weights.shape[1], -1))
            yield Block(trained, sites[part], copies, dict(zip(names, own.unbind(1), strict=True)), held, positions)


def other_rows(
    trained: Trained, table: Mapping[str, list[float]], width: int, cross_fitted: bool, shared_out: bool = True
) -> Iterator[Block]:
    """Rows from elsewhere, as if spread over the sites as the study's own rows are."""
    values, everyone = torch.tensor([*table.values()]), list(trained.agreement.sites)
    size, folds = values.shape[1], trained.copies.folds if cross_fitted else 1
    own = min(size, max(MOST_PAIRS // len(everyone), math.ceil(size / len(everyone)))) if shared_out else size
    starts = torch.tensor([everyone.index(name) * own for name in trained.sites])
    slots = torch.arange(math.ceil(own / folds) * folds).view(-1, folds).T
    order = (starts[:, None, None] + slots) % size
    weights = (slots < own) * (trained.design[:, 1].sum(-1).float() / own)[:, None, None]
    copies, sites = slice(1, 1 + folds) if cross_fitted else slice(None), torch.arange(len(starts))
    count = folds if cross_fitted else len(trained.copies)
    for (part, positions), (_, held) in zip(
        _pieces(order, width * count), _pieces(weights, width * count), strict=True
    ):
        cells = dict(zip(table, values[:, positions], strict=True))
        yield Block(trained, sites[part], copies, cells, held.expand(-1, count, -1), positions, is_own=False)


def _pieces(by_row: Tensor, width: int) -> Iterator[tuple[slice, Tensor]]:
    rows = max(1, CELLS // width)
    sites = max(1, rows // by_row.shape[-1])
    for part in (slice(start, start + sites) for start in range(0, len(by_row), sites)):
        yield from ((part, each) for each in by_row[part].split(rows, -1))

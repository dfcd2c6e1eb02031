"""The part of a run that the diagnostics look at, and how their warnings list names.

Tensors keep the site axis. A statistic sums over each site's own rows first, and only those sums meet.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcm_lightning.data import Numeric
from fedcm_lightning.federation.study import Study
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import view_members
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.structure import Conditional, input_width, proxy_conditionals
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.training.simulation import Trained

MOST_WORK, WORK_PER_COLUMN = 2**23, 32  # rows times the numbers that the networks read and write for each
ROWS_IN_ALL, FEWEST_ROWS, MOST_ROWS = 2**15, 48, 4096
FALSE_ALARM = 0.01  # the chance, for each kind of test over a whole run


@dataclass(frozen=True)
class Excerpt:
    """The main replica at the largest sites, with a random share of their rows.

    Missing and blurred cells hold the model's draw, given the rest of their row. If the model is right, such rows
    follow it exactly, whereas the cells as they were seen don't: they are selected, or noisy.
    """

    study: Study
    sites: tuple[str, ...]
    dcm: DCM
    proxies: dict[Conditional, Generator]  # of the study's graph, in causal order
    rows: Rows
    seen: Rows

    @classmethod
    def of(cls, trained: Trained) -> "Excerpt":
        rows, variables = trained.rows, trained.dcm.variables
        chain = proxy_conditionals(trained.study.graph, variables)
        work = sum(WORK_PER_COLUMN + input_width(variables, (each.column, *each.inputs)) for each in chain)
        most = min(ROWS_IN_ALL, max(FEWEST_ROWS, MOST_WORK // work))
        kept = rows.counts.argsort(descending=True, stable=True)[: most // FEWEST_ROWS].sort().values
        size = min(MOST_ROWS, most // len(kept))
        which = kept if len(kept) < len(rows.counts) else slice(None)

        def main(tensor: Tensor) -> Tensor:
            return tensor[which, :1]

        def first(values: Tensor) -> Rows:
            weights, counts = main(rows.weights[..., :size]), rows.counts[which].clamp(max=size)
            return Rows(rows.columns, main(values[..., :size]), weights, counts)

        proxies = {key: view_members(trained.proxies[key], main) for key in chain}
        sites = tuple(trained.sites[index] for index in kept)
        dcm = view_members(trained.dcm, main)
        return cls(trained.study, sites, dcm, proxies, first(rows.values), first(trained.seen))

    @property
    def variables(self) -> Variables:
        return self.dcm.variables

    def recording(self, names: Iterable[str]) -> Tensor:
        """One for each row of a site that records all these columns, and otherwise zero, `(sites, 1, rows)`."""
        needed = set(names)
        has = [all(self.study.sites[site].observed[name] for name in needed) for site in self.sites]
        return self.rows.weights * torch.tensor(has)[:, None, None]

    def rounded(self, name: str, values: Tensor) -> Tensor:
        """Encoded values, as whole numbers where the column holds those."""
        column = self.study.schema[name]
        if not isinstance(column, Numeric) or not column.integer:
            return values
        return (((values.double() * column.std + column.mean).round() - column.mean) / column.std).float()


def some(names: Iterable[str], most: int = 5) -> str:
    """Names for a warning.

    >>> some("ABCD", most=2)
    '"A", "B" and 2 more'
    """
    quoted = [f'"{name}"' for name in dict.fromkeys(names)]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")

"""The part of a run that the diagnostics look at.

Tensors keep the site axis. A statistic sums over each site's own rows first, and only those sums meet.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import M, view_members
from fedcm_lightning.models.rows import Rows, tally
from fedcm_lightning.models.structure import Conditional, input_width, proxy_conditionals, restarted
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.tables import Numeric
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.types.period import FIRST

MOST_WORK, WORK_PER_COLUMN = 2**23, 32  # rows times the numbers that the networks read and write for each
ROWS_IN_ALL, FEWEST_ROWS, MOST_ROWS = 2**15, 48, 4096
FALSE_ALARM = 0.01  # the chance, for each kind of test over a whole run


@dataclass(frozen=True)
class Subsample:
    """The sites' main models, with a random share of their rows.

    Missing and blurred cells hold the model's draw, given the rest of their row. If the model is right, such rows
    follow it exactly, whereas the cells as they were seen don't: they are selected, or noisy.
    """

    agreement: Agreement
    sites: tuple[str, ...]
    dcm: DCM
    proxies: dict[Conditional, Generator]  # of the study's graph, in causal order, without the sites' own slopes
    rows: Rows
    seen: Rows
    source: Sites

    @classmethod
    def of(cls, sites: Sites) -> "Subsample":
        """Its size follows from the agreement, so a site takes the same rows alone as beside the others."""
        trained = sites.trained
        _, size = _extent(trained.agreement, trained.dcm.variables)
        fewest, counts = sites.gate.smallest_count, trained.rows.counts
        # Rows are left out by the `fewest` at a time, or a sum over all of them would give the others away.
        counts = counts - ((counts - size).clamp(min=0) / fewest).ceil().long() * fewest

        def first(values: Tensor) -> Rows:
            values, present = (each[:, :1, ..., :size] for each in (values, trained.rows.unweighted().weights))
            values, present = (pad(each, (0, size - each.shape[-1])) for each in (values, present))
            if restarted(trained.dcm.variables):
                present = present * (values[:, :, trained.rows.columns.index(FIRST)] == 0)
            return Rows(trained.rows.columns, values, present * (torch.arange(size) < counts[:, None, None]), counts)

        def main(module: M) -> M:
            return view_members(module, lambda p: p[:, :1])

        chain = proxy_conditionals(trained.agreement.graph, trained.dcm.variables)
        proxies = {
            key: main(trained.proxies[key])
            for key in chain
            if key.column not in (trained.settings.dataset.negative_controls or ())
        }
        for path in (each.network.grown for each in proxies.values() if each.network.grown):
            path.own.data = path.own * (path.factors == 0).all(-1).unsqueeze(2)  # or sites that differ would seem alike
        rows, seen = first(trained.rows.values), first(trained.seen)
        return cls(trained.agreement, trained.sites, main(trained.dcm), proxies, rows, seen, sites)

    @property
    def variables(self) -> Variables:
        return self.dcm.variables

    @property
    def has_design(self) -> bool:
        """Whether the rows have sampling weights or clusters, so that they tell less than their number suggests."""
        return bool(self.source.settings.dataset.is_weighted or self.source.settings.dataset.cluster)

    @cached_property
    def weights(self) -> Tensor:
        """The sampling weights, `(sites, 1, rows)`, with a mean of one at each site. The model is of weighted rows."""
        weights = self._design[:, 1:].float() * self.rows.weights
        return weights * (self.rows.counts[:, None, None] / weights.sum(-1, keepdim=True).clamp(min=1e-30))

    def by_cluster(self, values: Tensor) -> Tensor:
        """From `(sites, ..., rows)` to the sums in each cluster, `(sites, ..., clusters)`."""
        if not self.source.settings.dataset.cluster:
            return values
        sums = tally(self._clusters, values.flatten(1, -2), int(self._clusters.max()) + 1)
        return sums.view(*values.shape[:-1], -1)

    @cached_property
    def _design(self) -> Tensor:
        design = self.source.trained.design[..., : len(self.rows)]
        return pad(design, (0, len(self.rows) - design.shape[-1]))

    @cached_property
    def _clusters(self) -> Tensor:
        return torch.stack([each.unique(return_inverse=True)[1] for each in self._design[:, :1]])

    def recording(self, names: Iterable[str]) -> Tensor:
        """One for each row of a site that records all these columns, and otherwise zero, `(sites, 1, rows)`."""
        needed = set(names)
        has = [all(self.agreement.sites[site].observed[name] for name in needed) for site in self.sites]
        return self.rows.weights * torch.tensor(has)[:, None, None]

    def common(self, terms: Tensor) -> Tensor:
        """`(sites, terms, rows)` without the terms that would set a few people apart."""
        return terms * self.source.telling(terms, self.rows.weights)

    def rounded(self, name: str, values: Tensor) -> Tensor:
        """Encoded values, as whole numbers where the column holds those."""
        column = self.agreement.schema[name]
        if not isinstance(column, Numeric) or not column.integer:
            return values
        return (((values.double() * column.std + column.mean).round() - column.mean) / column.std).float()


def examined(federation: Federation) -> Federation:
    """The sites that the checks read: all, unless that would leave each too few rows."""
    most, _ = _extent(federation.agreement, federation.variables)
    largest = sorted(federation.sites, key=lambda site: -federation.agreement.sites[site].rows)[:most]
    return federation.among([site for site in federation.sites if site in largest])


def is_population(agreement: Agreement, column: str) -> bool:
    """Whether it only says who comes to a site. Answers average over the real rows of such a column."""
    graph, node = agreement.graph, agreement.graph.node_of(column)
    return column in agreement.site_level or not (graph.parents(node) or len(graph.c_component(node)) > 1)


def _extent(agreement: Agreement, variables: Variables) -> tuple[int, int]:
    """The most sites, and the most rows of each."""
    chain = proxy_conditionals(agreement.graph, variables)
    work = sum(WORK_PER_COLUMN + input_width(variables, (each.column, *each.inputs)) for each in chain)
    most = min(ROWS_IN_ALL, max(FEWEST_ROWS, MOST_WORK // work))
    sites = min(len(agreement.sites), most // FEWEST_ROWS)
    return sites, min(MOST_ROWS, most // sites, agreement.largest)

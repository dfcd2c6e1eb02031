"""Local training in which the shared proxies learn from noisy releases alone. The others never leave the site."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.gate import Gate
from fedcm_lightning.gate.statistic import Sums
from fedcm_lightning.models.proxies import Batch, GroupedBatch, Proxies, ProxyStack
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.privacy.counts import Pooled, own_with_replicas, with_replicas
from fedcm_lightning.privacy.gradients import NoisyGradients
from fedcm_lightning.privacy.plan import Plan
from fedcm_lightning.tables.agreement import Agreement, SiteCounts
from fedcm_lightning.training.proxies import LocalTraining


class PrivateProxies(Proxies):
    add_noisy_gradients: Callable[[], None] | None = None

    @property
    def site_terms(self) -> dict[str, Tensor]:
        terms = {str(index): stack.network.site_term for index, stack in enumerate(self.stacks)}
        return {name: each.detach() for name, each in terms.items() if each is not None}

    def regularise(self) -> None:
        if self.add_noisy_gradients:
            self.add_noisy_gradients()
        super().regularise()


class PrivateTraining(LocalTraining):
    module = PrivateProxies
    proxies: PrivateProxies

    def __init__(self, plan: Plan, tables: Mapping[str, pd.DataFrame], device: torch.device, gate: Gate) -> None:
        super().__init__(_with_own_gaps(plan.agreement, tables), plan.settings, list(tables), device, gate)
        self.plan, self._public = plan, dict[ProxyStack, Batch]()

    def load(self, tables: Mapping[str, pd.DataFrame]) -> None:
        super().load(tables)
        if by_rows := [stack for stack in self.proxies.shared_stacks if not stack.signature.cells]:
            self.proxies.add_noisy_gradients = NoisyGradients(self.plan, by_rows, self.sites, self.seen.parts[0]).add

    def learn_from(self, pooled: Pooled, own: Sums) -> None:
        """`own` are the noisy counts that these sites released. Each table becomes `(sites, copies, levels, cells)`."""
        seed, replicas, self._shares = self.settings.seed, self.copies.replicas, dict[Conditional, Tensor]()
        apart = {each for stack in self.proxies.stacks if stack.signature.site_terms for each in stack.conditionals}
        for index, ((each, shape), (cells, sd)) in enumerate(zip(self.plan.tables.items(), pooled, strict=True)):
            total, rows = torch.tensor(cells).view(shape[0], -1), self.agreement.contributions(each.column, each.inputs)
            with seeded(seed, "private counts", index):
                shares = [with_replicas(total, sd, replicas) / sum(rows.values())] * len(self.sites)
            for place, site in enumerate(self.sites):
                if each in apart and rows[site]:
                    counts, share = own[str(index)][place].float().view_as(total), rows[site] / sum(rows.values())
                    with seeded(seed, "private counts", index, site):
                        shares[place] = (
                            own_with_replicas(counts, total, share, self.plan.count_sd, replicas) / rows[site]
                        )
            self._shares[each] = torch.stack(shares)

    def batches(self, round_: int) -> Iterator[list[Batch | GroupedBatch]]:
        for step in super().batches(round_):
            pairs = zip(self.proxies.active, step, strict=True)
            yield [self._without_rows(stack, batch) if stack.signature.shared else batch for stack, batch in pairs]

    def _without_rows(self, stack: ProxyStack, batch: Batch | GroupedBatch) -> Batch:
        """Noisy counts in the place of the exact ones; or nothing, where the gradient comes with noise."""
        assert isinstance(batch, Batch)
        if stack not in self._public:
            self._public[stack] = (
                batch._replace(codes=self._table(stack, batch.codes.shape[-1]))
                if stack.signature.cells
                else Batch(*(torch.zeros_like(each[:, :1, ..., :1]) for each in (batch.dense, *batch[1:])))
            )
        return self._public[stack]

    def _table(self, stack: ProxyStack, cells: int) -> Tensor:
        shares = [self._shares[each] for each in stack.conditionals]
        return torch.cat([pad(each, (0, cells - each.shape[-1])) for each in shares]).to(stack.rows.device)


def gaps_note(agreement: Agreement, tables: Mapping[str, pd.DataFrame]) -> list[Finding]:
    """A warning for the sites' own run folders. It isn't sent."""
    note = Finding(
        "private_gaps",
        "Under differential privacy, shared mechanisms learn only from rows that have all their columns. "
        "Some cells are missing, and if the outcome decides which, the estimates are biased.",
    )
    return [note] if agreement.shared and any(table.isna().any(axis=None) for table in tables.values()) else []


def _with_own_gaps(agreement: Agreement, tables: Mapping[str, pd.DataFrame]) -> Agreement:
    """A private summary says that no cell is missing. The site knows better, and its own proxies need to."""

    def marked(site: SiteCounts, table: pd.DataFrame) -> SiteCounts:
        gaps = {name: cells for name, cells in site.observed.items() if cells and table[name].isna().any()}
        # Never zero: that would mean an absent column, which changes the shared proxies' weights.
        return SiteCounts(site.rows, site.observed | {name: max(1, site.rows - 1) for name in gaps})

    return replace(
        agreement, sites=agreement.sites | {name: marked(agreement.sites[name], each) for name, each in tables.items()}
    )

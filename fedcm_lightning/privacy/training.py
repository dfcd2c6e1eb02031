"""Local training in which the shared proxies learn from noisy releases alone. The others never leave the site."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcm_lightning.federation.local import LocalTraining
from fedcm_lightning.federation.study import Site, Study
from fedcm_lightning.models.proxies import Bank, Batch, Proxies
from fedcm_lightning.privacy.counts import Pooled, with_replicas
from fedcm_lightning.privacy.gradients import NoisyGradients
from fedcm_lightning.privacy.plan import Plan
from fedcm_lightning.randomness import seeded


class PrivateProxies(Proxies):
    def __init__(self, plain: Proxies, add_noisy_gradients: Callable[[], None]) -> None:
        super().__init__(plain.banks, plain.proximal)
        self.objective, self.add_noisy_gradients = plain.objective, add_noisy_gradients

    def regularise(self) -> None:
        self.add_noisy_gradients()
        super().regularise()


class PrivateTraining(LocalTraining):
    def __init__(self, plan: Plan, tables: Mapping[str, pd.DataFrame], device: torch.device, pooled: Pooled) -> None:
        super().__init__(_with_own_gaps(plan.study, tables), tables, plan.settings, device)
        with seeded(self.settings.seed, "private counts"):
            self._counts = {
                each: with_replicas(torch.tensor(cells).view(shape[0], -1), sd, self.settings.intervals.replicas)
                for (each, shape), (cells, sd) in zip(plan.tables.items(), pooled, strict=True)
            }
        self._public: dict[Bank, Batch] = {}
        if by_rows := [bank for bank in self.proxies.shared_banks if not bank.kind.cells]:
            self.proxies = PrivateProxies(self.proxies, NoisyGradients(plan, by_rows, self.sites, self.seen).add)

    def batches(self, round_: int) -> Iterator[list[Batch]]:
        for step in super().batches(round_):
            pairs = zip(self.proxies.active, step, strict=True)
            yield [self._without_rows(bank, batch) if bank.kind.shared else batch for bank, batch in pairs]

    def _without_rows(self, bank: Bank, batch: Batch) -> Batch:
        """The pooled noisy counts in the place of the site's own; or nothing, where the gradient comes with noise."""
        if bank not in self._public:
            self._public[bank] = (
                batch._replace(codes=self._shares(bank, batch.codes.shape[-1]))
                if bank.kind.cells
                else Batch(*(torch.zeros_like(each[:, :1, ..., :1]) for each in batch))
            )
        return self._public[bank]

    def _shares(self, bank: Bank, cells: int) -> Tensor:
        counts = [self._counts[each] for each in bank.conditionals]
        padded = torch.stack([pad(each, (0, cells - each.shape[-1])) for each in counts])
        return padded.repeat_interleave(bank.sites, 0).to(bank.rows.device) / bank.rows


def gaps_note(study: Study, tables: Mapping[str, pd.DataFrame]) -> list[str]:
    """A warning for the sites' own run folders. It isn't sent."""
    note = (
        "Under differential privacy, shared mechanisms learn only from rows that have all their columns. "
        "Some cells are missing, and if the outcome decides which, the estimates are biased."
    )
    return [note] if study.shared and any(table.isna().any(axis=None) for table in tables.values()) else []


def _with_own_gaps(study: Study, tables: Mapping[str, pd.DataFrame]) -> Study:
    """A private summary says that no cell is missing. The site knows better, and its own proxies need to."""

    def marked(site: Site, table: pd.DataFrame) -> Site:
        gaps = {name: cells for name, cells in site.observed.items() if cells and table[name].isna().any()}
        # Never zero: that would mean an absent column, which changes the shared proxies' weights.
        return Site(site.rows, site.observed | {name: max(1, site.rows - 1) for name in gaps})

    return replace(study, sites=study.sites | {name: marked(study.sites[name], each) for name, each in tables.items()})

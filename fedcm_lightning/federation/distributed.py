"""A simulation whose sites are dealt to several processes, each of which runs the same study."""

from collections.abc import Sequence
from dataclasses import replace

from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import Statistic, Sums
from fedcm_lightning.storage.format import contents_of, from_contents, joined_contents
from fedcm_lightning.training.ranks import Ranks
from fedcm_lightning.training.stages import Stages


class Distributed(Batched):
    """From the agreement until the causal models are trained. Each process then holds the whole run."""

    def __init__(self, local: Sites, whole: Sites, ranks: Ranks) -> None:
        super().__init__(local)
        self.whole, self.ranks, self.sites = whole, ranks, whole.names

    def total(self, statistic: Statistic) -> Sums:
        return self.local.gate.total(statistic, self.local, self._added)

    def finish(self, stages: Stages, notes: Sequence[Finding]) -> None:
        super().finish(stages, notes)
        own, parts = self.local.trained, self.ranks.gathered(contents_of(self.local.trained))
        joined = from_contents(joined_contents(parts, self.sites), own.settings)
        self.local = Sites.of(replace(joined, history=own.history, device=own.device), self.local.gate)
        self.local.held_out, self.local.people_held_out = self.whole.held_out, self.whole.people_held_out
        self.ranks = Ranks()

    def _added(self, own: Sums) -> Sums:
        parts = self.ranks.gathered(own)
        return {name: sum((each[name] for each in parts[1:]), parts[0][name]) for name in own}

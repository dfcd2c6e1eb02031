"""All sites in one process, along a tensor axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.decisions import Agreed, Decision
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import BySite, Statistic, Sums, Tallied
from fedcm_lightning.training.trained import Trained

if TYPE_CHECKING:  # a finished run answers questions without Lightning
    from fedcm_lightning.training.stage import Stage
    from fedcm_lightning.training.stages import Stages


class Batched(Federation):
    def __init__(self, local: Sites) -> None:
        self.local, self.sites, self.settings = local, local.names, local.settings

    @classmethod
    def of(cls, trained: Trained) -> Batched:
        """The sites of a finished run."""
        federation = cls(Sites.of(trained))
        federation.agreement = trained.agreement
        return federation

    def announce(self, decision: Decision) -> None:
        self.local.follow(decision)
        if isinstance(decision, Agreed):
            self.agreement, self.settings = self.local.agreement, self.local.settings

    def stage(self, name: str) -> Stage:
        return self.local.stage(name)

    def finish(self, stages: Stages, notes: Sequence[Finding]) -> None:
        self.local.finish(stages)

    def by_site(self, statistic: Statistic) -> BySite:
        return self.local.gate.by_site(statistic, self.local)

    def total(self, statistic: Statistic) -> Sums:
        return self.local.gate.total(statistic, self.local)

    def tally(self, statistic: Statistic) -> dict[str, Tallied]:
        return self.local.gate.tally(statistic, self.local)

    def among(self, sites: Sequence[str]) -> Federation:
        return self if tuple(sites) == self.sites else Batched.of(self.local.trained.among(sites))

"""The one interface between a study and its sites, whatever carries the messages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.federation.decisions import Decision, Grown
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import BySite, Statistic, Sums, Tallied
from fedcm_lightning.models.variables import Variables, variables_for
from fedcm_lightning.tables.agreement import Agreement

if TYPE_CHECKING:  # a finished run answers questions without Lightning
    from fedcm_lightning.study import Study
    from fedcm_lightning.training.stage import Stage
    from fedcm_lightning.training.stages import Stages


class Federation(ABC):
    """`batched.Batched` holds all sites in this process, and `deployment.remote.Remote` sends each a message."""

    sites: tuple[str, ...]
    settings: Settings
    columns: Sequence[str] | None = None  # of the study; None for all that the sites have
    agreement: Agreement  # once it has been announced

    @abstractmethod
    def announce(self, decision: Decision) -> None: ...

    @abstractmethod
    def stage(self, name: str) -> Stage:
        """A stage whose every round has all sites take their local steps."""

    @abstractmethod
    def finish(self, stages: Stages, notes: Sequence[Finding]) -> None:
        """Have each site train its causal model."""

    @abstractmethod
    def total(self, statistic: Statistic) -> Sums: ...

    @abstractmethod
    def by_site(self, statistic: Statistic) -> BySite:
        """Of a statistic that leaves as a line or as a description."""

    @abstractmethod
    def tally(self, statistic: Statistic) -> dict[str, Tallied]:
        """Of a statistic that leaves as labels."""

    @abstractmethod
    def among(self, sites: Sequence[str]) -> Federation:
        """Some of the sites of a finished study."""

    def settled(self, study: Study) -> tuple[Agreement, list[Finding]]:
        """`study.settle()`, wherever the sites' summaries may be read."""
        return study.settle()

    def grown(self, study: Study) -> Grown:
        """`study.grow()`, wherever its sums may be read."""
        return study.grow()

    @property
    def has_totals(self) -> bool:
        """Whether these sites are enough for any statistic's total to be read."""
        return True

    def consenting(self, consent: str) -> Federation:
        """The sites of a finished study whose policy admits statistics of this kind."""
        return self

    @cached_property
    def variables(self) -> Variables:
        return variables_for(self.agreement, self.settings)

"""The one interface between a study and its sites, whatever carries the messages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from fedcm_lightning.agreement import Agreement
from fedcm_lightning.federation.decisions import Decision
from fedcm_lightning.federation.statistic import BySite, Statistic, Sums
from fedcm_lightning.models.variables import Variables, variables_for
from fedcm_lightning.settings import Settings

if TYPE_CHECKING:  # a finished run answers questions without Lightning
    from fedcm_lightning.training.stages import Stage, Stages


class Federation(ABC):
    """`batched.Batched` holds all sites in this process, and `deployment.remote.Remote` sends each a message."""

    sites: tuple[str, ...]
    settings: Settings
    agreement: Agreement  # once it has been announced

    @abstractmethod
    def announce(self, decision: Decision) -> None: ...

    @abstractmethod
    def stage(self, name: str) -> Stage:
        """A stage whose every round has all sites take their local steps."""

    @abstractmethod
    def finish(self, stages: Stages, notes: Sequence[str]) -> None:
        """Have each site train its causal model."""

    @abstractmethod
    def by_site(self, statistic: Statistic) -> BySite: ...

    @abstractmethod
    def among(self, sites: Sequence[str]) -> Federation:
        """Some of the sites of a finished study."""

    @property
    def per_site(self) -> bool:
        """Whether `by_site` can be asked. Under secure aggregation it can't, and callers make do with `total`."""
        return True

    def consenting(self, consent: str) -> Federation:
        """The sites of a finished study whose policy admits statistics of this kind."""
        return self

    def total(self, statistic: Statistic) -> Sums:
        return self.by_site(statistic).total()

    @cached_property
    def variables(self) -> Variables:
        return variables_for(self.agreement, self.settings)

"""What a study tells its sites.

A site that follows them in order, with the rounds between, stands where the study does.
"""

from typing import Any, Literal

from fedcm_lightning.config.section import Section
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.growth.regression import Fit


class Agreed(Section):
    """The graph and the schema."""

    type: Literal["agreed"] = "agreed"
    graph: str
    agreed: dict[str, Any]

    @classmethod
    def on(cls, agreement: Agreement) -> "Agreed":
        return cls(graph=agreement.partial.to_text(), agreed=agreement.to_dict())

    def agreement(self) -> Agreement:
        return Agreement.from_dict(PartialGraph.parse(self.graph), self.agreed)


class Pooled(Section):
    """Each table of counts of a private study: its noisy cells summed over the sites, and their noise's deviation."""

    type: Literal["pooled"] = "pooled"
    counts: list[tuple[list[float], float]]


class Ended(Section):
    """A stage is over. To a remote site, its last aggregate comes with this."""

    type: Literal["ended"] = "ended"
    stage: str
    rounds: int
    plateau: int | None


class Sorted(Section):
    """The kinds of an image column. Where its encoder isn't shared there are no `centres`."""

    type: Literal["sorted"] = "sorted"
    column: str
    centres: list[list[float]] | None = None
    evidence: float = 0.0


class Tuned(Section):
    """The strength of decay for each conditional of each shared stack."""

    type: Literal["tuned"] = "tuned"
    strengths: dict[int, list[int]]


class Grown(Section):
    """The terms of the shared proxies. Each site grows those of the others."""

    type: Literal["grown"] = "grown"
    fits: list[Fit]
    seal: str | None = None  # of the site that chose them. A term of the coordinator's choice could be one person's.
    information: str | None = None  # that of the fits' `varying` terms, where only the sites may read it


Decision = Agreed | Grown | Pooled | Ended | Sorted | Tuned

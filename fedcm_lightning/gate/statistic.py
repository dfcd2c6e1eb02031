"""The seam for all that a site says about its rows besides its weights.

A statistic computes and declares. It releases nothing: `gate.Gate` reads the declarations, and decides what leaves.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel
from torch import Tensor

from fedcm_lightning.tables.labels import Level

if TYPE_CHECKING:
    from fedcm_lightning.estimands.estimand import Condition
    from fedcm_lightning.federation.sites import Sites

STATISTICS: dict[str, type["Statistic"]] = {}

Sums = dict[str, Tensor]


@dataclass(frozen=True)
class Sum:
    """Sums over some of each site's rows. Tensors lead with the site axis.

    Attributes:
        value: The sums.
        people: How many people each rests on. It may lack the last axes of `value`.
        parts: Along one more axis, the people in each group that could be told apart within it, as a trial's arms can.
        bound: The most that adding or removing one person changes `value` by, as a length.
        share: Of its statistic's privacy budget, against the others'. By default all get the same noise.
        equations: Where there are so many sums that a few people's cells could be solved for, the people that takes.
        rows: Where the sums along the second axis are over subgroups, their rows, `(sites, sums, rows)`. A site
            withholds them all if one is too like an earlier one.
    """

    value: Tensor
    people: Tensor
    parts: Tensor | None = None
    bound: float = math.inf
    share: float | None = None
    equations: Tensor | float = 0.0
    rows: Tensor | None = None


@dataclass(frozen=True)
class Counts(Sum):
    """Counts that could be subtracted from each other, each with its `people`. They are rounded, and not withheld.

    `parts`, `(sites, groups)`, are disjoint groups that all of them are made of. If none is small, they are exact.
    """


class Described(NamedTuple):
    """Each site's JSON, from `coarsening` or `anchored`, in which nothing rests on a few people. None is no reply."""

    by_site: list[Any]


class Tally(NamedTuple):
    """At each site, the people who have each label."""

    by_site: list[dict[Level, int]]


class Tallied(NamedTuple):
    """The labels that enough people have, with about how many; and the people who have others, as far as told."""

    counts: dict[Level, int]
    others: int


Entry = Sum | Described | Tally
Computed = Mapping[str, Entry]


class Subject(NamedTuple):
    """What a statistic of an answer is about. A site compares it with the question that it approved."""

    treatments: tuple[str, ...] = ()
    outcomes: tuple[str, ...] = ()
    selections: tuple[tuple["Condition", ...], ...] = ()  # each picks the rows that meet all its conditions
    brings_rows: bool = False  # of the asker's, at which the site evaluates its mechanisms


class Statistic(BaseModel, extra="forbid"):
    """A named function of one site's rows. Its fields are its arguments, which travel to the sites as JSON."""

    name: ClassVar[str]
    consent: ClassVar[Literal["study", "discovery", "checks", "answers"]] = "checks"  # the policy's key that admits it
    # Under secure aggregation: only the "total" is read; the coordinator may read each site's "line" too; each site's
    # "description" is read by the site that works out the agreement; or that site pools the sites' "labels".
    leaves_as: ClassVar[Literal["total", "line", "description", "labels"]] = "total"
    precedes_agreement: ClassVar[bool] = False  # then even its total is read by that site alone

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls):
            STATISTICS[cls.name] = cls

    def __call__(self, sites: "Sites") -> Computed:
        """For each of the sites that `sites` holds."""
        raise NotImplementedError

    def subject(self) -> Subject:
        """Of each statistic whose `consent` is "answers"."""
        raise NotImplementedError

    def multiplier(self, sites: "Sites") -> float | None:
        """Under a privacy budget: its noise over its sensitivity, or None if the budget has no share for it."""
        return None

    def sent(self, sites: "Sites", sums: Sums) -> None:
        """Under a privacy budget: called with the sites' noisy sums, which they may go on to use."""

    def vet(self, described: Mapping[str, Any]) -> None:
        """At a coordinator: raise ValueError if one site's JSON is impossible."""


@dataclass(frozen=True)
class BySite:
    """What `sites` released, along the first axis."""

    sites: tuple[str, ...]
    sums: Sums
    described: dict[str, list[Any]]

    def __getitem__(self, name: str) -> Tensor:
        return self.sums[name]

    def total(self) -> Sums:
        return {name: each.sum(0) for name, each in self.sums.items()}

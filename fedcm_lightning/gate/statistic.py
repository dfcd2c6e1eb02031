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

NOISE = "/noise"  # after the name of a `Blurred` entry: the variance of its noise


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

    def cpu(self) -> "Sum":
        return type(self)(**{key: each.cpu() if hasattr(each, "cpu") else each for key, each in vars(self).items()})


@dataclass(frozen=True)
class Counts(Sum):
    """Counts that could be subtracted from each other, each with its `people`. They are rounded, and not withheld.

    `parts`, `(sites, groups)`, are disjoint groups that all of them are made of. If none is small, they are exact.
    """


@dataclass(frozen=True)
class Blurred:
    """A table of sums too large and too interlocked to say which of its cells, or of their differences, are small.

    Each cell gets noise, as if `smallest_count` more people were in it.

    Attributes:
        value: The sums over all the sites that are held, without a site axis.
        people: At each site, those whom the whole table rests on.
        steps: What one of a site's people adds to a cell, roughly. After the site axis it broadcasts to `value`.
    """

    value: Tensor
    people: Tensor
    steps: Tensor


@dataclass(frozen=True)
class CrossProducts:
    """Of a regression's terms, over all the sites that are held. They hold nothing of the column that is modelled.

    Noise would make them useless, and they have small cells. So they leave only in a statistic that is `sealed`.
    """

    value: Tensor
    people: Tensor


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


Entry = Sum | Blurred | CrossProducts | Described | Tally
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
    sealed: ClassVar[bool] = False  # whether even its total is read by that site alone
    precedes_agreement: ClassVar[bool] = False
    by_group: ClassVar[bool] = True  # whether a finished run works it out for sites of similar size at a time
    on_device: ClassVar[bool] = False  # whether it does so on its device, since the networks' products are the work

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.sealed |= cls.precedes_agreement
        if "name" in vars(cls):
            STATISTICS[cls.name] = cls

    def __call__(self, sites: "Sites") -> Computed:
        """For each of the sites that `sites` holds."""
        raise NotImplementedError

    def subject(self) -> Subject:
        """Of each statistic whose `consent` is "answers"."""
        raise NotImplementedError

    def blur_keys(self) -> list[str]:
        """Each seeds an equal share of the blur. Averaging replies leaves a share whose key they have in common, and
        subtracting them leaves one whose keys differ."""
        return [self.model_dump_json()]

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


def under(sums: Mapping[str, Tensor], prefix: object) -> Sums:
    """The entries whose names start with `prefix` and a slash, without those."""
    return {name.partition("/")[2]: each for name, each in sums.items() if name.startswith(f"{prefix}/")}


def blur_in(sums: Sums, name: str) -> float:
    """The variance of the noise in the first part of an entry that was `Blurred`. Sums that never left have none."""
    return float(sums[name + NOISE].flatten()[0]) if name + NOISE in sums else 0.0

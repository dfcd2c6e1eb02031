"""The seam for all that a site says about its rows besides its weights, and the one policy that releases it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

if TYPE_CHECKING:
    from fedcm_lightning.federation.sites import Sites

STATISTICS: dict[str, type["Statistic"]] = {}

Sums = dict[str, Tensor]


class Sum(NamedTuple):
    """Sums over some of a site's rows, with the number of `rows` behind each. Both lead with the site axis."""

    value: Tensor
    rows: Tensor


class Counts(NamedTuple):
    """Counts of rows that could be subtracted from each other."""

    value: Tensor


Computed = Mapping[str, Tensor | Sum | Counts | list[Any]]


class Statistic(BaseModel, extra="forbid"):
    """A named function of one site's rows. Its fields are its arguments, which travel to the sites as JSON."""

    name: ClassVar[str]
    consent: ClassVar[Literal["study", "discovery", "checks", "answers"]] = "checks"  # the policy's key that admits it
    noised: ClassVar[bool] = False  # whether it adds the noise that a private study's budget accounts for

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls):
            STATISTICS[cls.name] = cls

    def __call__(self, sites: "Sites") -> Computed:
        """For each of the sites that `sites` holds, along the first axis.

        A plain tensor rests on all of a site's rows. A list holds each site's JSON, and keeps the small-count rule by
        itself.
        """
        raise NotImplementedError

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


def release(statistic: Statistic, sites: "Sites") -> BySite:
    """The small-count rule: a sum over too few rows is withheld as zero, and counts go out in multiples of that few."""
    smallest, sums, described = sites.smallest_count, {}, {}
    with torch.no_grad():
        computed = statistic(sites)
    for name, each in computed.items():
        if isinstance(each, list):
            described[name] = each
        elif isinstance(each, Counts):
            sums[name] = (each.value.double() / smallest).round() * smallest
        elif isinstance(each, Sum):
            enough = (each.rows >= smallest).view(*each.rows.shape, *[1] * (each.value.dim() - each.rows.dim()))
            sums[name] = each.value.double().where(enough, 0.0)
        else:
            sums[name] = each.double()
    return BySite(sites.names, {name: each.detach().cpu() for name, each in sums.items()}, described)

"""The gate: the one place that decides what leaves a site, in a simulation as on a site's own machine.

It fixes whatever selects rows, and takes each statistic through the same steps: consent, then noise or the small-count
rule. `deployment.site_gate.SiteGate` adds what only a real site has: a policy, approvals, a memory and encryption.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedcm_lightning.config.randomness import derive
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import PolicyError
from fedcm_lightning.gate import noise, small_counts
from fedcm_lightning.gate.statistic import (
    NOISE,
    Blurred,
    BySite,
    CrossProducts,
    Described,
    Entry,
    Statistic,
    Sum,
    Sums,
    Tallied,
    Tally,
)
from fedcm_lightning.tables.people import People

if TYPE_CHECKING:
    from fedcm_lightning.federation.sites import Sites

MOST_DRAWS = 8  # sites of a simulation that each draw their own blur; more share one draw
GRID = 0.125  # standard deviations, between the values at which rows may be counted


class Gate:
    """Of all the sites in this process.

    Attributes:
        smallest_count: The fewest people that anything may rest on. Under a budget, noise protects them instead.
        pools: Whether only the total over the sites is read, so that the small-count rule is for that.
        noisy: Whether a privacy budget has to cover all that leaves.
        secret: The seed of whatever selects rows. No coordinator knows a real site's.
        common_secret: The same, for what the sites must select alike.
    """

    def __init__(self, smallest_count: int, pools: bool, noisy: bool, secret: int, common_secret: int) -> None:
        self.smallest_count, self.pools, self.noisy = 1 if noisy else smallest_count, pools, noisy
        self.secret, self.common_secret = secret, common_secret

    @classmethod
    def of(cls, settings: Settings, finished: bool = False) -> Gate:
        """A simulation's. No budget covers a `finished` run, whose holder has its rows."""
        privacy, noisy = settings.privacy, settings.private and not finished
        return cls(privacy.smallest_count, privacy.secure_aggregation, noisy, settings.seed, settings.seed)

    # What selects rows

    def units(self, clusters: pd.Series) -> np.ndarray:
        """A number for each row's cluster, which decides its fold. It is the same at every site."""
        codes, labels = pd.factorize(clusters)
        key = str(self.common_secret).encode()
        hashes = (hashlib.blake2b(each.encode(), key=key, digest_size=6).digest() for each in labels)
        return np.array([int.from_bytes(each) for each in hashes])[codes]

    def held_out(self, site: str, units: pd.Series, share: float) -> np.ndarray:
        """Which rows are kept from training: whole units, by the `smallest_count` at a time."""
        if not share:
            return np.zeros(len(units), bool)
        codes, distinct = pd.factorize(units)
        order = np.random.default_rng(derive(self.secret, "holdout", site)).permutation(len(distinct))
        return order[codes] < int(share * len(order)) // self.smallest_count * self.smallest_count

    def smallest_batch(self, folds: int) -> int:
        """Two copies of a proxy differ by one fold of a batch."""
        return self.smallest_count * max(1, folds) if self.smallest_count > 1 else 1

    def on_grid(self, value: float, side: int = 0) -> float:
        """The nearest value, or the next on one `side`. A limit that could slide would pass one row at a time."""
        if self.smallest_count == 1 or not math.isfinite(value):
            return value
        return (round, math.ceil, math.floor)[side](value / GRID) * GRID

    def admit_training(self, people: Mapping[str, People]) -> None:
        """An update rests on all of a site's people, and an average on all the sites'."""
        counts = [each.count for each in people.values()]
        if not self.noisy and (sum(counts) if self.pools else min(counts)) < self.smallest_count:
            whose = "the sites have" if self.pools else "without secure aggregation a site may not have"
            raise PolicyError(f"the smallest count is {self.smallest_count}, and {whose} fewer people than that")

    def admit_rows(self, present: pd.DataFrame, design: pd.DataFrame, people: People, held_out: np.ndarray) -> None:
        """The cells that a study uses. A simulation doesn't remember those of earlier ones."""

    def parties(self, sites: Sites) -> int:
        """The sites of the study, also before they have agreed."""
        return len(sites.agreement.sites if hasattr(sites, "agreement") else sites.names)

    def fresh(self, sites: Sites, rows: Tensor) -> bool:
        """Whether some sets of rows, `(sites, sets, rows)`, all differ enough from those of earlier releases."""
        return True

    # What leaves

    def entries(self, statistic: Statistic, sites: Sites) -> dict[str, Entry]:
        """The statistic, with its noise if it gets any."""
        multiplier = statistic.multiplier(sites) if self.noisy else None
        if self.noisy and multiplier is None:
            raise PolicyError(f"differential privacy doesn't cover this request ({statistic.name})")
        with torch.no_grad():
            entries = sites.computed(statistic)
        if blurred := {name: each for name, each in entries.items() if isinstance(each, Blurred)}:
            keys = [hashlib.blake2b(each.encode()).hexdigest() for each in statistic.blur_keys()]
            for name, table in blurred.items():
                entries[name], entries[name + NOISE] = self._blurred(table, sites, [key + name for key in keys])
        for name, entry in entries.items():
            if isinstance(entry, CrossProducts) and statistic.sealed:
                entries[name] = Sum(entry.value[None], entry.people.sum()[None])
        for name, each in _sums(entries).items():
            if each.rows is not None:
                entries[name] = replace(each, people=each.people * self.fresh(sites, each.rows))
        if multiplier is not None:
            entries |= (noised := _noised(_sums(entries), multiplier))
            statistic.sent(sites, {name: each.value for name, each in noised.items()})
        return entries

    def _blurred(self, entry: Blurred, sites: Sites, keys: list[str]) -> tuple[Sum, Sum]:
        """With its noise, and that noise's variance. The sites of a pool share it out."""
        share = (self.smallest_count > 1) / (self.parties(sites) if self.pools else 1)
        value, variances, names = entry.value.double(), entry.steps.square() * self.smallest_count * share, sites.names
        total, people = variances.sum(0, keepdim=True), entry.people.sum()[None]
        for site, variance in zip(names, variances if len(names) <= MOST_DRAWS else total, strict=False):
            for key in keys:
                random = np.random.default_rng(derive(self.secret, "blur", site, key))
                noise = torch.from_numpy(random.standard_normal(value.shape, np.float32))
                value = value + (variance / len(keys)).sqrt() * noise
        return Sum(value[None], people), Sum(total, people)

    def by_site(self, statistic: Statistic, sites: Sites) -> BySite:
        if self.pools and statistic.leaves_as not in ("line", "description"):
            raise PolicyError(f"under secure aggregation only the total of {statistic.name} is read")
        return self.alone(self.entries(statistic, sites), sites)

    def total(self, statistic: Statistic, sites: Sites, add: Callable[[Sums], Sums] = dict) -> Sums:
        """A deployment takes these same steps, and adds under encryption. `add` brings in other processes' sites."""
        entries = self.entries(statistic, sites)
        if not self.pools or self.smallest_count == 1:
            return add(self.alone(entries, sites).total())
        sums, cleared = small_counts.opened(add(_added(self.terms(entries))), self.smallest_count)
        pools = add(_added(self.pool(entries, cleared)))
        return {name: each + pools.get(name, 0.0) for name, each in sums.items()}

    def tally(self, statistic: Statistic, sites: Sites) -> dict[str, Tallied]:
        fewest = self.smallest_count if self.pools else 1  # or else each site has applied it
        return {
            name: Tallied(*small_counts.common(self.told(cast(Tally, each)), fewest))
            for name, each in self.entries(statistic, sites).items()
        }

    def alone(self, entries: Mapping[str, Entry], sites: Sites) -> BySite:
        """What may be read of each site by itself."""
        sums = {name: small_counts.alone(each, self.smallest_count).cpu() for name, each in _sums(entries).items()}
        described = {name: each.by_site for name, each in entries.items() if isinstance(each, Described)}
        return BySite(sites.names, sums, described)

    def terms(self, entries: Mapping[str, Entry]) -> Sums:
        return small_counts.terms(_sums(entries), self.smallest_count)

    def pool(self, entries: Mapping[str, Entry], cleared: Mapping[str, Tensor]) -> Sums:
        return small_counts.pool(_sums(entries), cleared, self.smallest_count)

    def told(self, tally: Tally) -> list[dict]:
        """Without a pool, each site tells only its own common labels, and counts the others as None."""
        if self.pools:
            return tally.by_site
        own = (small_counts.common([each], self.smallest_count) for each in tally.by_site)
        return [counts | {None: others} for counts, others in own]


def _sums(entries: Mapping[str, Entry]) -> dict[str, Sum]:
    return {name: each for name, each in entries.items() if isinstance(each, Sum)}


def _added(terms: Sums) -> Sums:
    return {name: each.sum(0).cpu() for name, each in terms.items()}


def _noised(sums: Mapping[str, Sum], multiplier: float) -> dict[str, Sum]:
    """One Gaussian mechanism over all the sums. How many people they rest on is then no longer told."""
    if not all(math.isfinite(each.bound) for each in sums.values()):
        raise PolicyError("differential privacy doesn't cover a sum that one person can move without bound")
    shares = {name: each.bound**2 if each.share is None else each.share for name, each in sums.items()}
    found = {}
    for name, each in sums.items():
        sd = each.bound and multiplier * each.bound * math.sqrt(sum(shares.values()) / shares[name])
        value = each.value.double() + torch.from_numpy(noise.gaussian(sd, *each.value.shape))
        found[name] = Sum(value, torch.ones(len(value)))
    return found

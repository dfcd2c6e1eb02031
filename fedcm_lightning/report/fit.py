"""How close each site's generated rows are to its real ones."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch.nn.functional import normalize, pad

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.diagnostics.comparison import Comparison, compare
from fedcm_lightning.diagnostics.metrics import level_counts
from fedcm_lightning.diagnostics.subsample import Subsample, examined
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Counts, Statistic, Sum
from fedcm_lightning.tables import ColumnType, Numeric
from fedcm_lightning.tables.agreement import Agreement

MOST_LOGGED = 2000  # distances of single sites
BINS = 20
REACH = 2.8  # standard deviations


def bin_edges(column: Numeric) -> np.ndarray:
    """In the column's units. The agreed moments set them, so that no real extreme shows."""
    low = max(column.mean - REACH * column.std, -np.inf if column.low is None else column.low)
    high = min(column.mean + REACH * column.std, np.inf if column.high is None else column.high)
    width = (high - low) / BINS
    if column.integer:
        low, width = np.round(low) - 0.5, np.ceil(width)
    return low + width * np.arange(max(1, round((high - low) / width)) + 1 + column.integer)


class Distributions(Statistic):
    """For each column, the histogram of the real values, and that of as many generated ones."""

    name = "distributions"

    def __call__(self, sites: Sites) -> Computed:
        sums = dict[str, Sum]()
        for name, each in _comparisons(sites).items():
            column = sites.agreement.schema[name]
            real, generated = _histogram(column, each.real, each.weights), _histogram(column, each.generated)
            people = sites.people_at_least(_histogram(column, each.real))
            scaled = normalize(generated, p=1) * real.sum(1, keepdim=True)
            sums[f"{name}/real"] = Counts(real, people, people)
            sums[f"{name}/generated"] = Sum(scaled, sites.people_at_least(each.observed))
        return sums


class Distances(Statistic):
    """For each column, the distance between real and generated values, and whether there is one."""

    name, leaves_as = "distances", "line"

    def __call__(self, sites: Sites) -> Computed:
        return {
            name: Sum(
                pad(each.distances().nan_to_num()[:, None], (0, 1), value=1), sites.people_at_least(each.observed)
            )
            for name, each in _comparisons(sites).items()
        }


def _comparisons(sites: Sites) -> dict[str, Comparison]:
    def compute() -> dict[str, Comparison]:
        with seeded(sites.settings.seed, "report"):
            found = compare(Subsample.of(sites))
        return {name: found[name] for name in _drawn(sites.agreement)}

    return sites.cached("comparisons", None, compute)


def _drawn(agreement: Agreement) -> list[str]:
    """A time to an event has no histogram, since censoring hides part of it."""
    return [name for name, column in agreement.schema.items() if column.levels or isinstance(column, Numeric)]


def _histogram(column: ColumnType, values: torch.Tensor, weights: torch.Tensor | float = 1.0) -> torch.Tensor:
    if not isinstance(column, Numeric):
        return level_counts(values, len(column.levels), weights)
    inner = torch.from_numpy((bin_edges(column)[1:-1] - column.mean) / column.std).float()
    return level_counts(
        torch.where(values.isnan(), values, torch.bucketize(values.contiguous(), inner)), len(inner) + 1, weights
    )


@dataclass(frozen=True)
class GoodnessOfFit:
    """By column: each recording site's distance, and the shares of real and of generated rows in each bin."""

    agreement: Agreement
    distances: dict[str, dict[str, float]]
    shares: dict[str, tuple[np.ndarray, np.ndarray]]

    @classmethod
    def of(cls, federation: Federation) -> "GoodnessOfFit":
        agreement, distances, shares = federation.agreement, {}, {}
        if federation.settings.dataset.unit or not (sites := examined(federation)).sites:  # a long table draws no rows
            return cls(agreement, {}, {})
        released, totals = sites.by_site(Distances()), sites.total(Distributions())
        for name in (name for name, each in released.sums.items() if each.any()):
            lines = zip(released.sites, released[name].tolist(), strict=True)
            distances[name] = {site: distance for site, (distance, told) in lines if told}
            real, generated = (normalize(totals[f"{name}/{key}"], p=1, dim=0).numpy() for key in ("real", "generated"))
            shares[name] = real, generated
        return cls(agreement, distances, shares)

    def measure(self, name: str) -> str:
        return "tvd" if self.agreement.schema[name].levels else "wasserstein"

    def mean(self, name: str) -> float:
        return fmean(self.distances[name].values())

    def metrics(self) -> dict[str, float]:
        """`fit/MEASURE`, `fit/MEASURE/COLUMN` and, unless they are very many, `fit/MEASURE/COLUMN/SITE`."""
        metrics = {
            f"fit/{measure}": fmean(self.mean(name) for name in self.distances if self.measure(name) == measure)
            for measure in sorted(set(map(self.measure, self.distances)))
        }
        for name, by_site in self.distances.items():
            key = f"fit/{self.measure(name)}/{name}"
            metrics[key] = self.mean(name)
            if sum(map(len, self.distances.values())) <= MOST_LOGGED:
                metrics |= {f"{key}/{site}": distance for site, distance in by_site.items()}
        return metrics

"""How close each site's generated rows are to its real ones."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch.nn.functional import normalize

from fedcm_lightning.agreement import Agreement
from fedcm_lightning.checks.comparison import compare
from fedcm_lightning.checks.metrics import level_counts
from fedcm_lightning.checks.subsample import Subsample, examined
from fedcm_lightning.data import ColumnType, Numeric
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.statistic import Computed, Counts, Statistic, Sum
from fedcm_lightning.randomness import seeded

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
    """For each column, the distance between real and generated values, and the histogram of each."""

    name = "distributions"

    def __call__(self, sites: Sites) -> Computed:
        with seeded(sites.settings.seed, "report"):
            comparisons, sums = compare(Subsample.of(sites)), dict[str, Sum | Counts]()
        for name in _drawn(sites.agreement):
            each = comparisons[name]
            column, rows = sites.agreement.schema[name], each.observed
            sums |= {
                f"{name}/distance": Sum(each.distances().nan_to_num(), rows),
                f"{name}/rows": Sum(rows, rows),
                f"{name}/real": Counts(_histogram(column, each.real)),
                f"{name}/generated": Sum(_histogram(column, each.generated), rows),
            }
        return sums


def _drawn(agreement: Agreement) -> list[str]:
    """A time to an event has no histogram, since censoring hides part of it."""
    return [name for name, column in agreement.schema.items() if column.levels or isinstance(column, Numeric)]


def _histogram(column: ColumnType, values: torch.Tensor) -> torch.Tensor:
    if not isinstance(column, Numeric):
        return level_counts(values, len(column.levels))
    inner = torch.from_numpy((bin_edges(column)[1:-1] - column.mean) / column.std).float()
    return level_counts(
        torch.where(values.isnan(), values, torch.bucketize(values.contiguous(), inner)), len(inner) + 1
    )


@dataclass(frozen=True)
class Fit:
    """By column: each recording site's distance, and the shares of real and of generated rows in each bin."""

    agreement: Agreement
    distances: dict[str, dict[str, float]]
    shares: dict[str, tuple[np.ndarray, np.ndarray]]

    @classmethod
    def of(cls, federation: Federation) -> "Fit":
        agreement, distances, shares = federation.agreement, {}, {}
        if not federation.per_site:
            return cls(agreement, {}, {})
        released = examined(federation).by_site(Distributions())
        for name in (name for name in _drawn(agreement) if released.sums and released[f"{name}/rows"].any()):
            recorded = released[f"{name}/rows"] > 0
            lines = zip(released.sites, released[f"{name}/distance"].tolist(), recorded, strict=True)
            distances[name] = {site: distance for site, distance, counts in lines if counts}
            rows = recorded * torch.tensor([agreement.sites[site].rows for site in released.sites]).double()
            real, generated = (normalize(released[f"{name}/{key}"], p=1) for key in ("real", "generated"))
            shares[name] = (rows @ real / rows.sum()).numpy(), (rows @ generated / rows.sum()).numpy()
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

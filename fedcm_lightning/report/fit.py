"""How close each site's generated rows are to its real ones."""

import math
from dataclasses import dataclass
from statistics import fmean

import torch

from fedcm_lightning.queries.comparison import Comparison, compare
from fedcm_lightning.queries.excerpt import Excerpt
from fedcm_lightning.randomness import seeded
from fedcm_lightning.training.simulation import Trained

MOST_LOGGED = 2000  # distances of single sites


@dataclass(frozen=True)
class Fit:
    """`distances` has, for each column, that of each site which records it."""

    comparisons: dict[str, Comparison]
    distances: dict[str, dict[str, float]]
    rows: torch.Tensor  # of the sites that were compared

    @classmethod
    def of(cls, trained: Trained) -> "Fit":
        excerpt = Excerpt.of(trained)
        with seeded(trained.settings.seed, "report"):
            comparisons = {name: each for name, each in compare(excerpt).items() if each.observed.any()}
        distances = {
            name: {
                site: distance
                for site, distance in zip(excerpt.sites, each.distances().tolist(), strict=True)
                if math.isfinite(distance)
            }
            for name, each in comparisons.items()
        }
        rows = torch.tensor([float(trained.study.sites[site].rows) for site in excerpt.sites])
        return cls(comparisons, {name: each for name, each in distances.items() if each}, rows)

    def measure(self, name: str) -> str:
        return "wasserstein" if self.comparisons[name].variable is None else "tvd"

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
            if len(self.distances) * len(self.rows) <= MOST_LOGGED:
                metrics |= {f"{key}/{site}": distance for site, distance in by_site.items()}
        return metrics

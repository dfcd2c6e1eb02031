"""What every method is given, and what it hands back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from anchored.knowledge import Knowledge
from anchored.noise import Moments

Progress = Callable[[Sequence[Any], str], Iterable[Any]]


@dataclass(frozen=True, eq=False)
class Problem:
    """The moments of X + E, with all else that a search needs. The variance of E is called eta throughout."""

    moments: Moments
    knowledge: Knowledge
    alpha: float
    estimates_eta: bool
    measured: np.ndarray  # which columns have the error E
    weights: np.ndarray  # how much of the evidence for each edge counts, where cells are missing

    @property
    def width(self) -> int:
        return len(self.moments.columns)

    @property
    def rows(self) -> int:
        return self.moments.rows

    @property
    def penalty(self) -> float:
        """What one edge adds to the score."""
        return 2 * float(np.log(self.rows))

    @cached_property
    def eta_bound(self) -> float:
        """The smallest eigenvalue, which bounds eta. Taken through the inverse, it survives widely differing scales."""
        precision = np.linalg.inv(self.moments.covariance)
        among = precision[np.ix_(self.measured, self.measured)] if self.measured.any() else precision
        return float(1 / np.linalg.eigvalsh(among)[-1])

    def grid(self, points: int) -> list[float]:
        """The values of eta to try, from zero up to but not including its bound."""
        return [self.eta_bound * step / points for step in range(points if self.estimates_eta else 1)]

    def latent(self, eta: float) -> np.ndarray:
        """The covariance of X. A fitted eta may pass the sample's bound, and is then held just below it."""
        return self.moments.covariance - min(eta, 0.99 * self.eta_bound) * np.diag(self.measured)

    def noise(self, eta: float) -> np.ndarray:
        """The variance that each column has beyond that of X, as far as the sampling error goes."""
        return self.moments.removed_variance + eta * self.measured

    def critical(self, given: int) -> float:
        """The squared partial correlation above which Fisher's z rejects independence given this many columns."""
        return float(np.tanh(-NormalDist().inv_cdf(self.alpha / 2) / np.sqrt(self.rows - given - 3)) ** 2)


class GridPoint(NamedTuple):
    error_variance: float
    edges: int
    score: float


class DagEstimate(NamedTuple):
    dag: np.ndarray  # [cause, effect]
    eta: float
    eta_range: tuple[float, float]  # the values that fit about as well
    grid: list[GridPoint]
    warnings: tuple[str, ...]
    rivals: tuple[np.ndarray, ...] = ()  # DAGs that fit about as well

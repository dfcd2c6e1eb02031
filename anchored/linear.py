"""The linear Gaussian model with measurement error, on the columns' values or on their latent normal scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from anchored.confounders import equivalence_class
from anchored.independence import dependence
from anchored.knowledge import Knowledge
from anchored.parents import LinearChooser
from anchored.pooling import positive_definite
from anchored.problem import Estimate, Problem, Progress
from anchored.stability import resampled

Method = Callable[[Problem, Progress], Estimate]


@dataclass(frozen=True, eq=False)
class LinearSearch:
    """One of the four methods on one covariance."""

    problem: Problem
    method: Method
    progress: Progress
    model: str = "linear"

    @property
    def knowledge(self) -> Knowledge:
        return self.problem.knowledge

    @property
    def penalty(self) -> float:
        return self.problem.penalty

    @cached_property
    def estimate(self) -> Estimate:
        return self.method(self.problem, self.progress)

    @cached_property
    def cpdag(self) -> np.ndarray:
        return equivalence_class(self.problem, self.estimate)

    def chooser(self, eta: float, penalty_factor: float) -> LinearChooser:
        return LinearChooser(self.problem, eta, penalty_factor)

    def dependence(self, a: int, b: int, given: np.ndarray) -> np.ndarray:
        strength = dependence(
            self.problem, self.estimate.eta, np.full(len(given), a), given, np.full((len(given), 1), b)
        )
        return np.asarray(strength[:, 0] / self.problem.critical(given.shape[1]))

    def resampled(self, generator: np.random.Generator) -> "LinearSearch":
        moments = positive_definite(resampled(self.problem.moments, generator))
        return replace(self, problem=replace(self.problem, moments=moments), progress=lambda steps, _: steps)

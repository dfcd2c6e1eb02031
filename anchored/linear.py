"""The linear Gaussian model with measurement error, on the columns' values or on their latent normal scores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from anchored.confounders import equivalence_class, without_confounded_edges
from anchored.independence import dependence
from anchored.knowledge import Knowledge
from anchored.model import least_eta, regressed
from anchored.orders import first_order, fresh_order, search_orders
from anchored.parents import LinearChooser
from anchored.pooling import positive_definite
from anchored.problem import DagEstimate, Problem, Progress
from anchored.stability import resampled

Method = Callable[[Problem, Progress], DagEstimate]

_WINDOW = 1.5  # in edge penalties; so a graph with one more edge is always within it
_PENALTY_FACTORS = (1, 0.4)  # The lower one lets in the weak edges that can decide a direction.
_GRID_POINTS = 10
_HIGHEST_ETA = 0.9  # as a share of its bound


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

    @cached_property
    def estimate(self) -> DagEstimate:
        return self.method(self.problem, self.progress)

    @cached_property
    def cpdag(self) -> np.ndarray:
        return equivalence_class(self.problem, self.estimate)

    def rivals(self, generator: np.random.Generator, draws: int) -> Iterator[tuple[np.ndarray, float]]:
        """The DAGs that score nearly as well, each with its eta, and the DAG itself at the ends of eta's range."""
        problem, own = self.problem, self.estimate
        highest = _HIGHEST_ETA * problem.eta_bound
        yield from ((own.dag, min(max(eta, 0), highest)) for eta in own.eta_range if problem.estimates_eta)
        limit = regressed(problem, own.dag, own.eta).fitted().score + _WINDOW * problem.penalty
        for dag, eta in {dag.tobytes(): (dag, eta) for dag, eta in self._candidates(generator, draws)}.values():
            if (fit := regressed(problem, dag, eta).fitted()).score < limit:
                yield dag, min(least_eta(fit), highest)

    def _candidates(self, generator: np.random.Generator, draws: int) -> Iterator[tuple[np.ndarray, float]]:
        problem, own = self.problem, self.estimate
        yield from ((dag, own.eta) for dag in own.rivals)
        order = first_order(problem.moments.covariance, self.knowledge)
        for eta in problem.grid(_GRID_POINTS):
            order, dag = search_orders(LinearChooser(problem, eta), order)
            yield without_confounded_edges(self.knowledge, dag), eta
        for draw in self.progress(range(draws), "Seeking rivals"):
            drawn = self.resampled(generator).problem
            eta = generator.uniform(*np.clip(own.eta_range, 0, _HIGHEST_ETA * drawn.eta_bound)) * problem.estimates_eta
            chooser = LinearChooser(drawn, eta, _PENALTY_FACTORS[draw % 2])
            _, dag = search_orders(chooser, fresh_order(own.dag, self.knowledge, generator), thorough=True)
            yield without_confounded_edges(self.knowledge, dag), eta

    def dependence(self, a: int, b: int, given: np.ndarray) -> np.ndarray:
        strength = dependence(
            self.problem, self.estimate.eta, np.full(len(given), a), given, np.full((len(given), 1), b)
        )
        return np.asarray(strength[:, 0] / self.problem.critical(given.shape[1]))

    def resampled(self, generator: np.random.Generator) -> "LinearSearch":
        moments = positive_definite(resampled(self.problem.moments, generator))
        return replace(self, problem=replace(self.problem, moments=moments), progress=lambda steps, _: steps)

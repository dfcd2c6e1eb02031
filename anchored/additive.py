"""The additive model: each column is a sum of smooth functions of its parents (Bühlmann, Peters and Ernest, 2014)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from anchored.basis import Basis, Fit, rare_chi_square
from anchored.confounders import without_confounded_edges
from anchored.equivalence import cpdag_of
from anchored.knowledge import Knowledge
from anchored.matrices import closure
from anchored.orders import first_order, fresh_order, search_orders
from anchored.parents import ParentChooser, ParentScore, members
from anchored.problem import DagEstimate, GridPoint, Progress
from anchored.stability import wishart

_TRUSTED_ROWS = 50  # how many rows' worth of likelihood the later searches heed
_FAINT = 2  # evidence, where an edge takes 1


@dataclass(frozen=True, eq=False)
class AdditiveSearch:
    """Order searches on a basis. They estimate no error variance.

    The first is by the Gaussian likelihood, which without bends is the same for equivalent graphs, and is then enough.
    With bends and skewed or discrete residuals, it will pay for false edges to turn a true one round. So a second
    search goes mostly by the number of edges, and keeps the direction of those that show one way only. These may be
    the false ones, so a third lets them turn, and counts if it saves edges without hiding a dependence.
    """

    basis: Basis
    knowledge: Knowledge
    alpha: float
    progress: Progress
    model: str = "additive"
    _fits: dict[tuple[int, ...], Fit] = field(default_factory=dict, init=False)

    @property
    def penalty(self) -> float:
        return 2 * float(np.log(self.basis.rows.sum() * self.basis.scale)) / self.basis.scale

    @cached_property
    def estimate(self) -> DagEstimate:
        first = np.arange(self.basis.width) * self.basis.length
        dag = self._searched(first_order(self.basis.covariances.mean(axis=0)[np.ix_(first, first)], self.knowledge))
        chooser = AdditiveChooser(self, self.knowledge)
        cost = sum(chooser.cost(node, dag) for node in range(len(dag)))
        return DagEstimate(dag, 0.0, (0.0, 0.0), [GridPoint(0.0, int(dag.sum()), cost)], ())

    @cached_property
    def cpdag(self) -> np.ndarray:
        return cpdag_of(self.estimate.dag, self.knowledge)

    @property
    def fits(self) -> list[Fit]:
        """Of each node, on its parents in the estimate."""
        return [self.fit(node, np.flatnonzero(column).tolist()) for node, column in enumerate(self.estimate.dag.T)]

    @property
    def bends(self) -> np.ndarray:
        """[cause, effect]: the evidence that an edge is no straight line. Above 1 is clear."""
        evidence = [(fit.statistics[-1] - fit.statistics[-2]) / fit.prices[-1] for fit in self.fits]
        return np.array(evidence).T * self.estimate.dag

    def fit(self, node: int, parents: Iterable[int]) -> Fit:
        if (key := (node, *sorted(parents))) not in self._fits:
            self._fits[key] = self.basis.regress(node, key[1:])
        return self._fits[key]

    def left_out(self, found: np.ndarray, dag: np.ndarray) -> int:
        """How many of the edges `found` the DAG lacks, though their ends are dependent given their parents in it.

        A label isn't regressed on its descendants: their bends add to its prediction even where no edge is missing.
        """
        lacking = found & ~(dag | dag.T) & ~(closure(dag).T & self.basis.discrete)
        for cause, effect in np.argwhere(lacking).tolist():
            parents = np.flatnonzero(dag[:, cause] | dag[:, effect]).tolist()
            lacking[cause, effect] = self.fit(effect, parents).evidence[cause] > 1
        return int(lacking.sum())

    def rivals(self, generator: np.random.Generator, draws: int) -> Iterator[tuple[np.ndarray, float]]:
        """The DAGs with at most one edge more that resampled searches from other starts end in."""
        own = self.estimate.dag
        for _ in self.progress(range(draws), "Seeking rivals"):
            dag = self.resampled(generator)._searched(fresh_order(own, self.knowledge, generator))
            if dag.sum() <= own.sum() + 1:
                yield dag, 0.0

    def dependence(self, a: int, b: int, given: np.ndarray) -> np.ndarray:
        """Above 1 is clear. A bend may show in one direction only, so a pair that seems independent gets both."""

        def directed(node: int, other: int, parents: list[int]) -> float:
            fit = self.fit(node, parents)
            return float((fit.statistics / fit.prices * self._stricter[node])[:, other].max())

        first = ((directed(a, b, each), each) for each in given.tolist())
        return np.array([found if found > 1 else max(found, directed(b, a, each)) for found, each in first])

    def resampled(self, generator: np.random.Generator) -> "AdditiveSearch":
        basis = self.basis
        groups = zip(basis.covariances, basis.rows, strict=True)
        real = (np.arange(basis.length) < basis.sizes[:, None]).ravel()
        drawn = [np.where(np.outer(real, real), wishart(each, rows, generator), each) for each, rows in groups]
        return replace(self, basis=replace(basis, covariances=np.array(drawn)), progress=lambda steps, _: steps)

    def _searched(self, order: list[int]) -> np.ndarray:
        stages = self.progress(range(3 if self.basis.bent else 1), "Searching the orders")
        *_, (_, dag) = zip(stages, self._stages(order), strict=False)
        return without_confounded_edges(self.knowledge, dag)

    def _stages(self, order: list[int]) -> Iterator[np.ndarray]:
        order, dag = search_orders(AdditiveChooser(self, self.knowledge), order, thorough=True)
        yield dag
        weight = min(1.0, _TRUSTED_ROWS / float(self.basis.rows.sum() * self.basis.scale))
        order, dag = search_orders(AdditiveChooser(self, self._one_way(dag), weight), order, thorough=True)
        yield dag
        _, free = search_orders(AdditiveChooser(self, self.knowledge, weight), order, thorough=True)
        yield free if free.sum() < dag.sum() and not self.left_out(dag, free) else dag

    def _one_way(self, dag: np.ndarray) -> Knowledge:
        """The knowledge that an edge which a regression the other way would hardly see keeps its direction."""
        fixed = np.zeros_like(dag)
        for cause, effect in np.argwhere(dag).tolist():
            parents = np.flatnonzero(dag[:, effect]).tolist()
            others = {*parents, *np.flatnonzero(dag[:, cause]).tolist()} - {cause}
            # Both are Wald's tests. A score test is bounded, and would make every strong edge look weak backwards.
            forward = self.fit(effect, parents).evidence[cause]
            backward = self.fit(cause, {*others, effect}).evidence[effect]
            # Bends predict a label from its own effects better than the reverse, so there the ratio says nothing.
            fixed[cause, effect] = backward < min(forward / 2, _FAINT if self.basis.discrete[effect] else np.inf)
        return replace(self.knowledge, before=closure(self.knowledge.before | fixed))

    @cached_property
    def _stricter(self) -> np.ndarray:
        """How much more evidence an edge takes than a test at level alpha."""
        return self.basis.critical / rare_chi_square(self.basis.freedom, self.alpha / 2)


class AdditiveChooser(ParentChooser):
    """A parent counts if it passes any of its tests, and costs what it leaves unused beside that test's price."""

    def __init__(self, search: AdditiveSearch, knowledge: Knowledge, weight: float = 1) -> None:
        super().__init__(knowledge)
        self._search, self._weight = search, weight

    def cost(self, node: int, dag: np.ndarray) -> float:
        return self._regress(node, sum(1 << parent for parent in np.flatnonzero(dag[:, node]).tolist())).cost

    def _regress(self, node: int, parents: int) -> ParentScore:
        given = members(parents)
        fit = self._search.fit(node, given)
        unused = (fit.prices + fit.statistics[-1] - fit.statistics).min(axis=0)
        cost, evidence = fit.deviance + float(unused[given].sum()), fit.evidence
        cost = self._weight * cost + (1 - self._weight) * self._search.penalty * len(given)
        losses = evidence[given]
        evidence[given] = 0
        return self._ranked(node, given, cost, evidence * self.knowledge.allowed[:, node], losses)

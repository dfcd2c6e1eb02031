"""The frugality principle (Chung, 2024): along a grid of error variances, the true graph is the sparsest."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from anchored.confounders import beside_confounders, without_confounded_edges
from anchored.model import least_eta, regressed
from anchored.problem import DagEstimate, GridPoint, Problem, Progress
from anchored.refinement import refined

_GRID_POINTS = 100

Learner = Callable[[Problem, float], tuple[np.ndarray, tuple[str, ...]]]


def most_frugal(learn: Learner, problem: Problem, progress: Progress) -> DagEstimate:
    """The learner's graph with the fewest edges. Ties go to the smallest error variance.

    The first of the tied values is too small on average, so the graph's likelihood picks the estimate among them.
    """
    grid, graphs = [], []
    for eta in progress(problem.grid(_GRID_POINTS), "Searching the grid"):
        dag, warnings = learn(problem, eta)
        graphs.append((dag, warnings))
        grid.append(GridPoint(eta, int(dag.sum()), regressed(problem, dag, eta).score))
    fewest = min(point.edges for point in grid)
    tied = [at for at, point in enumerate(grid) if point.edges == fewest]
    (dag, warnings), low, high = graphs[tied[0]], grid[tied[0]].error_variance, grid[tied[-1]].error_variance
    if problem.knowledge.confounded.any():
        dag = _with_confounders(problem, dag, low)
    eta = low if low == high else min(max(least_eta(regressed(problem, dag, low).fitted()), low), high)
    return DagEstimate(dag, eta, (low, high), grid, warnings)


def _with_confounders(problem: Problem, dag: np.ndarray, eta: float) -> np.ndarray:
    """Independence tests take hidden confounding for edges, so the likelihood judges the edges beside it."""
    dag = without_confounded_edges(problem.knowledge, dag)
    local = replace(problem, knowledge=problem.knowledge.fixed_outside(dag, beside_confounders(problem)))
    return refined(regressed(local, dag, eta).fitted()).dag

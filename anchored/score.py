"""The `score` method: order searches propose graphs, and the likelihood of the true model chooses among them."""

from dataclasses import replace

import numpy as np

from anchored.confounders import without_confounded_edges
from anchored.model import LinearModel, least_eta, regressed
from anchored.orders import first_order, search_orders
from anchored.parents import LinearChooser, most_parents
from anchored.problem import DagEstimate, GridPoint, Problem, Progress
from anchored.refinement import refined

_GRID_POINTS = 10
_PENALTY_FACTORS = (4, 2, 1)
_TIE = 1.1  # in edge penalties
_HIGHEST_SEARCH = 0.95  # as a share of eta's bound, where the covariance turns singular
_TOO_DENSE = "Some columns have as many parents as the search permits, so edges may be missing. Use fewer columns."


def score(problem: Problem, progress: Progress) -> DagEstimate:
    """The graph and error variance with the lowest penalised deviance, up to near ties.

    Where two paths happen to cancel, a thorough search finds a quite different graph with one edge fewer. So it must
    beat the grid's graph by more than one edge is worth; otherwise it is only reported as a rival.
    """
    grid, order, start, errorless = _along_grid(problem, progress)
    best, tie = refined(start), _TIE * problem.penalty
    lead = tie if len(grid) > 1 else 0  # A single quick search deserves no benefit of the doubt.
    seen = [(best.dag, best.score)]
    for penalty_factor in progress(_PENALTY_FACTORS, "Refining"):
        eta = min(best.eta, _HIGHEST_SEARCH * problem.eta_bound)
        order, dag = search_orders(LinearChooser(problem, eta, penalty_factor), order, thorough=True)
        model = refined(_fit(problem, dag, eta))
        seen.append((model.dag, model.score))
        if model.score < best.score - lead:
            best = model
    if (eta := least_eta(best)) > 0 and errorless.sum() > best.dag.sum():  # eta is a parameter, as an edge is
        seen.append((errorless, _fit(replace(problem, estimates_eta=False), errorless, 0).score - problem.penalty))
    margin = 2 * float(np.sqrt(best.uncertainty[-1, -1]))
    crowded = most_parents(problem.width) <= best.dag.sum(axis=0).max() < problem.width - 1
    return DagEstimate(
        dag=best.dag,
        eta=eta,
        eta_range=(best.eta - margin, best.eta + margin),
        grid=grid,
        warnings=(_TOO_DENSE,) if crowded else (),
        rivals=tuple(dag for dag, value in seen if value < best.score + tie / 2),
    )


def _along_grid(problem: Problem, progress: Progress) -> tuple[list[GridPoint], list[int], LinearModel, np.ndarray]:
    """One search for each error variance, from the last one's order; the best order and fit; and the DAG at zero."""
    order, grid, candidates = first_order(problem.moments.covariance, problem.knowledge), [], []
    for eta in progress(problem.grid(_GRID_POINTS), "Searching the grid"):
        order, dag = search_orders(LinearChooser(problem, eta), order)
        model = _fit(problem, dag, eta)
        grid.append(GridPoint(eta, int(model.dag.sum()), model.score))
        candidates.append((order, replace(model)))  # a copy, which lets go of the fit's large cached matrices
    return grid, *candidates[int(np.argmin([point.score for point in grid]))], candidates[0][1].dag


def _fit(problem: Problem, dag: np.ndarray, eta: float) -> LinearModel:
    return regressed(problem, without_confounded_edges(problem.knowledge, dag), eta).fitted()

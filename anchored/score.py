"""The `score` method: order searches propose graphs, and the likelihood of the true model chooses among them."""

from dataclasses import replace

import numpy as np

from anchored.model import Model, regressed
from anchored.orders import first_order, search_orders
from anchored.parents import most_parents
from anchored.polish import polished, without_confounded_edges
from anchored.problem import Estimate, GridPoint, Problem, Progress

_GRID_POINTS = 10
_CAUTIONS = (4, 2, 1)
_HIGHEST_SEARCH = 0.95  # as a share of the ceiling, where the covariance turns singular
_TOO_DENSE = "Some columns have as many parents as the search permits, so edges may be missing. Use fewer columns."


def score(problem: Problem, progress: Progress) -> Estimate:
    """The graph and error variance with the lowest penalised deviance."""
    order, grid, best = first_order(problem), [], None
    for eta in progress(problem.grid(_GRID_POINTS)[::DIR], "Searching the grid"):
        order, model = _candidate(problem, eta, order, caution=1, thorough=False)
        grid.append(GridPoint(eta, int(model.dag.sum()), model.score))
        if best is None or model.score < best.score:
            best, best_order = model, order
    best = polished(best)
    for caution in progress(_CAUTIONS, "Refining"):
        best_order, model = _candidate(problem, min(best.eta, _HIGHEST_SEARCH * problem.ceiling), best_order, caution, thorough=True)
        if not np.array_equal(model.dag, best.dag):
            best = min(best, polished(model), key=lambda each: each.score)
    margin = 2 * float(np.sqrt(best.uncertainty[-1, -1]))
    crowded = most_parents(problem) <= best.dag.sum(axis=0).max() < problem.width - 1
    return Estimate(best.dag, _least_eta(best), (best.eta - margin, best.eta + margin), sorted(grid), (_TOO_DENSE,) * int(crowded))

DIR = 1

def _candidate(problem: Problem, eta: float, order: list[int], caution: float, thorough: bool) -> tuple[list[int], Model]:
    order, dag = search_orders(problem, eta, order, caution, thorough)
    return order, regressed(problem, without_confounded_edges(problem, dag), eta).fitted()


def _least_eta(model: Model) -> float:
    """The fitted error variance, or zero where that fits as well, to within one standard error."""
    errorless = regressed(replace(model.problem, estimates_eta=False), model.dag, 0.0).fitted()
    return 0.0 if errorless.score < model.score + 1 else model.eta

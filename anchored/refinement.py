"""Single-edge changes to a fitted model, each kept only if it lowers the score."""

from collections.abc import Iterator

import numpy as np

from anchored.confounders import beside_confounders
from anchored.matrices import closure
from anchored.model import LinearModel, regressed

_SCREENED = 300  # absent edges whose score statistic is worked out in full
_TRIED = 3  # additions that are fitted before giving up
_GAIN = 0.5  # A smaller one may be no more than a fit's tolerance.


def refined(model: LinearModel) -> LinearModel:
    """Delete edges by Wald test and add them by score test, until neither helps."""
    while True:
        fits = (start.fitted() for start in _neighbours(model))
        better = next((fit for fit in fits if fit.score < model.score - _GAIN), None)
        if better is None:
            return model
        model = better


def _neighbours(model: LinearModel) -> Iterator[LinearModel]:
    weak = _weak_edges(model)
    while weak:
        yield model.with_dag(_toggled(model.dag, *weak))
        weak = weak[: len(weak) // 2]
    yield from _reversals(model)
    yield from _additions(model)


def _toggled(dag: np.ndarray, *edges: tuple[int, int]) -> np.ndarray:
    changed = dag.copy()
    for edge in edges:
        changed[edge] = not changed[edge]
    return changed


def _weak_edges(model: LinearModel) -> list[tuple[int, int]]:
    """The edges that fail their Wald test, weakest first, each tested as if those before it were gone."""
    edges, weights = np.argwhere(model.dag), model.weights[model.dag]
    uncertainty = model.uncertainty[: len(edges), : len(edges)]
    counted = model.problem.weights[model.dag]
    suspect = counted * weights**2 < model.problem.penalty * np.diag(uncertainty)
    suspect &= ~model.problem.knowledge.required[model.dag]
    edges, weights, uncertainty = edges[suspect], weights[suspect], uncertainty[np.ix_(suspect, suspect)]
    left, weak = np.ones(len(edges), dtype=bool), []
    while left.any():
        wald = np.divide(
            counted[suspect] * weights**2, np.diag(uncertainty), out=np.full(len(edges), np.inf), where=left
        )
        at = wald.argmin()
        if wald[at] >= model.problem.penalty:
            break
        slope = uncertainty[at] / uncertainty[at, at]
        weights, uncertainty = weights - slope * weights[at], uncertainty - np.outer(slope, uncertainty[at])
        left[at] = False
        weak.append((edges[at, 0], edges[at, 1]))
    return weak


def _reversals(model: LinearModel) -> Iterator[LinearModel]:
    """Reversals of the edges beside a hidden confounder, whose directions the order search cannot judge."""
    knowledge = model.problem.knowledge
    for cause, effect in np.argwhere(model.dag & knowledge.allowed.T & beside_confounders(model.problem)):
        dag = _toggled(model.dag, (cause, effect), (effect, cause))
        if not np.diag(closure(dag | knowledge.before)).any():
            fit = regressed(model.problem, dag, model.eta).fitted()
            yield fit.with_dag(_toggled(dag, *_weak_edges(fit)))  # often the gain is an edge that can now go


def _additions(model: LinearModel) -> Iterator[LinearModel]:
    knowledge = model.problem.knowledge
    absent = knowledge.allowed & ~model.dag & ~closure(model.dag | knowledge.before).T
    statistics = model.score_tests(absent, _SCREENED)
    for at in np.argsort(-statistics, axis=None, kind="stable")[:_TRIED]:
        if statistics.flat[at] > model.problem.penalty:
            yield model.with_dag(_toggled(model.dag, divmod(at, len(absent))))

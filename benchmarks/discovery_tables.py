"""Random models that the linear Gaussian one doesn't fit, on the graphs of `Simulation`."""

from collections.abc import Callable

import networkx as nx
import numpy as np
import pandas as pd

from benchmarks.discovery_data import Simulation

Table = Callable[[Simulation, int], pd.DataFrame]

CURVES: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda x: x,
    lambda x: np.tanh(2 * x),
    lambda x: np.minimum(x**2, 9),
    lambda x: np.sin(2 * x),
    np.abs,
    lambda x: np.maximum(x, 0),
)
SKEWS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda x: x,
    np.exp,
    lambda x: x**3,
    lambda x: 1 / (1 + np.exp(-2 * x)),
)


def gaussian(model: Simulation, rows: int) -> pd.DataFrame:
    return model.table(rows, error_variance=0)


def skewed(model: Simulation, rows: int) -> pd.DataFrame:
    """Gaussian columns, each seen through one of four increasing functions."""
    generator = _generator(model)
    return gaussian(model, rows).apply(lambda x: SKEWS[generator.integers(len(SKEWS))](_standard(x)))


def coarsened(model: Simulation, rows: int) -> pd.DataFrame:
    """Gaussian columns, of which half are seen only as 2 to 5 ordered classes."""
    generator, table = _generator(model), gaussian(model, rows)
    for name in generator.permutation(model.columns)[::2]:
        shares = np.cumsum(generator.dirichlet(np.full(generator.integers(2, 6), 5)))[:-1]
        table[name] = np.digitize(table[name], table[name].quantile(shares))
    return table


def non_gaussian(model: Simulation, rows: int) -> pd.DataFrame:
    """Linear mechanisms with uniform, exponential, Laplace or Gaussian residuals."""
    return _additive(model, rows, CURVES[:1], noises=4)


def nonlinear(model: Simulation, rows: int) -> pd.DataFrame:
    """Each parent acts through one of six curves, and the residuals are Gaussian."""
    return _additive(model, rows, CURVES, noises=1)


def nonlinear_non_gaussian(model: Simulation, rows: int) -> pd.DataFrame:
    return _additive(model, rows, CURVES, noises=4)


def mixed(model: Simulation, rows: int) -> pd.DataFrame:
    """Each column is Gaussian, binary (logistic), a label of 3 or 4 levels (softmax) or a count (Poisson)."""
    generator, table = _generator(model), pd.DataFrame(index=range(rows))

    def drive(node: int) -> np.ndarray:
        total = np.zeros(rows)
        for parent in np.flatnonzero(model.weights[:, node]):
            cells = table[model.columns[parent]]
            if isinstance(cells.dtype, pd.CategoricalDtype):
                cells = generator.permutation(len(cells.cat.categories))[cells.cat.codes]
            total += generator.choice([-1, 1]) * model.weights[parent, node] * _standard(cells)
        return total

    for node in _order(model):
        kind, name = generator.choice(["number", "number", "binary", "label", "count"]), model.columns[node]
        if kind == "number":
            table[name] = drive(node) + generator.normal(size=rows)
        elif kind == "binary":
            table[name] = (2 * drive(node) + generator.logistic(generator.normal(0, 0.5), size=rows) > 0).astype(int)
        elif kind == "count":
            table[name] = generator.poisson(np.logaddexp(0, 2 + 2 * drive(node)))
        else:
            utilities = [1.5 * drive(node) + generator.gumbel(size=rows) for _ in range(generator.integers(2, 4))]
            table[name] = pd.Categorical(np.argmax([generator.gumbel(size=rows), *utilities], axis=0))
    return table[model.columns]


def _additive(model: Simulation, rows: int, curves: tuple[Callable, ...], noises: int) -> pd.DataFrame:
    generator, values = _generator(model), np.zeros((rows, len(model.weights)))
    draws = (generator.normal, generator.uniform, generator.exponential, generator.laplace)
    for node in _order(model):
        values[:, node] = np.sqrt(model.variances[node]) * _standard(draws[generator.integers(noises)](size=rows))
        for parent in np.flatnonzero(model.weights[:, node]):
            curve = curves[generator.integers(len(curves))]
            values[:, node] += 1.5 * model.weights[parent, node] * _standard(curve(_standard(values[:, parent])))
    return pd.DataFrame(values, columns=model.columns)


def _generator(model: Simulation) -> np.random.Generator:
    return np.random.default_rng([*model.seed, 1])


def _order(model: Simulation) -> list[int]:
    return list(nx.topological_sort(nx.DiGraph(model.weights)))


def _standard(values: np.ndarray) -> np.ndarray:
    return np.asarray((values - values.mean()) / values.std())

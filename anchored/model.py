"""The linear Gaussian model with measurement error, Sigma = (I - B)^-1 Omega (I - B)^-T + eta I, and its fit.

The parameters stand in one vector: the edges' weights, the confounded pairs' covariances, the residual variances
and eta. The derivative of Sigma in each but eta has the form uv' + vu', with u and v among the columns of
[(I - B)^-1, Cov(X)], so that the whole Fisher information is read from one Gram matrix of those columns.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from anchored.problem import Problem

_RIDGE = 1e-9  # gives a parameter that the data don't determine a huge variance, not a singular matrix
_MOST_STEPS = 40
_MOST_DAMPING = 100.0
_CONVERGED = 0.02  # in units of deviance
_LEAST_VARIANCE = 1e-4  # as a share of eta's bound

Factors = tuple[np.ndarray, np.ndarray]  # for each parameter, which columns u and v are


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A DAG with values for its parameters."""

    problem: Problem
    dag: np.ndarray
    weights: np.ndarray  # B transposed: [cause, effect]
    residuals: np.ndarray  # Omega
    eta: float

    @cached_property
    def score(self) -> float:
        """n (ln det Sigma + tr(Sigma^-1 S)) + 2 |E| ln n; lower is better."""
        try:
            log_determinant = 2 * np.log(np.diag(np.linalg.cholesky(self._covariance))).sum()
        except np.linalg.LinAlgError:
            return np.inf
        misfit = log_determinant + (self._precision * self.problem.moments.sampled).sum()
        return float(self.problem.rows * misfit + self.problem.penalty * (1 / self.problem.weights[self.dag]).sum())

    @cached_property
    def uncertainty(self) -> np.ndarray:
        """The sampling covariance of the parameters, with eta last."""
        free = self._movable
        scale = np.sqrt(np.diag(self._information))
        scaled = (self._information / np.outer(scale, scale))[np.ix_(free, free)]
        inverse = np.zeros_like(self._information)
        inverse[np.ix_(free, free)] = np.linalg.inv(scaled + _RIDGE * np.eye(len(scaled)))
        return inverse / np.outer(scale, scale) / self.problem.rows

    def score_tests(self, absent: np.ndarray, most: int) -> np.ndarray:
        """The score statistic of adding each absent edge, [cause, effect]; zero for all but the `most` promising."""
        causes, effects = np.nonzero(absent)
        u, v = effects, causes + self.problem.width
        gradient, own = self._derivatives[u, v], self._gram[u, u] * self._gram[v, v] + self._gram[u, v] ** 2
        best = np.argsort(-(gradient**2) / own, kind="stable")[:most]
        cross = self._cross_information((u[best], v[best]))
        explained = self.problem.rows * ((cross @ self.uncertainty) * cross).sum(axis=1)
        statistics = np.zeros(absent.shape)
        unexplained = np.maximum(own[best] - explained, 1e-3 * own[best])
        statistics[causes[best], effects[best]] = self.problem.rows * gradient[best] ** 2 / unexplained
        return statistics * self.problem.weights

    def significant_confounders(self) -> np.ndarray:
        """The declared pairs whose residual covariance passes the Wald test that an edge has to pass."""
        variances = np.zeros_like(self.residuals)
        variances[self._residual_cells] = np.diag(self.uncertainty)[self.dag.sum() : -1]
        return self.problem.knowledge.confounded & (
            self.residuals**2 > self.problem.penalty * (variances + variances.T)
        )

    def with_dag(self, dag: np.ndarray) -> "LinearModel":
        """The same parameters on a similar DAG, as a start for its fit."""
        return replace(self, dag=dag, weights=self.weights * dag)

    def fitted(self) -> "LinearModel":
        """The maximum of the likelihood from this start, by Fisher scoring with Levenberg-Marquardt damping."""
        model, damping = self, _RIDGE
        for _ in range(_MOST_STEPS):
            trial = model._stepped(damping)
            gain = model.score - trial.score
            if gain > 0:
                model, damping = trial, max(damping / 10, _RIDGE)
            else:
                damping = max(damping * 10, 1e-3)
            if abs(gain) < _CONVERGED or damping > _MOST_DAMPING:
                break
        return model

    def _stepped(self, damping: float) -> "LinearModel":
        values, gradient = self._values, self._gradient
        free = self._movable & ((values > self._floor) | (gradient > 0))
        information = self._information[free][:, free]
        scale = np.sqrt(np.diag(information))
        information /= np.outer(scale, scale)
        information.flat[:: len(scale) + 1] += damping
        step = np.zeros(len(values))
        step[free] = np.linalg.solve(information, gradient[free] / scale) / scale
        return self._with_values(np.maximum(values + step, self._floor))

    @cached_property
    def _residual_cells(self) -> Factors:
        first, second = np.nonzero(np.triu(self.problem.knowledge.confounded))
        diagonal = np.arange(self.problem.width)
        return np.concatenate([first, diagonal]), np.concatenate([second, diagonal])

    @cached_property
    def _factors(self) -> Factors:
        (causes, effects), (first, second) = np.nonzero(self.dag), self._residual_cells
        return np.concatenate([effects, first]), np.concatenate([causes + self.problem.width, second])

    @property
    def _values(self) -> np.ndarray:
        # A variance is held as its half, whose derivative uu' + uu' has the common form.
        halved = self.residuals - np.diag(np.diag(self.residuals)) / 2
        return np.concatenate([self.weights[self.dag], halved[self._residual_cells], [self.eta]])

    def _with_values(self, values: np.ndarray) -> "LinearModel":
        weights, halved, edges = np.zeros_like(self.weights), np.zeros_like(self.residuals), self.dag.sum()
        weights[self.dag], halved[self._residual_cells] = values[:edges], values[edges:-1]
        return replace(self, weights=weights, residuals=halved + halved.T, eta=float(values[-1]))

    @cached_property
    def _floor(self) -> np.ndarray:
        u, v = self._factors
        return np.append(np.where(u == v, _LEAST_VARIANCE * self.problem.eta_bound, -np.inf), 0)

    @property
    def _movable(self) -> np.ndarray:
        return np.append(np.ones(len(self._factors[0]), dtype=bool), self.problem.estimates_eta)

    @cached_property
    def _columns(self) -> np.ndarray:
        total = np.linalg.inv(np.eye(self.problem.width) - self.weights).T
        return np.hstack([total, total @ self.residuals @ total.T])

    @cached_property
    def _covariance(self) -> np.ndarray:
        return self._columns[:, self.problem.width :] + np.diag(self.problem.noise(self.eta))

    @cached_property
    def _precision(self) -> np.ndarray:
        return np.linalg.inv(self._covariance)

    @cached_property
    def _weighted(self) -> np.ndarray:
        return self._precision @ self._columns

    @cached_property
    def _gram(self) -> np.ndarray:
        return self._columns.T @ self._weighted

    @cached_property
    def _derivatives(self) -> np.ndarray:
        """[u, v]: the derivative of one row's log-likelihood along uv' + vu'."""
        return self._weighted.T @ (self.problem.moments.sampled - self._covariance) @ self._weighted

    @cached_property
    def _gradient(self) -> np.ndarray:
        rows = self._precision[self.problem.measured]
        along_eta = ((rows @ (self.problem.moments.sampled - self._covariance)) * rows).sum() / 2
        return np.append(self._derivatives[self._factors], along_eta)

    def _cross_information(self, factors: Factors) -> np.ndarray:
        """One row's information between these parameters and the model's own."""
        (u, v), (own_u, own_v) = factors, self._factors
        gram_u, gram_v = self._gram[u], self._gram[v]
        between = gram_u.take(own_u, axis=1) * gram_v.take(own_v, axis=1)
        between += gram_u.take(own_v, axis=1) * gram_v.take(own_u, axis=1)
        return np.column_stack([between, self.problem.measured @ (self._weighted[:, u] * self._weighted[:, v])])

    @cached_property
    def _information(self) -> np.ndarray:
        cross = self._cross_information(self._factors)
        measured = self.problem.measured
        return np.vstack([cross, np.append(cross[:, -1], measured @ self._precision**2 @ measured / 2)])


def regressed(problem: Problem, dag: np.ndarray, eta: float) -> LinearModel:
    """The model whose weights come from regressing each node on its parents at this error variance."""
    latent, weights, counts = problem.latent(eta), np.zeros(dag.shape), dag.sum(axis=0)
    for count in np.unique(counts[counts > 0]):
        nodes = np.flatnonzero(counts == count)[:, None]
        parents = np.nonzero(dag.T[nodes[:, 0]])[1].reshape(-1, count)
        among = latent[parents[:, :, None], parents[:, None, :]]
        weights[parents, nodes] = np.linalg.solve(among, latent[parents, nodes][:, :, None])[:, :, 0]
    return LinearModel(problem, dag, weights, np.diag(np.diag(latent) - (weights * latent).sum(axis=0)), eta)


def least_eta(model: LinearModel) -> float:
    """The fitted error variance, or zero where that fits as well, to within one standard error."""
    errorless = regressed(replace(model.problem, estimates_eta=False), model.dag, 0.0).fitted()
    return 0.0 if errorless.score < model.score + 1 else model.eta

"""A node's parents among its predecessors, by cached grow-shrink (Andrews et al., 2023). Sets are bit masks."""

from itertools import compress
from math import expm1, log
from typing import NamedTuple

import numpy as np

from anchored.problem import Problem

_MOST_EDGES = 4000  # bounds the information matrix of a fit
_MOST_INFLATION = 8


class Family(NamedTuple):
    cost: float
    parents: int
    sensitive: int  # the nodes whose coming or going among the predecessors could change the parents


class _Regression(NamedTuple):
    cost: float
    additions: list[int]  # the nodes that would lower the cost, best first
    removal: int  # the parent whose loss would lower the cost most, if any


def most_parents(problem: Problem) -> int:
    """The number of parents at which the search stops adding more."""
    return _MOST_EDGES // problem.width


def members(mask: int) -> list[int]:
    """The nodes of a set.

    >>> members(0b101)
    [2, 0]
    """
    nodes = []
    while mask:
        nodes.append(mask.bit_length() - 1)
        mask ^= 1 << nodes[-1]
    return nodes


class ParentChooser:
    """Minimises n ln(residual variance) + penalty * parents on the covariance of X at one error variance."""

    def __init__(self, problem: Problem, eta: float, penalty_factor: float) -> None:
        latent = problem.latent(eta)
        scale = np.sqrt(np.diag(latent))
        self._correlation = latent / np.outer(scale, scale)
        self._rows, self._most_parents = problem.rows, most_parents(problem)
        self._penalty = penalty_factor * problem.penalty * _inflation(problem)
        self._worthwhile = -expm1(
            -self._penalty / problem.rows
        )  # the squared partial correlation that pays for an edge
        self._bits = [1 << node for node in range(problem.width)]
        self._allowed = problem.knowledge.allowed.T.copy()
        self._required = [sum(compress(self._bits, column)) for column in problem.knowledge.required.T.tolist()]
        self._known: list[dict[int, _Regression]] = [{} for _ in self._bits]

    def choose(self, node: int, predecessors: int) -> Family:
        """Add the best predecessor while one helps, then drop the weakest parent while that helps."""
        known, parents, sensitive = self._known[node], self._required[node], 0
        growing = True
        while growing:
            regression = known.get(parents) or self._regress(node, parents)
            growing = False
            for bit in regression.additions:
                sensitive |= bit
                if predecessors & bit:
                    parents, growing = parents | bit, True
                    break
        while regression.removal:
            parents ^= regression.removal
            regression = known.get(parents) or self._regress(node, parents)
        return Family(regression.cost, parents, sensitive)

    def _regress(self, node: int, parents: int) -> _Regression:
        given = members(parents)
        cross = self._correlation.take(given, axis=0)
        inverse = np.linalg.inv(cross.take(given, axis=1))
        slopes = inverse @ cross
        variances = 1 - (slopes * cross).sum(axis=0)
        own, variance = slopes[:, node], float(variances[node])
        variances.put(given, np.inf)
        explained = (self._correlation[node] - own @ cross) ** 2 / variances * self._allowed[node]
        useful = (explained > self._worthwhile * variance).nonzero()[0]
        ranked = useful[(-explained[useful]).argsort()].tolist() if len(given) < self._most_parents else []
        losses = zip((own**2 / inverse.diagonal()).tolist(), given, strict=True)
        loss, weakest = min((pair for pair in losses if not self._required[node] >> pair[1] & 1), default=(np.inf, 0))
        regression = self._known[node][parents] = _Regression(
            cost=self._rows * log(variance) + self._penalty * len(given),
            additions=[self._bits[other] for other in ranked],
            removal=self._bits[weakest] if loss < self._worthwhile * (variance + loss) else 0,
        )
        return regression


def _inflation(problem: Problem) -> float:
    """About how many times larger the known noise makes a squared partial correlation that is truly zero."""
    log_ratio = np.linalg.slogdet(problem.moments.sampled)[1] - np.linalg.slogdet(problem.moments.covariance)[1]
    return min(float(np.exp(2 * log_ratio / problem.width)), _MOST_INFLATION)

"""A node's parents among its predecessors, by cached grow-shrink (Andrews et al., 2023). Sets are bit masks."""

from abc import ABC, abstractmethod
from itertools import compress
from math import log
from typing import NamedTuple

import numpy as np

from anchored.knowledge import Knowledge
from anchored.matrices import correlation_of
from anchored.problem import Problem

_MOST_EDGES = 4000  # bounds the information matrix of a fit
_MOST_INFLATION = 8


class Family(NamedTuple):
    cost: float
    parents: int
    sensitive: int  # the nodes whose coming or going among the predecessors could change the parents


class ParentScore(NamedTuple):
    cost: float
    additions: list[int]  # the nodes that would lower the cost, best first, as bits
    removal: int  # the parent whose loss would lower the cost most, if any


def most_parents(width: int) -> int:
    """The number of parents at which the search stops adding more."""
    return _MOST_EDGES // width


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


class ParentChooser(ABC):
    """Grow-shrink over the regressions of one model."""

    def __init__(self, knowledge: Knowledge) -> None:
        self.knowledge, self._most_parents = knowledge, most_parents(len(knowledge.allowed))
        self._bits = [1 << node for node in range(len(knowledge.allowed))]
        self._required = [sum(compress(self._bits, column)) for column in knowledge.required.T.tolist()]
        self._known: list[dict[int, ParentScore]] = [{} for _ in self._bits]

    def choose(self, node: int, predecessors: int) -> Family:
        """Add the best predecessor while one helps, then drop the weakest parent while that helps."""
        known, parents, sensitive = self._known[node], self._required[node], 0
        growing = True
        while growing:
            regression = known.get(parents) or known.setdefault(parents, self._regress(node, parents))
            growing = False
            for bit in regression.additions:
                sensitive |= bit
                if predecessors & bit:
                    parents, growing = parents | bit, True
                    break
        while regression.removal:
            parents ^= regression.removal
            regression = known.get(parents) or known.setdefault(parents, self._regress(node, parents))
        return Family(regression.cost, parents, sensitive)

    @abstractmethod
    def _regress(self, node: int, parents: int) -> ParentScore: ...

    def _ranked(self, node: int, given: list[int], cost: float, gains: np.ndarray, losses: np.ndarray) -> ParentScore:
        """From what each other node would add and each parent adds, in units of what pays for its edge."""
        useful = (gains > 1).nonzero()[0]
        ranked = useful[(-gains[useful]).argsort()].tolist() if len(given) < self._most_parents else []
        free = (pair for pair in zip(losses.tolist(), given, strict=True) if not self._required[node] >> pair[1] & 1)
        loss, weakest = min(free, default=(np.inf, 0))
        return ParentScore(cost, [self._bits[other] for other in ranked], self._bits[weakest] if loss < 1 else 0)


class LinearChooser(ParentChooser):
    """Minimises n ln(residual variance) + penalty * parents on the covariance of X at one error variance."""

    def __init__(self, problem: Problem, eta: float, penalty_factor: float = 1) -> None:
        super().__init__(problem.knowledge)
        self._correlation, self._rows = correlation_of(problem.latent(eta)), problem.rows
        penalties = penalty_factor * problem.penalty * _inflation(problem) / problem.weights
        self._penalties = penalties.tolist()
        # One over the squared partial correlation that pays for an edge: [effect, cause].
        self._worth = problem.knowledge.allowed.T / -np.expm1(-penalties / problem.rows)

    def _regress(self, node: int, parents: int) -> ParentScore:
        given, worth = members(parents), self._worth[node]
        cross = self._correlation.take(given, axis=0)
        inverse = np.linalg.inv(cross.take(given, axis=1))
        slopes = inverse @ cross
        variances = 1 - (slopes * cross).sum(axis=0)
        own, variance = slopes[:, node], float(variances[node])
        variances.put(given, np.inf)
        gains = (self._correlation[node] - own @ cross) ** 2 * worth / (variances * variance)
        losses = own**2 / inverse.diagonal()
        cost = self._rows * log(variance) + sum(self._penalties[node][parent] for parent in given)
        return self._ranked(node, given, cost, gains, losses * worth.take(given) / (variance + losses))


def _inflation(problem: Problem) -> float:
    """About how many times larger the known noise makes a squared partial correlation that is truly zero."""
    log_ratio = np.linalg.slogdet(problem.moments.sampled)[1] - np.linalg.slogdet(problem.moments.covariance)[1]
    return min(float(np.exp(2 * log_ratio / problem.width)), _MOST_INFLATION)

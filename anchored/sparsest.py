"""The sparsest permutation (Raskutti and Uhler, 2018): the order whose independence tests leave the fewest edges."""

from itertools import combinations

import numpy as np

from anchored.independence import dependence_given_rest
from anchored.orders import first_order, search_orders
from anchored.parents import LinearChooser
from anchored.problem import Problem

_MOST_EXACT = 10
_TIE_BREAK = 1e-3  # Among equally sparse orders, the one whose missing edges are weakest wins.
_INEXACT = f"With more than {_MOST_EXACT} columns not every order is tried, so a sparser graph may exist."


def sparsest_permutation(problem: Problem, eta: float) -> tuple[np.ndarray, tuple[str, ...]]:
    """The sparsest DAG at this error variance, and reasons to doubt it."""
    exact = problem.width <= _MOST_EXACT
    if exact:
        order = _best_order(problem, eta)
    else:
        order, _ = search_orders(
            LinearChooser(problem, eta), first_order(problem.moments.covariance, problem.knowledge), thorough=True
        )
    dag = np.zeros((problem.width, problem.width), dtype=bool)
    for place, node in enumerate(order[1:], start=1):
        members = np.array([order[: place + 1]])
        edges, _ = _edges_within(problem, eta, members)
        dag[members[0], node] = edges[0, :, -1] & problem.knowledge.allowed[members[0], node]
    return dag, () if exact else (_INEXACT,)


def _edges_within(problem: Problem, eta: float, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each set, (sets, size): which pairs depend on each other given the rest, and how strongly."""
    cells = members[:, :, None], members[:, None, :]
    strength = dependence_given_rest(problem, eta, members)
    return (strength > problem.critical(members.shape[1] - 2)) | problem.knowledge.required[cells], strength


def _best_order(problem: Problem, eta: float) -> list[int]:
    """The best of all orders, by dynamic programming over the sets that can come first."""
    knowledge, bits = problem.knowledge, 1 << np.arange(problem.width)
    cost, last = np.zeros(2**problem.width), np.zeros(2**problem.width, dtype=int)
    last[bits] = np.arange(problem.width)
    for size in range(2, problem.width + 1):
        members = np.array(list(combinations(range(problem.width), size)))
        cells, sets = (members[:, :, None], members[:, None, :]), bits[members].sum(axis=1)
        edges, strength = _edges_within(problem, eta, members)
        # A forbidden edge that the tests call for outweighs all the permitted ones.
        price = np.where(edges, np.where(knowledge.allowed[cells], 1, problem.width**2), _TIE_BREAK * strength)
        totals = cost[sets[:, None] - bits[members]] + price.sum(axis=1)  # (sets, which member comes last)
        totals[knowledge.before[cells].any(axis=2)] = np.inf
        cost[sets], last[sets] = totals.min(axis=1), members[np.arange(len(sets)), totals.argmin(axis=1)]
    order, left = [], bits.sum()
    while left:
        order.append(int(last[left]))
        left -= bits[order[-1]]
    return order[::-1]

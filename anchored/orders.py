"""Best order score search (BOSS; Andrews et al., 2023). Sets of nodes are bit masks."""

from dataclasses import replace
from math import fsum

import numpy as np

from anchored.knowledge import Knowledge
from anchored.parents import ParentChooser, members

_GAIN = 1e-3  # Equivalent orders differ by rounding alone.
_MOST_SHUFFLED = 30


def first_order(covariance: np.ndarray, knowledge: Knowledge) -> list[int]:
    """An order that the knowledge permits: last comes, each time, the node with the largest residual variance."""
    precision, left, order = np.linalg.inv(covariance), np.ones(len(covariance), dtype=bool), []
    while left.any():
        free = left & ~knowledge.before[:, left].any(axis=1)
        node = int(np.where(free, np.diag(precision), np.inf).argmin())
        precision = precision - np.outer(precision[node], precision[node] / precision[node, node])
        left[node] = False
        order.append(node)
    return order[::-1]


def fresh_order(dag: np.ndarray, knowledge: Knowledge, generator: np.random.Generator) -> list[int]:
    """A random order that the knowledge permits. With many nodes it also fits the DAG, or the search would be slow."""
    before = knowledge.before | dag if len(dag) > _MOST_SHUFFLED else knowledge.before
    return first_order(np.diag(generator.uniform(1, 2, len(dag))), replace(knowledge, before=before))


def search_orders(chooser: ParentChooser, order: list[int], thorough: bool = False) -> tuple[list[int], np.ndarray]:
    """The best order reached by moving one node at a time, and its DAG.

    A `thorough` search goes on to reverse each edge in turn and descend from there.
    """
    search = _Search(chooser, chooser.knowledge.before.tolist(), order)
    # An escape that doesn't pay may still end in an equivalent order, from which a move does.
    while search.descend(search.order) or (thorough and (search.escape() or search.descend(search.order))):
        pass
    dag = np.zeros((len(order), len(order)), dtype=bool)
    for cause, effect in search.edges():
        dag[cause, effect] = True
    return search.order, dag


class _Search:
    """An order, with each node's predecessors and its best parents among them."""

    def __init__(self, parents: ParentChooser, before: list[list[bool]], order: list[int]) -> None:
        self.choose, self.before = parents.choose, before
        self.prefixes = dict.fromkeys(order, 0)
        self.families = {node: self.choose(node, 0) for node in order}
        self._adopt(order)

    def edges(self) -> list[tuple[int, int]]:
        return [(cause, effect) for effect in self.order for cause in members(self.families[effect].parents)]

    def descend(self, nodes: list[int]) -> bool:
        """Put each of these nodes in its best place, and say whether any moved."""
        return sum(self._move(node) for node in nodes) > 0

    def escape(self) -> bool:
        """Try to leave a local optimum by reversing each edge, and say whether that paid."""
        start = self._cost()
        for cause, effect in self.edges():
            order, families, cost = self.order, self.families, self._cost()
            if not families[effect].parents >> cause & 1 or self.before[cause][effect]:
                continue
            self._adopt(self._tucked(cause, effect))
            nearby = 0
            for node, family in self.families.items():
                if family.parents != families[node].parents:
                    nearby |= family.parents | families[node].parents | 1 << node
            # The edge's own ends go last, or they would simply undo the reversal.
            nodes = [*members(nearby & ~(1 << cause | 1 << effect)), cause, effect]
            while self.descend(nodes):
                pass
            if self._cost() > cost + _GAIN:
                self._adopt(order)
        return self._cost() < start - _GAIN

    def _tucked(self, cause: int, effect: int) -> list[int]:
        """The order with the effect, and its ancestors after the cause, moved ahead of the cause (Lam et al., 2022)."""
        start, end = self.order.index(cause), self.order.index(effect)
        moved, left, ancestors = [effect], [], self.families[effect].parents
        for node in self.order[end - 1 : start : -1]:
            if ancestors >> node & 1 or any(self.before[node][other] for other in moved):
                moved.append(node)
                ancestors |= self.families[node].parents
            else:
                left.append(node)
        if any(self.before[cause][other] for other in moved):
            return self.order
        return [*self.order[:start], *moved[::-1], cause, *left[::-1], *self.order[end + 1 :]]

    def _cost(self) -> float:
        return fsum(family.cost for family in self.families.values())

    def _adopt(self, order: list[int]) -> None:
        self.order, self.families, prefix = order, dict(self.families), 0
        for node in order:
            if (prefix ^ self.prefixes[node]) & self.families[node].sensitive:
                self.families[node] = self.choose(node, prefix)
            self.prefixes[node] = prefix
            prefix |= 1 << node

    def _move(self, node: int) -> bool:
        here = self.order.index(node)
        gain_earlier, steps_earlier = self._slide(node, self.order[:here][::-1])
        gain_later, steps_later = self._slide(node, self.order[here + 1 :])
        if not (steps_earlier or steps_later):
            return False
        order = [other for other in self.order if other != node]
        order.insert(here - steps_earlier if gain_earlier > gain_later else here + steps_later, node)
        self._adopt(order)
        return True

    def _slide(self, node: int, passed: list[int]) -> tuple[float, int]:
        """The best gain from moving the node past the first few of `passed`, and how many those are."""
        own, prefix = self.families[node], self.prefixes[node]
        gain, best, best_steps = own.cost, 0.0, 0
        for steps, other in enumerate(passed, start=1):
            if self.before[node][other] or self.before[other][node]:
                break
            prefix ^= 1 << other
            if own.sensitive >> other & 1:
                own = self.choose(node, prefix)
            theirs = self.families[other]
            if theirs.sensitive >> node & 1:
                gain += theirs.cost - self.choose(other, self.prefixes[other] ^ 1 << node).cost
            if gain - own.cost > best + _GAIN:
                best, best_steps = gain - own.cost, steps
        return best, best_steps

"""Between DAGs and partly directed graphs, all as boolean matrices [cause, effect]. An undirected edge is both arcs."""

from collections.abc import Mapping, Set
from typing import TypeVar

import numpy as np

from anchored.knowledge import Knowledge
from anchored.matrices import chained

Node = TypeVar("Node", int, str)


def cpdag_of(dag: np.ndarray, knowledge: Knowledge) -> np.ndarray:
    """The DAG with only those directions that its colliders and the knowledge compel (Meek, 1995).

    A hidden confounder counts as an edge with an arrowhead at both ends.
    """
    apart = ~(dag | dag.T | knowledge.confounded | np.eye(len(dag), dtype=bool))
    hidden = knowledge.confounded & ~(dag | dag.T)
    directed = dag & (chained(apart, dag | hidden) | ~knowledge.allowed.T)
    while True:
        loose = dag & ~directed
        compelled = loose & (chained((directed | hidden).T, apart) | chained(directed, directed))  # rules 1 and 2
        if not compelled.any():
            for cause, effect in np.argwhere(loose):
                compelled[cause, effect] = _by_rule_3_or_4(
                    cause, effect, directed, loose[cause] | loose[:, cause], apart
                )
        if not compelled.any():
            return dag | loose.T
        directed |= compelled


def _by_rule_3_or_4(cause: int, effect: int, directed: np.ndarray, beside: np.ndarray, apart: np.ndarray) -> bool:
    parents = directed[:, effect] & ~apart[cause]
    return bool(
        apart[parents & beside][:, parents & beside].any() or directed[beside & apart[effect]][:, parents].any()
    )


def extend(skeleton: np.ndarray, before: np.ndarray, early: np.ndarray) -> np.ndarray:
    """Direct the skeleton along an order that respects `before`, which has no cycle.

    New colliders are made only where no node can go last without one. Nodes marked `early` go first where they can.
    """

    def sets(matrix: np.ndarray) -> dict[int, set[int]]:
        return {node: set(np.flatnonzero(matrix[node]).tolist()) for node in reversed(range(len(matrix)))}

    arcs, undirected = skeleton & before, skeleton & ~before & ~before.T
    first = set(np.flatnonzero(early).tolist())
    rank, _ = extension_ranks(sets(before), sets(arcs.T), sets(undirected), sets(skeleton), first)
    place = np.array([rank[node] for node in range(len(skeleton))])
    return skeleton & (place[:, None] < place)


def extension_ranks(
    later: Mapping[Node, Set[Node]],
    parents: Mapping[Node, Set[Node]],
    undirected: Mapping[Node, Set[Node]],
    adjacent: Mapping[Node, Set[Node]],
    early: Set[Node] = frozenset(),
) -> tuple[dict[Node, int], bool]:
    """Each node's place in an order that directs the undirected edges, by taking off sinks (Dor and Tarsi, 1992).

    Args:
        later: For each node, those that must come after it.
        parents: For each node, those with a directed edge into it.
        undirected: For each node, those that an undirected edge joins it to.
        adjacent: For each node, those with which it forms no collider as a fellow parent.
        early: Nodes that go first where they can.

    Returns:
        The places, which lack some nodes if `later` has a cycle, and whether the order adds no cycle and no collider.
    """
    left, pending, rank, consistent = set(later), dict.fromkeys(later), dict[Node, int](), True

    def new_colliders(node: Node) -> int:
        neighbours = left & undirected[node]
        causes = neighbours | parents[node]
        return sum(len(causes - adjacent[other] - {other}) for other in neighbours)

    while left:
        if pending:
            node = next((each for each in reversed(pending) if each not in early), next(reversed(pending)))
            del pending[node]
            if not left.isdisjoint(later[node]) or new_colliders(node):
                continue
        elif sinks := [each for each in reversed(list(later)) if each in left and left.isdisjoint(later[each])]:
            node = min(sinks, key=lambda each: (new_colliders(each), each in early))
            consistent &= not new_colliders(node)
        else:
            return rank, False
        left.remove(node)
        rank[node] = len(left)
        pending.update(dict.fromkeys(sorted(left & (undirected[node] | parents[node]))))
    return rank, consistent

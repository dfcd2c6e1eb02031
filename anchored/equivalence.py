"""Between DAGs and partly directed graphs, all as boolean matrices [cause, effect]. An undirected edge is both arcs."""

import numpy as np

from anchored.knowledge import Knowledge
from anchored.matrices import chained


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
    """Direct the skeleton along an order that respects `before`, which has no cycle (Dor and Tarsi, 1992).

    New colliders are made only where no node can go last without one. Nodes marked `early` go first where they can.
    """
    neighbours = [set(np.flatnonzero(row).tolist()) for row in skeleton]
    loose = [set(np.flatnonzero(row).tolist()) for row in skeleton & ~before.T]
    successors = before.sum(axis=1)
    left = np.argsort(early, kind="stable").tolist()
    place = np.zeros(len(skeleton), dtype=int)

    def new_colliders(node: int) -> int:
        return sum(len(neighbours[node] - neighbours[other]) - 1 for other in loose[node] & neighbours[node])

    while left:
        sinks = [node for node in left if not successors[node]]
        last = next((node for node in sinks if not new_colliders(node)), None)
        last = min(sinks, key=new_colliders) if last is None else last
        left.remove(last)
        place[last] = len(left)
        successors -= before[:, last]
        for other in neighbours[last]:
            neighbours[other].remove(last)
    return skeleton & (place[:, None] < place)

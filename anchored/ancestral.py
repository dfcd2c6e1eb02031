"""Partial ancestral graphs (PAGs), which allow hidden confounders, as matrices of edge marks.

`marks[a, b]` is the mark at b on the edge between a and b. An arrowhead says that b doesn't cause a, a tail says that
it does, and a circle leaves that open.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from anchored.matrices import chained, closure

NONE, CIRCLE, ARROW, TAIL = range(4)

_EDGES = {(TAIL, ARROW): "->", (ARROW, ARROW): "<->", (CIRCLE, ARROW): "o->", (CIRCLE, CIRCLE): "o-o"}

Separates = Callable[[int, int, int], bool]  # whether the third node is in the set that separates the first two


def marks_of(cpdag: np.ndarray) -> np.ndarray:
    """A CPDAG in the same form, with circles on its undirected edges."""
    return np.select([cpdag & cpdag.T, cpdag, cpdag.T], [CIRCLE, ARROW, TAIL], NONE)


def edges_of(marks: np.ndarray, columns: Sequence[Hashable]) -> tuple[tuple[Hashable, str, Hashable], ...]:
    """Each edge once, as (a, "->", b), or with "<->", "o->" or "o-o"."""
    kinds = {(a, b): _EDGES.get((marks[b, a], marks[a, b])) for a, b in np.argwhere(marks).tolist()}
    return tuple(
        (columns[a], kind, columns[b]) for (a, b), kind in kinds.items() if kind and (a < b or not kinds[b, a])
    )


def directed(marks: np.ndarray) -> np.ndarray:
    return np.asarray((marks == ARROW) & (marks.T == TAIL))


def possibly_directed(marks: np.ndarray) -> np.ndarray:
    """[a, b]: whether the edge may be a -> b."""
    return np.asarray((marks != NONE) & (marks != TAIL) & (marks.T != ARROW))


def bidirected(marks: np.ndarray) -> np.ndarray:
    return np.asarray((marks == ARROW) & (marks.T == ARROW))


def visible(marks: np.ndarray) -> np.ndarray:
    """The directed edges that no hidden confounder can accompany (Zhang, 2008, "Causal reasoning ...")."""
    arcs, apart, seen = directed(marks), _apart(marks), np.zeros(marks.shape, dtype=bool)
    for effect in np.flatnonzero(arcs.any(axis=0)):
        parents = arcs[:, effect]
        entered = (marks[apart[effect]] == ARROW).any(axis=0) & parents
        seen[:, effect] = entered | closure(bidirected(marks) & np.outer(parents, parents))[entered].any(axis=0)
    return seen


def possibly_confounded(marks: np.ndarray) -> np.ndarray:
    """The pairs that have a hidden confounder in some graph of the class."""
    seen = visible(marks)
    return np.asarray((marks != NONE) & ~seen & ~seen.T)


def completed(marks: np.ndarray, separates: Separates) -> np.ndarray:
    """The marks after Zhang's (2008) rules 1 to 4 and 8 to 10; the others are for selection bias.

    A mark that would contradict those before it, as mistaken tests can, is left as it is.
    """
    marks = marks.copy()
    for _ in range(marks.size):
        before = marks.copy()
        for rule in (_away_from_colliders, _away_from_cycles, _double_triangles, _discriminated, _tails):
            for a, b, mark in rule(marks, separates):
                put(marks, a, b, mark)
            if (marks != before).any():
                break
        else:
            break
    return marks


def put(marks: np.ndarray, a: int, b: int, mark: int) -> None:
    """Turn the circle at b into this mark, with an arrowhead opposite a tail, if the graph then stays ancestral."""
    if marks[a, b] != CIRCLE or (mark == TAIL and marks[b, a] == TAIL):
        return
    trial = marks.copy()
    trial[a, b] = mark
    if mark == TAIL:
        trial[b, a] = ARROW
    if trial[b, a] == CIRCLE or not (closure(directed(trial)) & (trial.T == ARROW)).any():
        marks[:] = trial


Change = Iterator[tuple[int, int, int]]


def _apart(marks: np.ndarray) -> np.ndarray:
    return np.asarray((marks == NONE) & ~np.eye(len(marks), dtype=bool))


def _away_from_colliders(marks: np.ndarray, separates: Separates) -> Change:
    """Rule 1: a *-> b o-* c, with a and c apart, gives b -> c."""
    apart = _apart(marks)
    for b, c in np.argwhere((marks.T == CIRCLE) & chained((marks == ARROW).T, apart)):
        if any(separates(a, c, b) for a in np.flatnonzero((marks[:, b] == ARROW) & apart[c]).tolist()):
            yield c, b, TAIL


def _away_from_cycles(marks: np.ndarray, _: Separates) -> Change:
    """Rule 2: a -> b *-> c or a *-> b -> c gives a *-> c."""
    arcs, heads = directed(marks), marks == ARROW
    for a, c in np.argwhere((marks == CIRCLE) & (chained(arcs, heads) | chained(heads, arcs) | closure(arcs))):
        yield a, c, ARROW


def _double_triangles(marks: np.ndarray, _: Separates) -> Change:
    """Rule 3: a *-> b <-* c and a *-o d o-* c, with a and c apart, give d *-> b."""
    apart = _apart(marks)
    for d, b in np.argwhere(marks == CIRCLE):
        ends = (marks[:, b] == ARROW) & (marks[:, d] == CIRCLE)
        if apart[np.ix_(ends, ends)].any():
            yield d, b, ARROW


def _discriminated(marks: np.ndarray, separates: Separates) -> Change:
    """Rule 4: on a path d *-> ... <-> a <-* b o-* c whose inner nodes are parents of c, the set that parts d from c."""
    arcs, apart = directed(marks), _apart(marks)
    for c, b in np.argwhere(marks == CIRCLE):
        inner = arcs[:, c] & (marks[b] == ARROW)
        if inner.any():
            inner |= closure(bidirected(marks) & np.outer(arcs[:, c], arcs[:, c]))[inner].any(axis=0)
            for d in np.flatnonzero((marks[:, inner] == ARROW).any(axis=1) & apart[c])[:1]:
                if separates(d, c, b):
                    yield c, b, TAIL
                else:
                    yield from ((c, b, ARROW), (b, c, ARROW))


def _tails(marks: np.ndarray, _: Separates) -> Change:
    """Rules 8 to 10: a o-> c is a -> c where each way to direct the other edges leaves a path from a to c."""
    arcs, steps, apart = directed(marks), possibly_directed(marks), _apart(marks)
    ancestors = closure(arcs)
    for a, c in np.argwhere((marks == ARROW) & (marks.T == CIRCLE)):
        reached = {b: _uncovered(steps, apart, a, b) for b in np.flatnonzero(steps[a]).tolist() if b != c}
        parents = {b: set(np.flatnonzero(nodes & arcs[:, c])) for b, nodes in reached.items()}
        if (
            ancestors[a, c]
            or any(nodes[c] and apart[b, c] for b, nodes in reached.items())
            or any(
                apart[b, d] and parents[b] and parents[d] and len(parents[b] | parents[d]) > 1
                for b in parents
                for d in parents
            )
        ):
            yield c, a, TAIL


def _uncovered(steps: np.ndarray, apart: np.ndarray, start: int, first: int) -> np.ndarray:
    """The nodes on the possibly directed paths that begin with this edge and have no shielded triple."""
    seen, pending = np.zeros(steps.shape, dtype=bool), [(start, first)]
    seen[start, first] = True
    while pending:
        last, node = pending.pop()
        for following in np.flatnonzero(steps[node] & apart[last] & ~seen[node]).tolist():
            if following != start:
                seen[node, following] = True
                pending.append((node, following))
    return np.asarray(seen.any(axis=0))

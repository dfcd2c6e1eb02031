"""What the user knows about the graph."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from anchored.errors import DiscoveryError, listed, position
from anchored.matrices import closure

Groups = Iterable[Sequence[Hashable]]


@dataclass(frozen=True, eq=False)
class Knowledge:
    """Boolean matrices, indexed [cause, effect]."""

    required: np.ndarray
    allowed: np.ndarray
    before: np.ndarray  # what must precede what in the causal order; transitive
    confounded: np.ndarray  # symmetric

    @property
    def confounded_nodes(self) -> np.ndarray:
        return np.asarray(self.confounded.any(axis=0))

    def fixed_outside(self, dag: np.ndarray, free: np.ndarray) -> "Knowledge":
        """The knowledge that the DAG is right, except for the pairs marked `free`."""
        return replace(self, required=self.required | (dag & ~free), allowed=self.allowed & (dag | free))


def knowledge_of(
    columns: Sequence[Hashable],
    required: Groups = (),
    forbidden: Groups = (),
    tiers: Groups = (),
    confounded: Groups = (),
) -> Knowledge:
    """Check the user's statements against the columns and against each other."""
    musts, must_nots = _pairs(required, columns, "required"), _pairs(forbidden, columns, "forbidden")
    for cause, effect in np.argwhere(musts & must_nots):
        raise DiscoveryError(f'"{columns[cause]}" -> "{columns[effect]}" is both required and forbidden. Choose one.')
    if (looped := np.diag(closure(musts))).any():
        raise DiscoveryError(f"The required edges form a cycle through {listed(compress(columns, looped))}. Drop one.")
    before = closure(musts | _earlier(tiers, columns))
    if (looped := np.diag(before) & (musts | musts.T).any(axis=0)).any():
        raise DiscoveryError(
            f"The required edges among {listed(compress(columns, looped))} lead from a later tier to an earlier one. "
            "List the tiers earliest first, or drop an edge."
        )
    hidden = _pairs(confounded, columns, "confounded")
    allowed = ~(must_nots | before.T | np.eye(len(columns), dtype=bool))
    return Knowledge(musts, allowed, before, hidden | hidden.T)


def _positions(group: Sequence[Hashable], columns: Sequence[Hashable], setting: str) -> list[int]:
    if isinstance(group, str) or not isinstance(group, Iterable):
        raise DiscoveryError(f'{setting} holds {group!r}. Give lists of column names, as in [["A", "B"], ["C", "D"]].')
    return [position(name, columns, setting) for name in group]


def _pairs(pairs: Groups, columns: Sequence[Hashable], setting: str) -> np.ndarray:
    marked = np.zeros((len(columns), len(columns)), dtype=bool)
    for pair in pairs:
        ends = _positions(pair, columns, setting)
        if len(ends) != 2 or ends[0] == ends[1]:
            raise DiscoveryError(f"{setting} holds [{listed(pair)}]. Give pairs of two different columns.")
        marked[ends[0], ends[1]] = True
    return marked


def _earlier(tiers: Groups, columns: Sequence[Hashable]) -> np.ndarray:
    time = np.full(len(columns), np.nan)  # compares false with everything: a column in no tier is free
    for number, tier in enumerate(tiers):
        for member in _positions(tier, columns, "tiers"):
            if time[member] < number:
                raise DiscoveryError(f'"{columns[member]}" stands in two tiers. Keep it in one.')
            time[member] = number
    return time[:, None] < time

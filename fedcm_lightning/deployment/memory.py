"""A site's memory of whose rows its releases rested on, so that no two can be subtracted to show a few people."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fedcm_lightning.deployment.state import State, write
from fedcm_lightning.tables.people import People

FILE = "memory.npz"
ROWS = ""  # the topic of the rows that a study or a question selects. The others are arms, or a column's cells.


class Memory:
    """Sets of rows, by topic. It holds each row's mark, which is a hash of its cells, and none of the cells."""

    def __init__(self, state: State) -> None:
        self.path = state.folder / FILE

    def admit(self, marks: np.ndarray, people: People, sets: Mapping[str, np.ndarray]) -> bool:
        """Whether the `sets`, `(sets, rows)` by topic, are all far enough from earlier ones. Then they join those."""
        known, persons, topics, earlier = self._read()
        known = np.r_[known, np.setdiff1d(marks, known)]
        places = pd.Index(known).get_indexer(marks)
        # A person goes by the least mark among their rows, in whichever study said that these are one person's.
        persons = np.r_[persons, known[len(persons) :]]
        persons[places] = pd.Series(persons[places]).groupby(people.numbers).transform("min")
        everyone = People(pd.factorize(persons)[0], people.fewest)
        earlier = [np.unpackbits(each, count=len(known)).astype(bool) for each in earlier]
        added = list[tuple[str, np.ndarray]]()
        for topic, own in sets.items():
            alike = [each for name, each in zip(topics, earlier, strict=True) if name == topic]
            for rows in own:
                (new := np.zeros(len(known), bool))[places[rows]] = True
                if new.any() and not any((new == each).all() for each in alike):
                    beside = (each for name, each in added if name == topic and everyone[new & each].are_enough)
                    if _is_close(new, alike, everyone) or any(everyone[new ^ each].are_few for each in beside):
                        return False
                    added.append((topic, new))
        if added:
            topics, earlier = [*topics, *(topic for topic, _ in added)], [*earlier, *(new for _, new in added)]
            np.savez(saved := io.BytesIO(), known, persons, np.array(topics), np.packbits(earlier, axis=1))
            write(self.path, saved.getvalue())
        return True

    def _read(self) -> tuple[np.ndarray, np.ndarray, list[str], list[np.ndarray]]:
        if not self.path.exists():
            return np.zeros(0, np.int64), np.zeros(0, np.int64), [], []
        with np.load(self.path) as saved:
            known, persons, topics, sets = saved.values()
        return known, persons, topics.tolist(), [*sets]


def _is_close(new: np.ndarray, earlier: Sequence[np.ndarray], everyone: People) -> bool:
    """Whether a few people set it apart from an earlier set, or from any sum and difference of those.

    The latter is the audit of Chin and Ozsoyoglu (1982). A set that is itself so small is left to the small-count rule.
    """
    if any(everyone[new ^ each].are_few for each in earlier):
        return True
    if not (large := [each for each in earlier if everyone[each].are_enough]) or not everyone[new].are_enough:
        return False
    cells, codes = np.unique(np.packbits([new, *large], axis=0), axis=1, return_inverse=True)
    sizes = everyone.in_groups(codes.ravel(), cells.shape[1])
    target, *basis = np.unpackbits(cells, axis=0, count=1 + len(large))
    weighted = np.array(basis).T * np.sqrt(sizes)[:, None]

    def nearest(shares: np.ndarray) -> np.ndarray:
        return np.linalg.lstsq(weighted, shares * np.sqrt(sizes), rcond=None)[0] @ basis

    rival = nearest(target).round()
    return np.allclose(nearest(rival), rival, atol=1e-6) and 0 < sizes[rival != target].sum() < everyone.fewest

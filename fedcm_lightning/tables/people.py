"""Counting the people behind some of a site's rows."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class People:
    """Whose each row is, and the `fewest` people that anything may rest on. Indexing selects rows.

    >>> visits = People(np.array([0, 0, 0, 0, 0, 1, 2]), fewest=3)
    >>> visits.count, visits[:5].count, visits[:5].are_few, visits[:0].are_few
    (3, 1, True, False)
    """

    numbers: np.ndarray  # from 0
    fewest: int = 1
    repeat: bool = True  # False promises that no number does

    @classmethod
    def one_each(cls, rows: int, fewest: int = 1) -> "People":
        return cls(np.arange(rows), fewest, repeat=False)

    def __getitem__(self, rows: np.ndarray | slice) -> "People":
        return People(self.numbers[rows], self.fewest, self.repeat)

    @property
    def count(self) -> int:
        return len(np.unique(self.numbers) if self.repeat else self.numbers)

    @property
    def are_enough(self) -> bool:
        return self.count >= self.fewest

    @property
    def are_few(self) -> bool:
        """Some, but not enough."""
        return 0 < self.count < self.fewest

    @property
    def rows_for_enough(self) -> int:
        """So many rows are those of enough people, whichever they are."""
        sizes = np.sort(np.bincount(self.numbers))[::-1]
        return max(self.fewest, int(sizes[: self.fewest - 1].sum()) + 1)

    def in_groups(self, codes: np.ndarray, groups: int) -> np.ndarray:
        """The people who have a row in each group."""
        if self.repeat:
            codes = np.unique(self.numbers * groups + codes) % max(1, groups)
        return np.bincount(codes, minlength=groups)

    def at_least(self, rows: int) -> int:
        """A count as it may be told: a few rows are said to be `fewest`."""
        return rows and max(rows, self.fewest)

    def rounded(self, rows: np.ndarray) -> np.ndarray:
        """To the nearest multiple of `fewest`, so that no small count can be had by subtracting these."""
        return (rows + self.fewest // 2) // self.fewest * self.fewest

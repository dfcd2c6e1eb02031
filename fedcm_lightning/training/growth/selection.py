"""Choosing terms and their coefficients from normal equations alone.

Lines and curves are all kept, and shrunk by empirical Bayes. Any other term has to earn its cost.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve

MOST_CHOSEN = 120
TAILS = 4.0  # Student's degrees of freedom. Shrinking a strong confounder's slope would leave its bias in the effect.


@dataclass(frozen=True)
class Equations:
    """For a residual variance of one. The first terms, up to `dense`, are those that are always kept."""

    gram: np.ndarray
    dense: int
    precisions: np.ndarray  # of each coefficient's prior
    costs: np.ndarray  # of the other terms, as squared z-scores

    def solved(self, moments: np.ndarray, share: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients and their variances, if only a `share` of the rows is behind the `moments`."""
        full, dense = self.gram + np.diag(self.precisions / share), slice(self.dense)
        rest = slice(self.dense, None)
        along = cho_solve(cho_factor(full[dense, dense]), full[dense, rest])
        left = full[rest, rest] - full[rest, dense] @ along, moments[rest] - moments[dense] @ along
        kept = [*range(self.dense), *(self.dense + each for each in stepwise(*left, self.costs / share))]
        inverse, found = np.linalg.inv(full[np.ix_(kept, kept)]), np.zeros((2, len(moments)))
        found[:, kept] = inverse @ moments[kept], inverse.diagonal()
        return found[0], found[1]


class Step:
    """One of Newton's, from the coefficients `before`, at which the folds' rows have the `scores`."""

    def __init__(self, equations: Equations, before: np.ndarray, scores: np.ndarray, costs: np.ndarray) -> None:
        self.equations, self.scores, self.start = equations, scores, equations.gram @ before
        self.coefficients, self.variances = equations.solved(self.start + scores.sum(0))
        self.determined = (1 - equations.precisions * self.variances) * (self.variances > 0)  # by the rows, of each
        self.sizes, change = equations.gram.diagonal() ** 0.5, self.coefficients - before
        self.explained = change @ (2 * scores.sum(0) - equations.gram @ change)
        joined = ((self.coefficients != 0).astype(float) - (before != 0))[equations.dense :]
        self.gain = self.explained - joined @ costs

    def without_each_fold(self) -> list[np.ndarray]:
        """The other folds are taken to have their share of the Gram matrix."""
        share = 1 - 1 / len(self.scores)
        others = (self.scores.sum(0) - each for each in self.scores if share)
        return [self.equations.solved(self.start + each / share, share)[0] for each in others]


def stepwise(gram: np.ndarray, moments: np.ndarray, costs: np.ndarray) -> list[int]:
    """Forward selection, then backward, twice. Of two terms that say the same, the earlier wins, however sums round."""
    costs = costs * np.linspace(1, 1.02, len(costs))
    chosen: list[int] = []
    for _ in range(2):
        chosen = _forward(gram, moments, costs, chosen)
        before = len(chosen)
        while chosen:
            inverse = np.linalg.inv(gram[np.ix_(chosen, chosen)])
            worth = (inverse @ moments[chosen]) ** 2 / inverse.diagonal() / costs[chosen]
            if worth.min() >= 1:
                break
            del chosen[worth.argmin()]
        if len(chosen) == before:
            break
    return chosen


def _forward(gram: np.ndarray, moments: np.ndarray, costs: np.ndarray, first: list[int]) -> list[int]:
    """By a Cholesky factor that gains a row with each term."""
    factor, left, moments, chosen = (
        np.zeros((MOST_CHOSEN, len(gram))),
        gram.diagonal().copy(),
        moments.copy(),
        list[int](),
    )
    for step in range(min(MOST_CHOSEN, len(gram))):
        worth = np.where(left > 1e-9 * gram.diagonal(), moments**2 / np.maximum(left, 1e-300) / costs, 0)
        best = first[step] if step < len(first) else int(worth.argmax())
        if step >= len(first) and worth[best] < 1:
            break
        factor[step] = (gram[best] - factor[:step, best] @ factor[:step]) / left[best] ** 0.5
        moments -= factor[step] * moments[best] / left[best] ** 0.5
        left -= factor[step] ** 2
        chosen.append(best)
    return chosen


def reweighed(
    coefficients: np.ndarray, variances: np.ndarray, precisions: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """A step of MacKay's (1992) for the precisions, where those of one group follow one Student's t."""
    determined, squares = (1 - precisions * variances).clip(1e-9, 1), coefficients**2

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, values)[groups]

    spread = total(precisions * squares) / total(precisions) * total(np.ones(len(groups))) / total(determined)
    return (TAILS + determined) / (TAILS * spread + squares + 1e-12)


def unblurred(scores: np.ndarray, gram: np.ndarray, noise: float) -> np.ndarray:
    """Wiener's filter. Along a contrast of terms that rests on few rows, `scores` hold only the gate's `noise`."""
    return scores - cho_solve(cho_factor(gram / noise + np.eye(len(gram))), scores.T).T if noise else scores

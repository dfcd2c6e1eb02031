"""A site's moments with dropped cells treated as missing, by EM (Dempster, Laird and Rubin, 1977).

This is much more precise than the moment transform, but holds only where every zero is a dropped cell.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from anchored.errors import DiscoveryError, listed
from anchored.matrices import collinear
from anchored.noise import Moments

_PAIRS_PER_COLUMN = 5  # With fewer jointly kept cells, a site's own maximum likelihood is too biased to pool.
_RATE_SLACK = 0.03  # Users round their keep rates.
_BATCH_CELLS = 2_000_000
_MOST_STEPS = 300
_TOLERANCE = 0.02  # in standard errors of a correlation


def can_impute(values: np.ndarray, keep: np.ndarray, columns: Sequence[Hashable], site: str) -> bool:
    """Whether dropout explains all the zeros, and enough cells are left to fill them in."""
    rows, width = values.shape
    surplus = np.where(keep < 1, (values != 0).mean(axis=0) - keep, 0)
    slack = _RATE_SLACK + 5 * np.sqrt(keep * (1 - keep) / rows)
    if (surplus > slack).any():
        raise DiscoveryError(
            f"{site} has far fewer zeros in {listed(compress(columns, surplus > slack))} than the keep rate implies. "
            "Give the share of cells that were kept, for each column if it differs."
        )
    if (surplus < -slack).any() or rows * keep.min() ** 2 < _PAIRS_PER_COLUMN * width:
        return False
    kept = np.ma.masked_array(values, (values == 0) & (keep < 1))
    return bool(np.ma.ptp(kept, axis=0).filled(0).all()) and not collinear(values.T @ values).any()


def em_moments(values: np.ndarray, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maximum-likelihood mean and covariance of the values before dropout."""
    dropped = (values == 0) & (keep < 1)
    kept = np.ma.masked_array(values, dropped)
    centre, scale = kept.mean(axis=0).data, kept.std(axis=0).data
    standard = ((kept - centre) / scale).filled(0)
    batches = list(_batches(dropped))
    mean, covariance = np.zeros(len(keep)), np.eye(len(keep))
    for _ in range(_MOST_STEPS):
        previous = covariance
        mean, covariance = _step(standard, dropped, batches, mean, covariance)
        if np.abs(covariance - previous).max() < _TOLERANCE / np.sqrt(len(values)):
            break
    return centre + scale * mean, covariance * np.outer(scale, scale)


def with_lost_information(completed: Moments, keep: np.ndarray) -> Moments:
    """Completed moments with their sampling error: each column's residual is known from only `keep` of the rows."""
    residual_variance = 1 / np.diag(np.linalg.inv(completed.covariance))
    return replace(completed, removed_variance=(1 / keep - 1) * residual_variance)


def _batches(dropped: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows that lost equally many cells, (rows,), with the columns that each lost, (rows, lost)."""
    counts = dropped.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, 1 + len(alike) * count**2 // _BATCH_CELLS):
            yield rows, np.nonzero(dropped[rows])[1].reshape(-1, count)


def _step(
    values: np.ndarray,
    dropped: np.ndarray,
    batches: list[tuple[np.ndarray, np.ndarray]],
    mean: np.ndarray,
    covariance: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    precision = np.linalg.inv(covariance)
    filled = np.where(dropped, 0, values - mean)
    pull = filled @ precision
    spread = np.zeros(precision.size)
    for rows, lost in batches:
        cells = lost[:, :, None] * len(mean) + lost[:, None, :]
        conditional = np.linalg.inv(precision.take(cells))  # (rows, lost, lost)
        filled[rows[:, None], lost] = -np.einsum("rij,rj->ri", conditional, pull[rows[:, None], lost])
        spread += np.bincount(cells.ravel(), conditional.ravel(), minlength=precision.size)
    shift = filled.mean(axis=0)
    second = (filled.T @ filled + spread.reshape(precision.shape)) / len(values)
    return mean + shift, (second + second.T) / 2 - np.outer(shift, shift)

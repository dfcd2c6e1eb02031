"""Means and covariances where cells or whole columns are missing, by EM (Dempster, Laird and Rubin, 1977)."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.linalg import block_diag

from anchored.matrices import orthonormal, raised

ROWS_PER_TERM = 4  # With fewer, a site's own maximum likelihood is too biased to pool.

_BATCH_CELLS = 2_000_000
_MOST_STEPS = 300


def suits_em(blocks: Sequence[np.ndarray]) -> bool:
    """Whether a typical pair of columns is observed in enough rows for this many terms."""
    observed = np.array([~np.isnan(block[:, 0]) for block in blocks], dtype=np.float32)
    return bool(np.mean(observed @ observed.T) >= ROWS_PER_TERM * sum(block.shape[1] for block in blocks))


def site_moments(blocks: Sequence[np.ndarray], tolerance: float = 0.02) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance (divided by the rows) of all terms, from one (rows, terms) block for each column.

    Missing cells are handled by EM, to a `tolerance` in standard errors, or with few rows by pairwise deletion.
    """
    if not any(np.isnan(block[:, 0]).any() for block in blocks):
        return _complete_moments(np.vstack([block.T for block in blocks]).T)
    # Terms of one column are missing together, and nearly collinear. EM runs on an orthonormal basis of each block.
    centres, bases, loadings = [], [], []
    for block in blocks:
        centre, covariance = _complete_moments(block[~np.isnan(block[:, 0])])
        weights = orthonormal(covariance, 1e-8)
        centres.append(centre)
        bases.append((block - centre) @ weights)
        loadings.append(covariance @ weights)
    values, loading = np.hstack(bases), block_diag(*loadings)
    mean, covariance = _em(values, tolerance) if suits_em(blocks) and values.size else _pairwise(values)
    return np.concatenate(centres) + loading @ mean, loading @ covariance @ loading.T


def filled_in(covariances: np.ndarray, shares: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Each site's covariance, with what it lacks or seldom observes taken from the other sites.

    A site counts as nested groups of rows: one for each share of observed cells, rounded to a power of two, which
    observes the terms with at least that share. EM then needs only the covariances.

    Shapes: covariances and the result (sites, terms, terms), shares (sites, terms), freedom (sites,).
    """
    rounded = np.where(shares > 0, 2 ** np.round(np.log2(np.maximum(shares, 1e-9))), 0)
    if (rounded == rounded[0]).all():
        return covariances
    weights = rounded * freedom[:, None]
    scale = np.sqrt(np.einsum("st,stt->t", weights, covariances) / weights.sum(axis=0))
    scale = np.outer(scale, scale)
    observed, pooled = covariances / scale, np.eye(len(scale))
    for _ in range(_MOST_STEPS):
        expected = np.array([_expected(*site, pooled) for site in zip(observed, rounded, strict=True)])
        previous, pooled = pooled, np.average(expected, axis=0, weights=freedom)
        if np.abs(pooled - previous).max() < 0.01 / np.sqrt(freedom.sum()):
            break
        pooled = raised(pooled, 1e-9)
    return expected * scale


def _expected(covariance: np.ndarray, shares: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    total, steps = np.zeros_like(pooled), np.unique([0, 1, *shares])
    for step, weight in zip(steps[1:], np.diff(steps), strict=True):
        seen = shares >= step
        among = np.ix_(seen, seen)
        slopes = np.linalg.solve(pooled[among], pooled[seen])
        total += weight * (pooled + slopes.T @ (covariance[among] - pooled[among]) @ slopes)
    return total


def _complete_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centred = values - values[0]  # leaves a constant column exactly zero
    shift = centred.mean(axis=0)
    centred -= shift
    return values[0] + shift, centred.T @ centred / len(values)


def _pairwise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each covariance from the rows that have both terms, about those rows' means, which leaves it unbiased."""
    seen, filled = (~np.isnan(values)).astype(float), np.nan_to_num(values)
    counts, sums = seen.T @ seen, filled.T @ seen
    products = filled.T @ filled - sums * sums.T / np.maximum(counts, 1)
    return np.zeros(len(counts)), products / np.maximum(counts - 1, 1) * (1 - 1 / len(values))


def _em(values: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    missing = np.isnan(values)
    batches, ridge = list(_batches(missing)), np.diag(missing.mean(axis=0) / (~missing).sum(axis=0))
    mean, covariance = np.zeros(values.shape[1]), np.eye(values.shape[1])
    for _ in range(_MOST_STEPS):
        previous = covariance
        mean, covariance = _step(
            values, missing, batches, mean, np.linalg.inv(covariance + ridge + 1e-9 * np.eye(len(mean)))
        )
        if np.abs(covariance - previous).max() < tolerance / np.sqrt(len(values)):
            break
    return mean, covariance


def _batches(missing: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows that lack equally many terms, (rows,), with the terms that each lacks, (rows, lost)."""
    counts = missing.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, 1 + len(alike) * count**2 // _BATCH_CELLS):
            yield rows, np.nonzero(missing[rows])[1].reshape(-1, count)


def _step(
    values: np.ndarray,
    missing: np.ndarray,
    batches: list[tuple[np.ndarray, np.ndarray]],
    mean: np.ndarray,
    precision: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    filled = np.where(missing, 0, values - mean)
    gradient = filled @ precision
    spread = np.zeros(precision.size)
    for rows, lost in batches:
        cells = lost[:, :, None] * len(mean) + lost[:, None, :]
        conditional = np.linalg.inv(precision.take(cells))  # (rows, lost, lost)
        filled[rows[:, None], lost] = -np.einsum("rij,rj->ri", conditional, gradient[rows[:, None], lost])
        spread += np.bincount(cells.ravel(), conditional.ravel(), minlength=precision.size)
    shift = filled.mean(axis=0)
    second = (filled.T @ filled + spread.reshape(precision.shape)) / len(values)
    return mean + shift, (second + second.T) / 2 - np.outer(shift, shift)

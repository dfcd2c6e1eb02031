"""Small facts about covariance and adjacency matrices."""

import numpy as np

_SINGULAR = 1e-8  # the eigenvalue of a correlation matrix that an exact relation leaves after rounding in a file


def correlation_of(covariance: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.diag(covariance))
    return covariance / np.outer(scale, scale)


def collinear(covariance: np.ndarray) -> np.ndarray:
    """Which columns take part in an exact linear relation."""
    values, vectors = np.linalg.eigh(correlation_of(covariance))
    return np.linalg.norm(vectors[:, values < _SINGULAR], axis=1) > np.sqrt(_SINGULAR)


def chained(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[i, j]: whether first[i, k] and second[k, j] for some k."""
    return first.astype(np.float32) @ second.astype(np.float32) > 0


def closure(arcs: np.ndarray) -> np.ndarray:
    """[i, j]: whether a path of one arc or more leads from i to j."""
    while not np.array_equal(longer := arcs | chained(arcs, arcs), arcs):
        arcs = longer
    return longer


def independent_terms(covariance: np.ndarray, least: float) -> np.ndarray:
    """Which terms have more than this share of their variance left, given the earlier ones that do."""
    left, kept = covariance.copy(), np.zeros(len(covariance), dtype=bool)
    for term in range(len(left)):
        if left[term, term] > least * covariance[term, term] > 0:
            kept[term] = True
            left -= np.outer(left[term], left[term] / left[term, term])
    return kept


def orthonormal(covariance: np.ndarray, least: float) -> np.ndarray:
    """Weights, (terms, kept), that make the `independent_terms` orthonormal in turn."""
    kept = independent_terms(covariance, least)
    scale = np.sqrt(np.diag(covariance)[kept])
    root = np.linalg.cholesky(covariance[np.ix_(kept, kept)] / np.outer(scale, scale))
    return np.eye(len(kept))[:, kept] / scale @ np.linalg.inv(root).T


def raised(covariance: np.ndarray, least: float) -> np.ndarray:
    """The matrix with no eigenvalue below `least`, which pairwise deletion doesn't ensure."""
    try:
        np.linalg.cholesky(covariance - least * np.eye(len(covariance)))
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(covariance)
        return (vectors * np.maximum(values, least)) @ vectors.T
    return covariance

"""Small facts about covariance and adjacency matrices."""

import numpy as np

_SINGULAR = 1e-8  # the eigenvalue of a correlation matrix that an exact relation leaves after rounding in a file


def collinear(covariance: np.ndarray) -> np.ndarray:
    """Which columns take part in an exact linear relation."""
    scale = np.sqrt(np.diag(covariance))
    values, vectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    return np.linalg.norm(vectors[:, values < _SINGULAR], axis=1) > np.sqrt(_SINGULAR)


def chained(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[i, j]: whether first[i, k] and second[k, j] for some k."""
    return first.astype(np.float32) @ second.astype(np.float32) > 0


def closure(arcs: np.ndarray) -> np.ndarray:
    """[i, j]: whether a path of one arc or more leads from i to j."""
    while not np.array_equal(longer := arcs | chained(arcs, arcs), arcs):
        arcs = longer
    return longer

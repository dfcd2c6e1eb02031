"""How often each edge returns when the data are resampled.

The covariance is redrawn from its Wishart distribution, which is the parametric bootstrap of Gaussian rows. The
sites send nothing more for it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from anchored.noise import Moments


def wishart(covariance: np.ndarray, freedom: float, generator: np.random.Generator) -> np.ndarray:
    """The covariance of new rows, by Bartlett's decomposition."""
    width = len(covariance)
    triangle = np.tril(generator.standard_normal((width, width)), k=-1)
    triangle += np.diag(np.sqrt(generator.chisquare(np.maximum(freedom - np.arange(width), 1))))
    root = np.linalg.cholesky(covariance) @ triangle
    return np.asarray(root @ root.T / freedom)


def resampled(moments: Moments, generator: np.random.Generator) -> Moments:
    """The moments of as many new rows."""
    drawn = wishart(moments.sampled, moments.rows - 1, generator)
    return replace(moments, covariance=drawn - np.diag(moments.removed_variance))


def edge_frequencies(cpdag: np.ndarray, resamples: Sequence[np.ndarray], columns: Sequence[Hashable]) -> pd.DataFrame:
    """One row for each pair that the graph or any resample joins, the steadiest first, pointing as in the graph."""
    arcs = np.array(resamples)
    back = arcs.swapaxes(1, 2)
    forward, undirected, adjacent = (each.mean(axis=0) for each in (arcs & ~back, arcs & back, arcs | back))
    pairs = np.argwhere(np.triu(cpdag | cpdag.T | (adjacent > 0)))
    pointed = [(b, a) if cpdag[b, a] and not cpdag[a, b] else (a, b) for a, b in pairs]
    table = pd.DataFrame(
        [
            (columns[a], columns[b], cpdag[a, b], adjacent[a, b], forward[a, b], forward[b, a], undirected[a, b])
            for a, b in pointed
        ],
        columns=["source", "target", "in_graph", "adjacent", "forward", "backward", "undirected"],
    )
    return table.sort_values("adjacent", ascending=False, kind="stable", ignore_index=True)

"""The latent Gaussian copula: each column is an increasing function, perhaps with steps, of a Gaussian variable."""

import numpy as np

from anchored.matrices import raised
from anchored.noise import Moments
from anchored.sites import AlignedTerms, SiteMoments

_NEWTON_STEPS = 8
_STRONGEST = 0.9999


def latent_moments(sites: SiteMoments, scores: AlignedTerms) -> Moments:
    """The correlations of the Gaussian variables, from the covariances of the columns' normal scores.

    By Mehler's formula, scores with Hermite coefficients a and b have the covariance sum_k a_k b_k rho^k. A score
    with ties is its variable times a_1 plus uncorrelated noise, which widens the sampling error.
    """
    observed, coefficients = sites.pooled(scores), sites.hermite  # (columns, orders)
    # Where cells are missing, EM may find a wider spread than that of the scores which were seen.
    spread = np.sqrt(np.diag(observed) / coefficients[:, 0])
    observed = observed / np.outer(spread, spread)
    products, orders = coefficients[:, None] * coefficients, np.arange(1, coefficients.shape[1] + 1)
    rho = np.zeros_like(observed)
    for _ in range(_NEWTON_STEPS):
        powers = products * rho[..., None] ** (orders - 1)
        slope = np.maximum(powers @ orders, products[..., 0] / 4)
        rho = np.clip(rho + (observed - rho * powers.sum(axis=2)) / slope, -_STRONGEST, _STRONGEST)
    np.fill_diagonal(rho, 1)
    rows, noise = int((sites.rows - 1).sum()) + 1, np.maximum(1 / coefficients[:, 0] - 1, 0)
    sampled = raised(rho + np.diag(noise), 1 / np.sqrt(rows) if sites.pairwise else 1 - _STRONGEST)
    return Moments(sites.columns, rows, np.zeros(len(rho)), sampled - np.diag(noise), noise)

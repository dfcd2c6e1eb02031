"""How the columns depart from the linear Gaussian model: long tails, bends, and slopes that differ between sites."""

from typing import NamedTuple

import numpy as np

from anchored.basis import Basis, rare_chi_square
from anchored.matrices import closure, correlation_of
from anchored.pooling import repaired
from anchored.sites import SiteMoments

_LEVEL = 1e-3  # for all the pairs together
_UNEQUAL_VARIANCES = 1.5  # how much they may inflate a chi-square
_LONG_TAILED = 0.88  # the correlation of a value with its normal score; an exponential distribution has 0.90
_LEAST_DISAGREEMENT = 0.01  # as a share of the residual variance
_CLEARLY_STRONGER = 0.02  # as a share of all dependence


class Marginals(NamedTuple):
    long_tailed: np.ndarray  # for each column
    ranks_gain: float  # above 1 where the normal scores are clearly more dependent than the values; below -1, less


def shape_of(sites: SiteMoments) -> Marginals:
    """Under a Gaussian copula no function of the columns correlates more than their normal scores (Lancaster, 1957)."""
    terms, correlation = sites.expanded, correlation_of(sites.pooled(sites.expanded))
    values = np.flatnonzero(terms.degrees == 0)
    scores, normality = values.copy(), np.ones(len(sites.columns))
    for at in np.flatnonzero((terms.degrees == 1) & np.isin(sites.kinds[terms.owners], ("ordinal", "continuous"))):
        scores[values == at - 1], normality[terms.owners[at]] = at, correlation[at - 1, at]
    raw, ranked = (-np.linalg.slogdet(repaired(sites, correlation[np.ix_(each, each)]))[1] for each in (values, scores))
    chance = (len(values) ** 2 + 20) / sites.rows.sum()
    return Marginals(normality < _LONG_TAILED, float((ranked - raw) / (_CLEARLY_STRONGER * ranked + chance)))


def bends(basis: Basis) -> np.ndarray:
    """[a, b]: the evidence that the bends of b predict a, or what the other columns leave of a. Above 1 is clear."""
    (covariance,), place = basis.covariances, np.arange(basis.length)
    linear = (place < basis.responses[:, None]).ravel()
    precision = np.linalg.inv(covariance[np.ix_(linear, linear)])
    residuals = precision / np.sqrt(np.diag(precision))[:, None] * np.diag(basis.shares).mean()
    links = covariance[linear] * ~linear
    freedom = np.outer(basis.responses, basis.sizes - basis.responses)
    starts = basis.responses.cumsum() - basis.responses
    statistics = np.maximum(
        *(
            np.add.reduceat((each**2).reshape(len(links), basis.width, -1).sum(axis=2), starts)
            for each in (links, residuals @ links)
        )
    )
    np.fill_diagonal(statistics, 0)
    rows = basis.rows.sum() * basis.scale * basis.shares
    return np.asarray(rows * statistics / (_UNEQUAL_VARIANCES * rare_chi_square(freedom, _LEVEL / basis.width**2)))


def disagreements(basis: Basis, dag: np.ndarray) -> np.ndarray:
    """[cause, effect]: the evidence that the sites' slopes differ, by Cochran's Q. Above 1 is clear."""
    evidence = np.zeros(dag.shape)
    if len(basis.rows) > 1:
        freedom = basis.freedom[:, 2] - basis.freedom[:, 0]
        least = freedom + _LEAST_DISAGREEMENT * basis.rows.sum()
        critical = np.maximum(rare_chi_square(freedom, _LEVEL / basis.width**2), least)
        for node in range(basis.width):
            fit = basis.regress(node, np.flatnonzero(dag[:, node]).tolist())
            evidence[:, node] = (fit.statistics[2] - fit.statistics[0]) * basis.shares[node] / critical[node]
    # A slope against the causal direction differs wherever the sites' variances do.
    return evidence * ~closure(dag).T

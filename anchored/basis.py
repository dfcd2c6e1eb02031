"""Each column as a block of orthonormal terms, and additive regressions among the blocks (Ramsey and Andrews, 2025)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtrc, chdtri

from anchored.matrices import orthonormal, raised
from anchored.sites import AlignedTerms, SiteMoments

_MOST_ROWS = 10_000  # With more, the basis's own error would pass for edges, so the evidence is scaled down to this.
_FEWEST_ROWS, _ROWS_PER_TERM = 30, 10  # of a site with regressions of its own; the smaller ones share theirs
_PRIOR_ROWS = 5  # of the pooled covariance in each site's, which keeps it regular
_HUGE = 1e12


class Fit(NamedTuple):
    """One node's regression on its parents, with tests of each column as a parent or as a further one.

    The tests are of a column's linear terms and of its whole block, with slopes that all sites share; then, where
    the sites are kept apart, the same two with each site's own slopes. Both arrays are (tests, columns).
    """

    deviance: float
    statistics: np.ndarray  # chi-squares
    prices: np.ndarray  # what each has to exceed to pay for an edge

    @property
    def evidence(self) -> np.ndarray:
        """For each column; an edge takes more than 1."""
        return np.asarray((self.statistics / self.prices).max(axis=0))


@dataclass(frozen=True, eq=False)
class Basis:
    """A column's block starts with its responses: one number, or a label's indicators. The rest are its bends.

    Blocks are padded to one length with terms that are independent of all else.
    """

    covariances: np.ndarray  # (groups of sites, columns * length, columns * length)
    rows: np.ndarray  # of each group
    responses: np.ndarray  # how many each column has
    sizes: np.ndarray  # its terms in all
    shares: np.ndarray  # of the rows that have both of two columns
    discrete: np.ndarray  # which columns are labels or binary

    @property
    def width(self) -> int:
        return len(self.sizes)

    @property
    def bent(self) -> bool:
        return bool((self.sizes > self.responses).any())

    @cached_property
    def length(self) -> int:
        return int(self.sizes.max())

    @cached_property
    def freedom(self) -> np.ndarray:
        """The degrees of freedom of each test: (effects, tests, causes)."""
        groups = sorted({1, len(self.rows)})
        return np.multiply.outer(
            self.responses, [each * terms for each in groups for terms in (self.responses, self.sizes)]
        )

    @cached_property
    def scale(self) -> float:
        """The share of the evidence that counts."""
        return min(1.0, _MOST_ROWS / float(self.rows.sum()))

    def regress(self, node: int, parents: Sequence[int]) -> Fit:
        """Wald's tests for the parents, and score tests for the other columns."""
        groups, length, count, parents = len(self.rows), self.length, len(parents), list(parents)
        given, own = self._terms[parents].ravel(), slice(node * length, node * length + self.responses[node])
        cross = self.covariances.take(given, axis=1)
        inverse = np.linalg.inv(cross.take(given, axis=2))
        slopes = inverse @ cross
        left = self.covariances[:, own] - cross[:, :, own].swapaxes(1, 2) @ slopes  # (groups, responses, terms)
        root = np.linalg.cholesky(left[:, :, own])
        whiten, used = np.linalg.inv(root), int(self.sizes[parents].sum())
        rows = np.maximum(self.rows - used, 1)
        deviance = 2 * self.rows @ np.log(root.diagonal(axis1=1, axis2=2)).sum(axis=1)
        deviance += self.responses[node] * (self.rows @ np.log(self.rows / rows) - groups * used)  # undoes overfitting

        # Each block's covariance, and that with the responses, given the other parents: (groups, columns, ., length).
        blocks = (groups, len(given), self.width, length)
        explained = cross.reshape(blocks).transpose(0, 2, 3, 1) @ slopes.reshape(blocks).transpose(0, 2, 1, 3)
        information = self._diagonal - explained
        links = (whiten @ left).reshape(groups, -1, self.width, length).swapaxes(1, 2)
        information[:, node], links[:, node] = self._diagonal[:, node], 0
        if count:
            own_blocks = np.linalg.inv(np.einsum("gcicj->gcij", inverse.reshape(groups, count, length, count, length)))
            weights = (whiten @ slopes[:, :, own].swapaxes(1, 2)).reshape(groups, -1, count, length).swapaxes(1, 2)
            information[:, parents], links[:, parents] = own_blocks, weights @ own_blocks
        family = self.shares[[node, *parents]].min(axis=0)  # A test has the rows of its least observed pair.
        share = np.maximum(np.minimum(family, family[[node, *parents]].min()), 1e-6)
        statistics = self._statistics(information, links, rows)
        return Fit(float(deviance), statistics, self.critical[node] / (share * self.scale))

    def _statistics(self, information: np.ndarray, links: np.ndarray, rows: np.ndarray) -> np.ndarray:
        # The last rows of this matrix's Cholesky factor hold what each term adds to those before it.
        length, size = self.length, self.length + links.shape[2]
        joint = np.zeros((*links.shape[:2], size, size))
        joint[..., :length, :length], joint[..., length:, :length] = information, links
        joint[..., length:, length:] = _HUGE * np.eye(size - length)
        joint *= rows[:, None, None, None]
        if len(rows) > 1:
            joint = np.concatenate([joint.sum(axis=0, keepdims=True), joint])
        steps = (np.linalg.cholesky(joint)[..., length:, :length] ** 2).sum(axis=2)
        if len(rows) > 1:
            steps = np.array([steps[0], steps[1:].sum(axis=0)])
        return np.einsum("gcl,tcl->gtc", steps, self._tested).reshape(-1, self.width)

    @cached_property
    def _terms(self) -> np.ndarray:
        return np.arange(self.width * self.length).reshape(self.width, self.length)

    @cached_property
    def _tested(self) -> np.ndarray:
        return (np.arange(self.length) < np.array([self.responses, self.sizes])[:, :, None]).astype(float)

    @cached_property
    def _diagonal(self) -> np.ndarray:
        shape = (len(self.rows), self.width, self.length, self.width, self.length)
        return np.einsum("gcicj->gcij", self.covariances.reshape(shape)).copy()

    @cached_property
    def critical(self) -> np.ndarray:
        """The chi-squares that are as rare as 2 ln n is for one term."""
        return rare_chi_square(self.freedom, chdtrc(1, 2 * np.log(self.rows.sum() * self.scale)))


def rare_chi_square(freedom: np.ndarray, level: float) -> np.ndarray:
    """What a chi-square with each of these degrees of freedom exceeds with this probability."""
    distinct, which = np.unique(np.maximum(freedom, 1), return_inverse=True)
    return np.asarray(chdtri(distinct, level))[which].reshape(freedom.shape)


def basis_of(
    sites: SiteMoments, terms: AlignedTerms, ranked: np.ndarray, bends: bool = True, by_site: bool = False
) -> Basis:
    """The response of a `ranked` column is its normal score, and of any other its value."""
    pooled, weights = sites.pooled(terms), []
    responses = np.bincount(terms.owners[terms.degrees == 0])
    for column, kind in enumerate(sites.kinds):
        block = np.flatnonzero(terms.owners == column)
        order = np.arange(responses[column] if kind in ("binary", "label") else len(block))
        if ranked[column] and len(order) > 1 and terms.degrees[block[1]] == 1:
            order[:2] = 1, 0
        order = order if bends else order[: responses[column]]
        weights.append(np.eye(len(block))[:, order] @ orthonormal(pooled[np.ix_(block[order], block[order])], 1e-5))
    sizes = np.array([each.shape[1] for each in weights])
    padded = block_diag(*(np.pad(each, ((0, 0), (0, sizes.max() - each.shape[1]))) for each in weights))
    padding = np.diag(~padded.any(axis=0))
    own = (sites.rows >= max(_FEWEST_ROWS, _ROWS_PER_TERM * sizes.max())) & by_site
    groups = np.array([*np.eye(len(own))[own], *[~own] * (not own.all())]) * (sites.rows - 1)
    rows, prior = groups.sum(axis=1), _PRIOR_ROWS * (len(groups) > 1)
    sums = np.tensordot(groups, terms.covariances, 1) + prior * pooled
    floor = 1 / np.sqrt(rows.sum()) if sites.pairwise else 1e-7
    covariances = [raised(padded.T @ each @ padded + padding, floor) for each in sums / (rows + prior)[:, None, None]]
    discrete = np.isin(sites.kinds, ("binary", "label"))
    return Basis(np.array(covariances), rows, np.minimum(responses, sizes), sizes, sites.shares, discrete)

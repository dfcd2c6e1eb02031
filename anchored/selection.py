"""Which model the graph is searched under: the linear one where it fits, and otherwise the most frugal that does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import TypeAlias

import numpy as np

from anchored.additive import AdditiveSearch
from anchored.basis import Basis, basis_of
from anchored.copula import latent_moments
from anchored.diagnostics import about_estimate, about_noise, pairs_in
from anchored.errors import DiscoveryError, listed
from anchored.knowledge import Knowledge
from anchored.linear import LinearSearch, Method
from anchored.misfit import Marginals, bends, disagreements, shape_of
from anchored.noise import Additive, Moments, MomentTransform
from anchored.pooling import check_noise, pool, positive_definite, with_lost_information
from anchored.problem import Problem, Progress
from anchored.score import score
from anchored.sites import SiteMoments

Search: TypeAlias = LinearSearch | AdditiveSearch

MODELS = ("auto", "linear", "copula", "additive")

_MOSTLY = 2 / 3
_MISSED = 3  # what an edge that a model can't see counts against it, in edges


@dataclass(frozen=True, eq=False)
class Selection:
    """The searches under each model, of which only those are run that the choice needs."""

    sites: SiteMoments
    knowledge: Knowledge
    model: str
    method: Method
    noise: MomentTransform | None
    error_variance: float | None
    estimates_eta: bool
    alpha: float
    progress: Progress

    @cached_property
    def chosen(self) -> Search:
        self._check()
        if self.model in ("linear", "copula"):
            return self.linear if self.model == "linear" else self.copula
        if self._labels and self.additive.basis.bent:
            # A label's effects are mixtures, so even straight lines among them look bent when read backwards.
            straight, bent = self._additive(bent=False), self.additive
            missed = bent.left_out(bent.estimate.dag, straight.estimate.dag)
            return straight if _size(straight) + _MISSED * missed <= _size(bent) else bent
        if self._labels or self.model == "additive":
            return self.additive
        if self.method is score and self._bent and not self._noisy and self._mostly_bent:
            return self.additive
        simple = min(self._simple, key=_size)
        if self.method is not score or self._noisy or not (self._bent or self._disagree(simple)):
            return simple
        additive = self.additive
        best = min(self._simple, key=lambda each: _size(each) + _MISSED * self._missed(each))
        return best if _size(best) + _MISSED * self._missed(best) < _size(additive) else additive

    @cached_property
    def linear(self) -> LinearSearch:
        check_noise(self._stated)
        return LinearSearch(self._problem(self._stated, self.estimates_eta), self.method, self.progress)

    @cached_property
    def copula(self) -> LinearSearch:
        assert self.sites.scores is not None
        moments = latent_moments(self.sites, self.sites.scores)
        return LinearSearch(self._problem(moments, estimates_eta=False), self.method, self.progress, "copula")

    @cached_property
    def additive(self) -> AdditiveSearch:
        return self._additive(bent=not self._noisy and (self._bent or self.model == "additive"))

    @cached_property
    def measured(self) -> np.ndarray:
        """The columns with measurement error: the numbers with many values, or with more than two if it is stated."""
        return np.isin(self.sites.kinds, ("continuous", "ordinal") if self.error_variance else "continuous")

    @cached_property
    def known_variance(self) -> np.ndarray:
        """What was added to each column, with the stated error variance."""
        added = self.noise.variances(self.sites.columns) if isinstance(self.noise, Additive) else 0
        return added + (self.error_variance or 0) * self.measured.astype(float)

    @property
    def warnings(self) -> Iterator[str]:
        chosen, columns = self.chosen, self.sites.columns
        if chosen.model == "linear":
            yield from about_noise(self.sites.summaries, self.noise, self._stated)
        if isinstance(chosen, LinearSearch):
            yield from about_estimate(chosen.problem, chosen.estimate)
        if isinstance(chosen, AdditiveSearch) and not self._noisy:
            bent = pairs_in(chosen.bends, columns)
            reason = f"Some relations are nonlinear, most clearly {bent}, so the" if bent else "The"
            yield (
                f"{reason} additive model was used. It allows for no measurement error, and can miss causes that act "
                "only together."
            )
        elif bent := pairs_in(self._bends, columns):
            yield (
                f"Some relations are nonlinear, most clearly {bent}, and the graph was found without their bends. "
                "Edges near them may be false or missing."
            )
        if chosen.model == "linear" and self._ranked.any():
            yield (
                f"{listed(compress(columns, self._ranked))}: the tails are so long that a few rows can make a false "
                "edge under the linear model."
            )
        if differing := pairs_in(self._differing(chosen), columns):
            apart = isinstance(chosen, AdditiveSearch) and len(chosen.basis.rows) > 1
            handled = "An edge that any site shows is kept." if apart else "Edges there may be false or missing."
            yield f"The sites disagree about the slope of {differing}. {handled} Check that all code them alike."

    def _check(self) -> None:
        if self.error_variance and not self.measured.any():
            raise DiscoveryError("error_variance is stated, but no column is continuous. Leave it out.")
        if self._labels and (self.method is not score or self.model in ("linear", "copula")):
            raise DiscoveryError(
                f'Labels of more than two levels, as in {listed(self._labels)}, need the method "score" and the '
                "additive model. Use those, give the levels an order, or leave these columns out."
            )
        if self.model == "additive" and self.method is not score:
            raise DiscoveryError('The additive model is searched by the method "score" alone. Choose that.')
        if self.model == "copula" and (self._noisy or self.sites.scores is None):
            raise DiscoveryError(
                "The copula takes no stated noise, and needs ranks, which a summary of bare covariances or of fewer "
                "than 10 rows lacks. Choose another model."
            )
        if self._noisy and (self._labels or self.model == "additive") and not isinstance(self.noise, Additive | None):
            raise DiscoveryError(
                "Beside labels, and in the additive model, only added noise can be taken out, or dropout that explains "
                "all the zeros. Leave the labels out."
            )

    @cached_property
    def _labels(self) -> list:
        return list(compress(self.sites.columns, np.bincount(self.sites.linear.owners) > 1))

    @cached_property
    def _noisy(self) -> bool:
        """Whether there is known noise to take out, which only linear terms allow."""
        if isinstance(self.noise, Additive | None):
            return bool(self.known_variance.any())
        return bool(self.error_variance) or not all(each.get("completed") for each in self.sites.summaries.values())

    @cached_property
    def _stated(self) -> Moments:
        return pool(self.sites, self.noise).minus((self.error_variance or 0) * self.measured)

    @cached_property
    def _shape(self) -> Marginals:
        return shape_of(self.sites)

    @cached_property
    def _ranked(self) -> np.ndarray:
        """The columns that count by their normal scores. Long tails stay only where linear relations carry them."""
        return self._shape.long_tailed & (self._shape.ranks_gain > -1)

    @cached_property
    def _copula_fits(self) -> bool:
        if self._noisy or self.sites.scores is None or not (self._ranked.any() or self._shape.ranks_gain > 1):
            return False
        return bool(bends(basis_of(self.sites, self.sites.expanded, np.ones_like(self._ranked))).max() <= 1)

    @cached_property
    def _simple(self) -> list[LinearSearch]:
        if self._noisy or self.sites.scores is None:
            return [self.linear]
        if self._ranked.any() or self._copula_fits:
            return [self.copula]
        return [self.linear, self.copula] if self._shape.ranks_gain > 1 or not self.measured.all() else [self.linear]

    @cached_property
    def _bends(self) -> np.ndarray:
        if self._copula_fits and self.model in ("auto", "copula"):
            return np.zeros(self.sites.shares.shape)
        return bends(basis_of(self.sites, self.sites.expanded, self._ranked))

    @property
    def _bent(self) -> bool:
        return bool(self._bends.max() > 1)

    @property
    def _mostly_bent(self) -> bool:
        """A few bends prove little, since skewed residuals bend a straight line that is read against its direction."""
        return bool((self.additive.bends > 1).sum() > _MOSTLY * _size(self.additive))

    def _additive(self, bent: bool) -> AdditiveSearch:
        """With each site's own slopes, if they disagree about the graph that shared slopes give, or undo it."""
        pooled = AdditiveSearch(self._basis(bent, by_site=False), self.knowledge, self.alpha, self.progress)
        first = pooled if bent or self._labels or self.model == "additive" else min(self._simple, key=_size)
        apart = replace(pooled, basis=self._basis(bent, by_site=True))
        return apart if self._disagree(first) or (bent and _explains_away(apart, pooled)) else pooled

    def _problem(self, moments: Moments, estimates_eta: bool) -> Problem:
        moments, weights = with_lost_information(positive_definite(moments), self.sites)
        estimates_eta = estimates_eta and bool(self.measured.any())
        return Problem(moments, self.knowledge, self.alpha, estimates_eta, self.measured, weights)

    def _basis(self, bent: bool, by_site: bool) -> Basis:
        sites = self.sites
        if self.known_variance.any() and (self._labels or self.model == "additive"):
            return self._basis_without_noise(by_site)
        ranked = self._ranked | self._copula_fits
        return basis_of(sites, sites.expanded if bent or ranked.any() else sites.linear, ranked, bent, by_site)

    def _basis_without_noise(self, by_site: bool) -> Basis:
        sites, terms = self.sites, self.sites.linear
        names, rows = tuple(sites.columns[at] for at in terms.owners), int(sites.rows.sum())
        exact = Moments(names, rows, terms.means[0], sites.pooled(terms), np.zeros(len(names)))
        check_noise(stated := exact.minus(self.known_variance[terms.owners]))
        used = positive_definite(stated)
        terms = terms._replace(covariances=terms.covariances - np.diag(used.removed_variance))
        basis = basis_of(sites, terms, np.zeros_like(self.measured), False, by_site)
        kept = np.ones(basis.width)  # the share of each residual's variance that isn't noise
        kept[terms.owners] = 1 / (1 + used.removed_variance * np.diag(np.linalg.inv(used.covariance)))
        return replace(basis, shares=basis.shares * np.outer(kept, kept))

    def _disagree(self, search: Search) -> bool:
        if len(self.sites.rows) == 1:
            return False
        return bool(disagreements(self._basis(bent=False, by_site=True), search.estimate.dag).max() > 1)

    def _differing(self, search: Search) -> np.ndarray:
        """Where an edge has no direction, its slope must differ either way."""
        dag = search.estimate.dag
        if len(self.sites.rows) == 1:
            return np.zeros(dag.shape)
        basis = self._basis(bent=search.model == "additive" and self._bent and not self._noisy, by_site=True)
        evidence, loose = disagreements(basis, dag), search.cpdag & search.cpdag.T
        if (evidence[loose] > 1).any():
            evidence = np.where(loose, np.minimum(evidence, disagreements(basis, (dag & loose).T).T), evidence)
        return evidence * dag if search.model == "additive" else evidence

    def _missed(self, search: LinearSearch) -> int:
        """The additive model's edges that this search lacks, and that shared straight lines hardly show."""
        dag, lacks = self.additive.estimate.dag, ~(search.estimate.dag | search.estimate.dag.T)
        fits = self.additive.fits
        unseen = np.array([fit.evidence > np.maximum(4 * fit.statistics[0] / fit.prices[0], 2) for fit in fits]).T
        return int((dag & lacks & unseen).sum())


def _explains_away(apart: AdditiveSearch, pooled: AdditiveSearch) -> bool:
    """Whether an edge only makes up for shared curves. They are curves of ranks, which each site takes by itself."""
    for node, column in enumerate(pooled.estimate.dag.T):
        if len(parents := np.flatnonzero(column).tolist()) > 1:
            own, shared = (each.fit(node, parents).evidence[parents] for each in (apart, pooled))
            if (own < np.minimum(1, _MOSTLY * shared)).any():
                return True
    return False


def _size(search: Search) -> int:
    """The edges, among which an estimated error variance counts as one."""
    return int(search.estimate.dag.sum()) + (search.estimate.eta > 0)

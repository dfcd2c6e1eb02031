"""The sites' summaries, checked and laid over one list of columns and terms."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from anchored.columns import HERMITE_ORDERS
from anchored.errors import DiscoveryError, listed
from anchored.imputation import filled_in
from anchored.matrices import independent_terms
from anchored.noise import MomentTransform
from anchored.summary import FEWEST_ROWS, Summary, summarize

Site: TypeAlias = pd.DataFrame | Summary
Data: TypeAlias = Site | Sequence[Site] | Mapping[Any, Site]

_KINDS = ("binary", "ordinal", "continuous", "label")
_COMMON = 0.8  # A term is used if the sites that send it hold this share of its column's cells.


class TermKey(NamedTuple):
    column: str
    degree: int  # 0 for the value or an indicator, 1 for the normal score, more for a basis function
    level: str | None = None


class _Matrix(NamedTuple):
    terms: list[TermKey]
    mean: np.ndarray
    covariance: np.ndarray


class _Site(NamedTuple):
    columns: dict[str, Hashable]
    rows: float
    pairs: np.ndarray
    kinds: dict[str, str]
    withheld: set[str]
    linear: _Matrix
    expanded: _Matrix
    hermite: dict[str, np.ndarray]


class AlignedTerms(NamedTuple):
    """Each site's moments of the same terms, which stand in the order of their columns."""

    owners: np.ndarray  # the column of each term
    degrees: np.ndarray
    means: np.ndarray  # (sites, terms)
    covariances: np.ndarray  # (sites, terms, terms)


@dataclass(frozen=True, eq=False)
class SiteMoments:
    """All that the coordinator knows. The summaries stand under the words that messages use for their sites.

    So many rows as `inflation` count as one, in `rows` and `pairs`.
    """

    summaries: Mapping[str, Mapping[str, Any]]
    inflation: float = 1

    @cached_property
    def columns(self) -> tuple[Hashable, ...]:
        named = {key: name for site in self._sites for key, name in site.columns.items()}
        if lost := {key for site in self._sites for key in site.withheld} - named.keys():
            raise DiscoveryError(
                f"Every site withheld {listed(sorted(lost))}, since too few rows have some of the values, alone or "
                "beside another column's. Group rare values, or leave these columns out."
            )
        return tuple(named[key] for key in sorted(named))

    @cached_property
    def rows(self) -> np.ndarray:
        return np.array([site.rows for site in self._sites])

    @cached_property
    def pairs(self) -> np.ndarray:
        """The rows that have both of two columns: (sites, columns, columns)."""
        counts = np.zeros((len(self._sites), len(self.columns), len(self.columns)))
        for count, site in zip(counts, self._sites, strict=True):
            places = [self._places[key] for key in site.columns]
            count[np.ix_(places, places)] = site.pairs
        return counts

    @cached_property
    def shares(self) -> np.ndarray:
        """The share of all rows that have both of two columns."""
        return self.pairs.sum(axis=0) / self.rows.sum()

    @property
    def pairwise(self) -> float:
        """The share of the rows that are at sites with too few for EM."""
        return float(np.average([bool(each.get("pairwise")) for each in self.summaries.values()], weights=self.rows))

    @cached_property
    def kinds(self) -> np.ndarray:
        """For each column "binary", "ordinal", "continuous" or "label": the widest that any site found."""
        found = [{site.kinds[key] for site in self._sites if key in site.kinds} for key in self._places]
        if mixed := [name for name, each in zip(self.columns, found, strict=True) if {"label"} < each]:
            raise DiscoveryError(f"Some sites have labels in {listed(mixed)} and others numbers. Give all one type.")
        return np.array([max(each, key=_KINDS.index) for each in found])

    @cached_property
    def linear(self) -> AlignedTerms:
        """The values, and the indicators of all levels but one."""
        return self._aligned([site.linear for site in self._sites])

    @cached_property
    def expanded(self) -> AlignedTerms:
        """The linear terms, the normal scores and the basis functions."""
        return self._aligned([site.expanded for site in self._sites])

    @cached_property
    def scores(self) -> AlignedTerms | None:
        """The normal scores alone, if every column has them."""
        matrices = []
        for terms, _, covariance in (site.expanded for site in self._sites):
            places = [at for at, term in enumerate(terms) if term.degree == 1]
            own = [TermKey(terms[at].column, 0) for at in places]
            matrices.append(_Matrix(own, np.zeros(len(own)), covariance[np.ix_(places, places)]))
        scored = {term.column for matrix in matrices for term in matrix.terms}
        return self._aligned(matrices) if len(scored) == len(self.columns) == len(self.linear.owners) else None

    @cached_property
    def hermite(self) -> np.ndarray:
        """The Hermite coefficients of each column's normal score: (columns, orders)."""
        sums, weights = np.zeros((len(self.columns), HERMITE_ORDERS)), np.zeros((len(self.columns), 1))
        for site, pairs in zip(self._sites, self.pairs, strict=True):
            for at, coefficients in ((self._places[key], each) for key, each in site.hermite.items()):
                sums[at] += pairs[at, at] * coefficients
                weights[at] += pairs[at, at]
        return sums / np.maximum(weights, 1)

    def pooled(self, terms: AlignedTerms) -> np.ndarray:
        """The covariance within the sites."""
        return np.average(terms.covariances, axis=0, weights=self.rows - 1)

    @cached_property
    def _sites(self) -> list[_Site]:
        sites = [_read(summary, site) for site, summary in self.summaries.items()]
        if self.inflation == 1:
            return sites
        worth = ((site, 1 + (site.rows - 1) / self.inflation) for site in sites)
        return [site._replace(rows=rows, pairs=site.pairs * rows / site.rows) for site, rows in worth]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {str(name): place for place, name in enumerate(self.columns)}

    def _aligned(self, matrices: list[_Matrix]) -> AlignedTerms:
        terms = sorted({term for matrix in matrices for term in matrix.terms}, key=lambda t: (*t[:2], t.level or ""))
        owners, degrees = np.array([(self._places[term.column], term.degree) for term in terms]).T
        index, shape = {term: at for at, term in enumerate(terms)}, (len(matrices), len(terms))
        means, covariances, sent = np.zeros(shape), np.zeros((*shape, len(terms))), np.zeros(shape, dtype=bool)
        for at, (site, matrix) in enumerate(zip(self._sites, matrices, strict=True)):
            places = [index[term] for term in matrix.terms]
            means[at, places], covariances[at][np.ix_(places, places)] = matrix.mean, matrix.covariance
            # The indicator of a level that a site doesn't list is zero there, unless the site withheld some.
            sent[at] = [term.level is not None and term.column not in site.withheld for term in terms]
            sent[at, places] = True
        cells = np.einsum("scc->sc", self.pairs)[:, owners]
        usable = (degrees == 0) | ((cells * sent).sum(axis=0) >= _COMMON * cells.sum(axis=0))
        pooled, counts = np.average(covariances, axis=0, weights=self.rows - 1), (means * cells).sum(axis=0)
        blocks = [
            self._block(np.flatnonzero(usable & (owners == at)), at, degrees, counts) for at in self._places.values()
        ]
        blocks = [block[independent_terms(pooled[np.ix_(block, block)], 1e-7)] for block in blocks]
        if any(constant := [not len(block) or degrees[block[0]] > 0 for block in blocks]):
            raise DiscoveryError(
                f"These columns are constant within each site: {listed(compress(self.columns, constant))}. "
                "Leave them out."
            )
        kept = np.concatenate(blocks)
        shares = (cells * sent / self.rows[:, None])[:, kept]
        covariances = filled_in(covariances[:, kept[:, None], kept], shares, self.rows - 1)
        means = np.where(shares > 0, means[:, kept], counts[kept] / (cells * sent).sum(axis=0)[kept])
        return AlignedTerms(owners[kept], degrees[kept], means, covariances)

    def _block(self, terms: np.ndarray, column: int, degrees: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """A label's rarest level is its reference, and only one of two levels has a normal score."""
        levels = terms[degrees[terms] == 0]
        if self.kinds[column] != "label" or len(levels) == 1:
            return terms
        return terms[1:] if len(levels) == 2 else np.delete(levels, counts[levels].argmin())


def sites_of(data: Data, noise: MomentTransform | None) -> SiteMoments:
    """Summarize whichever sites are still tables."""
    sites: dict[str, Any]
    if isinstance(data, Mapping) and "cross_products" not in data:
        sites = {f'Site "{name}"': site for name, site in data.items()}
    elif isinstance(data, list | tuple):
        sites = {f"Site {number}": site for number, site in enumerate(data, start=1)}
    else:
        sites = {"The table": data}
    if not sites:
        raise DiscoveryError("There are no sites. Give a DataFrame, or one DataFrame or summary for each site.")
    return SiteMoments(
        {name: site if isinstance(site, Mapping) else summarize(site, noise, site=name) for name, site in sites.items()}
    )


def _read(summary: Mapping[str, Any], site: str) -> _Site:
    try:
        keys, rows = [str(name) for name in summary["columns"]], int(summary["count"])
        levels, expansion = summary.get("levels") or [None] * len(keys), summary.get("expansion")
        terms = list(_terms(keys, levels, [0] * len(keys)))
        sums = np.array(summary["sums"], dtype=float).reshape(len(terms))
        linear = expanded = _Matrix(terms, sums / max(rows, 1), _covariance(summary, len(terms), rows))
        kinds = ["continuous" if each is None else "label" for each in levels]
        hermite = {}
        if expansion:
            sent = zip(keys, expansion["hermite"], strict=True)
            hermite = {key: np.array(each, dtype=float).reshape(HERMITE_ORDERS) for key, each in sent if each}
            more, means = list(_terms(keys, levels, expansion["terms"])), dict(zip(terms, linear.mean, strict=True))
            mean = np.array([means.get(term, 0) for term in more])
            expanded = _Matrix(more, mean, _covariance(expansion, len(more), rows))
            kinds = [_KINDS[_KINDS.index(kind)] for kind in expansion["kinds"]]
        pairs = np.broadcast_to(np.array(summary.get("pairs", rows), dtype=float), (len(keys), len(keys)))
        columns, withheld = dict(zip(keys, summary["columns"], strict=True)), set(map(str, summary.get("withheld", ())))
        read = _Site(columns, rows, pairs, dict(zip(keys, kinds, strict=True)), withheld, linear, expanded, hermite)
    except (KeyError, TypeError, ValueError) as error:
        raise DiscoveryError(f"{site} is no summary from anchored.summarize ({error!r}). Make it again.") from error
    symmetric = all(
        np.isfinite(m).all() and np.allclose(m, m.T) for m in (pairs, linear.covariance, expanded.covariance)
    )
    counted = rows >= FEWEST_ROWS and 0 < len(columns) == len(keys) and np.diag(pairs).min() > 0
    if not (
        symmetric
        and counted
        and np.isfinite(np.hstack([sums, *hermite.values()])).all()
        and ((pairs >= 0) & (pairs <= rows)).all()
    ):
        raise DiscoveryError(f"{site} has a count, sums or cross-products that no table gives. Summarize it again.")
    return read


def _terms(keys: list[str], levels: list[list[str] | None], counts: list[int]) -> Iterator[TermKey]:
    for key, labels, count in zip(keys, levels, counts, strict=True):
        linear = [TermKey(key, 0)] if labels is None else [TermKey(key, 0, str(label)) for label in labels]
        yield from linear
        yield from (TermKey(key, degree) for degree in range(1, count - len(linear) + 1))


def _covariance(part: Mapping[str, Any], terms: int, rows: int) -> np.ndarray:
    return np.array(part["cross_products"], dtype=float).reshape(terms, terms) / max(rows - 1, 1)

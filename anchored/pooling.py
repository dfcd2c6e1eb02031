"""From the sites' summaries to one checked covariance of X + E."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from anchored.errors import DiscoveryError, listed
from anchored.imputation import with_lost_information
from anchored.matrices import collinear
from anchored.noise import Dropout, Moments, MomentTransform
from anchored.summary import Summary, moments_of, summarize

Site: TypeAlias = pd.DataFrame | Summary
Data: TypeAlias = Site | Sequence[Site] | Mapping[Any, Site]

_SPARE_ROWS = 2  # Fisher's z needs them when all other columns are conditioned on.
_MOST_NOISE_SHARE = 0.98


def summaries_of(data: Data, noise: MomentTransform | None) -> dict[str, Mapping[str, Any]]:
    """Each site's summary, under the words that messages use for the site."""
    sites: dict[str, Any]
    if isinstance(data, Mapping) and "cross_products" not in data:
        sites = {f'Site "{name}"': site for name, site in data.items()}
    elif isinstance(data, list | tuple):
        sites = {f"Site {number}": site for number, site in enumerate(data, start=1)}
    else:
        sites = {"The table": data}
    if not sites:
        raise DiscoveryError("There are no sites. Give a DataFrame, or one DataFrame or summary for each site.")
    return {
        name: site if isinstance(site, Mapping) else summarize(site, noise, site=name) for name, site in sites.items()
    }


def pool(summaries: Mapping[str, Mapping[str, Any]], noise: MomentTransform | None) -> Moments:
    """The corrected within-site moments. Their `rows` are the degrees of freedom plus one, as for a single table."""
    observed = {site: moments_of(summary, site) for site, summary in summaries.items()}
    _check_same_columns(observed)
    _check_spread(_average(list(observed.values())))
    return _average([_corrected(observed[site], summaries[site], noise, site) for site in summaries])


def _noise_share(moments: Moments) -> tuple[float, np.ndarray]:
    """The largest share of noise in the variance of any weighted sum of columns, and the columns that weigh most."""
    root = np.sqrt(moments.removed_variance)
    shares, directions = np.linalg.eigh(np.linalg.inv(moments.sampled) * np.outer(root, root))
    weights = np.abs(directions[:, -1])
    return float(shares[-1]), weights > weights.max() / 4


def check_noise(moments: Moments) -> None:
    """Refuse a stated noise that exceeds the data's variance by more than chance."""
    width = len(moments.columns)
    # The lower edge of a Wishart matrix's spectrum, with three standard errors to spare.
    chance = max(1 - (np.sqrt(width) + 3) / np.sqrt(moments.rows), 0) ** 2
    if (emptied := np.diag(moments.covariance) <= 0).any():
        what = listed(compress(moments.columns, emptied))
    else:
        share, leading = _noise_share(moments)
        involved = collinear(moments.sampled) | (leading & (share * chance > 1))
        if not involved.any():
            return
        what = f"a weighted sum of {listed(compress(moments.columns, involved))}"
    raise DiscoveryError(
        f"The stated noise is larger than the variance of {what}. Check that it is a variance, in the units of the "
        "data, and state it for each column if it differs."
    )


def positive_definite(moments: Moments) -> Moments:
    """The moments with as much of the removed noise put back as chance took too much; mostly the moments themselves."""
    share, _ = _noise_share(moments)
    if share <= _MOST_NOISE_SHARE:
        return moments
    return moments.minus((_MOST_NOISE_SHARE / share - 1) * moments.removed_variance)


def _corrected(moments: Moments, summary: Mapping[str, Any], noise: MomentTransform | None, site: str) -> Moments:
    if summary.get("completed"):
        if not isinstance(noise, Dropout):
            raise DiscoveryError(f"{site} was summarized under dropout. Give discover the same noise.")
        return with_lost_information(moments, noise.rates(moments.columns))
    if noise is None:
        return moments
    corrected = noise(moments)
    if not (
        isinstance(corrected, Moments)
        and np.shape(corrected.covariance) == moments.covariance.shape
        and np.isfinite(corrected.covariance).all()
        and np.allclose(corrected.covariance, corrected.covariance.T)
        and (corrected.removed_variance >= 0).all()
    ):
        raise DiscoveryError(
            "The moment transform must return anchored.Moments with a finite, symmetric covariance of the same "
            "columns and no negative removed variance."
        )
    return corrected


def _average(sites: list[Moments]) -> Moments:
    freedom = [site.rows - 1 for site in sites]
    return replace(
        sites[0],
        rows=sum(freedom) + 1,
        mean=np.average([site.mean for site in sites], axis=0, weights=[site.rows for site in sites]),
        covariance=np.average([site.covariance for site in sites], axis=0, weights=freedom),
        removed_variance=np.average([site.removed_variance for site in sites], axis=0, weights=freedom),
    )


def _check_same_columns(sites: Mapping[str, Moments]) -> None:
    every = {str(name) for moments in sites.values() for name in moments.columns}
    for site, moments in sites.items():
        if absent := sorted(every.difference(map(str, moments.columns))):
            raise DiscoveryError(f"{site} lacks {listed(absent)}, which another site has. Give all the same columns.")


def _check_spread(moments: Moments) -> None:
    columns = moments.columns
    if moments.rows < len(columns) + _SPARE_ROWS:
        raise DiscoveryError(
            f"There are too few rows for the {len(columns)} columns {listed(columns)}: discovery needs at least "
            f"{len(columns) + _SPARE_ROWS - moments.rows} more. Add rows or leave columns out."
        )
    if (constant := np.diag(moments.covariance) <= 0).any():
        raise DiscoveryError(
            f"These columns are constant within each site: {listed(compress(columns, constant))}. Leave them out."
        )
    if (related := collinear(moments.covariance)).any():
        raise DiscoveryError(
            f"These columns are collinear: {listed(compress(columns, related))}. "
            "Leave out those that are computed from the others."
        )

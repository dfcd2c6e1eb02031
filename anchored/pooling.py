"""From the sites' moments to one checked covariance of X + E."""

from dataclasses import replace
from itertools import compress

import numpy as np

from anchored.autocorrelation import MATERIAL
from anchored.errors import DiscoveryError, listed
from anchored.matrices import collinear, raised
from anchored.noise import Dropout, Moments, MomentTransform
from anchored.sites import SiteMoments

_SPARE_ROWS = 2  # Fisher's z needs them when all other columns are conditioned on.
_MOST_NOISE_SHARE = 0.98
_SPANS, _ENOUGH = 10, 100  # independent rows to spare: for each row of inflation, which is poorly known, or in all


def pool(sites: SiteMoments, noise: MomentTransform | None) -> Moments:
    """The corrected within-site moments of columns with one linear term each.

    Their `rows` are the degrees of freedom plus one, as for a single table.
    """
    each = zip(sites.summaries.items(), sites.rows.tolist(), sites.linear.means, sites.linear.covariances, strict=True)
    exact = np.zeros(len(sites.columns))
    corrected = [
        _corrected(Moments(sites.columns, rows, mean, covariance, exact), bool(summary.get("completed")), noise, site)
        for (site, summary), rows, mean, covariance in each
    ]
    pooled = _average(corrected)
    return replace(pooled, covariance=repaired(sites, pooled.sampled) - np.diag(pooled.removed_variance))


def repaired(sites: SiteMoments, covariance: np.ndarray) -> np.ndarray:
    """Where cells are missing, the covariance with no direction narrower than pairwise deletion can measure."""
    if not sites.pairwise:
        return covariance
    scale = np.sqrt(np.diag(covariance))
    scale = np.outer(scale, scale)
    return raised(covariance / scale, 1 / np.sqrt(sites.rows.sum())) * scale


def with_lost_information(moments: Moments, sites: SiteMoments) -> tuple[Moments, np.ndarray]:
    """The moments with the sampling error that missing cells add, and each pair's weight in a test.

    A column that is observed in a share k of the rows is known as well as one with noise of 1 / k - 1 times its
    residual variance, or of its whole variance under pairwise deletion. That holds where columns are missing
    independently. The weights correct it for pairs that are observed together more or less often.
    """
    kept, variance = np.diag(sites.shares), np.diag(moments.sampled)
    residual = sites.pairwise * variance + (1 - sites.pairwise) / np.diag(np.linalg.inv(moments.sampled))
    lost = (1 / kept - 1) * residual
    least_inflation = np.outer(1 + lost / variance, 1 + lost / variance)
    weights = np.minimum(sites.shares / np.outer(kept, kept), np.maximum(least_inflation * sites.shares, 1))
    return replace(moments, removed_variance=moments.removed_variance + lost), np.maximum(weights, 1e-6)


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


def _corrected(moments: Moments, completed: bool, noise: MomentTransform | None, site: str) -> Moments:
    if completed:
        if not isinstance(noise, Dropout):
            raise DiscoveryError(f"{site} was summarized under dropout. Give discover the same noise.")
        return moments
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


def discounted(sites: SiteMoments) -> tuple[SiteMoments, tuple[str, ...]]:
    """The moments as those of fewer rows where rows depend on their neighbours, and the warning that says so."""
    found = {site: each["autocorrelation"] for site, each in sites.summaries.items() if "autocorrelation" in each}
    inflations = [found[site]["inflation"] if site in found else 1 for site in sites.summaries]
    if (inflation := float(np.average(inflations, weights=sites.rows - 1))) < MATERIAL:
        return sites, ()
    columns = dict.fromkeys(name for each in found.values() for name in each["columns"])
    cause = (
        f"{max(found, key=lambda site: found[site]['inflation'])} has rows that depend on their neighbours "
        f"(autocorrelation) in {listed(columns)}, as in a time series or repeated visits. Unrelated columns then "
        f"look related, and it takes about {inflation:.3g} rows to tell as much as an independent one"
    )
    remedy = (
        "Give the changes from row to row, or one row for each person. If the rows are merely sorted by something "
        "that the table lacks, set independent_rows to true."
    )
    if (sites.rows - 1).sum() / inflation < min(_SPANS * inflation, _ENOUGH) + len(sites.linear.owners):
        raise DiscoveryError(f"{cause}, which leaves too few for discovery. {remedy}")
    handled = (
        "Discovery counted them so, and may miss weak edges. Causes that act with a delay can still give false ones."
    )
    return replace(sites, inflation=inflation), (f"{cause}. {handled} {remedy}",)


def check_spread(sites: SiteMoments) -> None:
    """Refuse too few rows, and columns that determine each other."""
    columns, owners = sites.columns, sites.linear.owners
    if (lacking := len(owners) + _SPARE_ROWS - (sites.rows - 1).sum() - 1) > 0:
        raise DiscoveryError(
            f"There are too few rows for the {len(columns)} columns {listed(columns)}: discovery needs at least "
            f"{lacking} more. Add rows or leave columns out."
        )
    if (related := collinear(repaired(sites, sites.pooled(sites.linear)))).any():
        raise DiscoveryError(
            f"These columns are collinear: {listed(columns[at] for at in np.unique(owners[related]))}. "
            "Leave out those that are computed from the others."
        )

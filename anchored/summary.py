"""What a site sends: its count, sums and cross-products."""

from collections import Counter
from collections.abc import Hashable, Mapping
from itertools import compress
from typing import Any, TypedDict

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from anchored.errors import DiscoveryError, listed
from anchored.imputation import can_impute, em_moments
from anchored.noise import Dropout, Moments, MomentTransform

_MOST_COLUMNS = 500
_FEWEST_ROWS = 3  # One or two rows can be read back from their sums and cross-products.
_NUMERIC = {"floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"}


class Summary(TypedDict):
    """One site's statistics, ready for `json.dumps`.

    The cross-products are taken about the site's own mean, so that a large mean costs no precision. `completed`
    says that the sums and cross-products are those expected before dropout.
    """

    columns: list[Any]
    count: int
    sums: list[float]
    cross_products: list[list[float]]
    completed: bool


def summarize(table: pd.DataFrame, noise: MomentTransform | None = None, *, site: str = "The table") -> Summary:
    """All that discovery needs of one site's rows. Pass the `noise` that `discover` will get; `site` is for messages.

    >>> summarize(pd.DataFrame({"dose": [1, 2, 6]}))
    {'columns': ['dose'], 'count': 3, 'sums': [9.0], 'cross_products': [[14.0]], 'completed': False}
    """
    _check_shape(table, site)
    # Sorting before any arithmetic makes the result independent of the column order, to the last bit.
    table = table.iloc[:, np.argsort([str(name) for name in table.columns])]
    columns, values = table.columns.tolist(), _numbers(table, site)
    keep = noise.rates(columns) if isinstance(noise, Dropout) else np.ones(len(columns))
    completed = bool(keep.min() < 1) and can_impute(values, keep, columns, site)
    mean, covariance = em_moments(values, keep) if completed else _mean_and_covariance(values)
    return Summary(
        columns=columns,
        count=len(values),
        sums=(mean * len(values)).tolist(),
        cross_products=(covariance * len(values)).tolist(),
        completed=completed,
    )


def moments_of(summary: Mapping[str, Any], site: str) -> Moments:
    """The mean and the unbiased covariance that a summary holds."""
    try:
        columns, rows = summary["columns"], int(summary["count"])
        sums = np.array(summary["sums"], dtype=float).reshape(len(columns))
        products = np.array(summary["cross_products"], dtype=float).reshape(len(columns), len(columns))
    except (KeyError, TypeError, ValueError) as error:
        raise DiscoveryError(f"{site} is no summary from anchored.summarize ({error!r}). Make it again.") from error
    if rows < _FEWEST_ROWS or not np.isfinite([sums, *products]).all() or not np.allclose(products, products.T):
        raise DiscoveryError(f"{site} has a count, sums or cross-products that no table gives. Summarize it again.")
    order = np.argsort([str(name) for name in columns])
    covariance = products[np.ix_(order, order)] / (rows - 1)
    return Moments(tuple(columns[at] for at in order), rows, sums[order] / rows, covariance, np.zeros(len(order)))


def _mean_and_covariance(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centred = values - values[0]  # leaves a constant column exactly zero
    shift = centred.mean(axis=0)
    centred -= shift
    return values[0] + shift, centred.T @ centred / len(values)


def _check_shape(table: pd.DataFrame, site: str) -> None:
    if not isinstance(table, pd.DataFrame):
        raise DiscoveryError(f"{site} is a {type(table).__name__}. Give a pandas DataFrame with named columns.")
    rows, width = table.shape
    if not 0 < width <= _MOST_COLUMNS:
        raise DiscoveryError(f"{site} has {width} columns. Discovery takes 1 to {_MOST_COLUMNS}: choose among them.")
    if repeated := [name for name, count in Counter(map(str, table.columns)).items() if count > 1]:
        raise DiscoveryError(f"{site} has several columns named {listed(repeated)}. Rename them.")
    if rows < _FEWEST_ROWS:
        raise DiscoveryError(
            f"{site} has {rows} rows of {listed(table.columns)}. The sums of fewer than {_FEWEST_ROWS} rows would "
            "give the rows away: leave this site out."
        )


def _numbers(table: pd.DataFrame, site: str) -> np.ndarray:
    text: list[Hashable] = [name for name, column in table.items() if infer_dtype(column) not in _NUMERIC]
    if text:
        raise DiscoveryError(
            f"{site} has text, dates or categories in {listed(text)}. Discovery needs measurements: "
            "convert these columns to numbers or leave them out."
        )
    values = np.asfortranarray(table.to_numpy(dtype=float, na_value=np.nan))
    if (gaps := ~np.isfinite(values).all(axis=0)).any():
        raise DiscoveryError(
            f"{site} has missing or infinite cells in {listed(compress(table.columns, gaps))}. Drop those rows or "
            "columns; or, if the cells are missing at random, set them to zero and state the dropout's keep rate."
        )
    return values

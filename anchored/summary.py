"""What a site sends: counts, sums and cross-products of its columns and of a few functions of each."""

from collections import Counter
from dataclasses import replace
from itertools import compress
from numbers import Integral
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd

from anchored.autocorrelation import Autocorrelation, autocorrelation_of
from anchored.columns import MOST_TERMS, SiteColumn, read_columns, wild_rows
from anchored.errors import DiscoveryError, listed
from anchored.identifiers import is_identifier
from anchored.imputation import ROWS_PER_TERM, site_moments, suits_em
from anchored.noise import Dropout, MomentTransform
from anchored.small_counts import without_small_groups

FEWEST_ROWS = 3  # One or two rows can be read back from their sums and cross-products.

_MOST_COLUMNS = 500
_MOST_EXPANDED = 1000  # terms of all columns together
_MOST_WORK = 3e6  # cells that a step of EM inverts
_FEWEST_BENT = 4  # terms of a column
_FEWEST_TO_RANK = 10
_RATE_SLACK = 0.03  # Users round their keep rates.


class Expansion(TypedDict):
    """Cross-products of each column's linear terms, its normal score, and basis functions of its rank."""

    kinds: list[str]  # "label", "binary", "ordinal" or "continuous"
    terms: list[int]  # how many each column has
    hermite: list[list[float]]  # what ties do to each normal score
    cross_products: list[list[float]]


class Summary(TypedDict):
    """One site's statistics, ready for `json.dumps`. The first four keys make a summary by themselves.

    Attributes:
        columns: The names.
        count: The number of rows.
        sums: The sum of each number, and of an indicator for each level of a label.
        cross_products: Their products about the site's own mean, so that a large mean costs no precision.
        completed: Whether the sums and cross-products are those expected before dropout.
        levels: For each column, its labels, or None for numbers.
        pairs: The rows that have both of two columns, where cells are missing.
        pairwise: Whether there were too few rows for EM, so that each cross-product rests on its own rows.
        expansion: What the checks, the copula and the additive model read.
        wild: How many wild rows were left out.
        withheld: The columns that `smallest_count` left out, or of which it left out some labels.
        identifiers: The columns that seem to number the rows or the people.
        autocorrelation: How much the rows depend on their neighbours, if that matters.
    """

    columns: list[Any]
    count: int
    sums: list[float]
    cross_products: list[list[float]]
    completed: NotRequired[bool]
    levels: NotRequired[list[list[str] | None]]
    pairs: NotRequired[list[list[int]]]
    pairwise: NotRequired[bool]
    expansion: NotRequired[Expansion]
    wild: NotRequired[int]
    withheld: NotRequired[list[Any]]
    identifiers: NotRequired[list[Any]]
    autocorrelation: NotRequired[Autocorrelation]


def summarize(
    table: pd.DataFrame, noise: MomentTransform | None = None, *, site: str = "The table", smallest_count: int = 1
) -> Summary:
    """All that discovery needs of one site's rows. It needs nothing from the other sites.

    Args:
        table: Numbers, labels (text or a categorical) and ordinals (an ordered categorical). Cells may be missing.
        noise: The `noise` that `discover` will get.
        site: What messages call the table.
        smallest_count: Leave out whatever would rest on fewer rows than this, or refuse a table that is too small.

    Returns:
        A dictionary of numbers, text and lists.

    Examples:
        >>> summarize(pd.DataFrame({"dose": [1, 2, 6]}))
        {'columns': ['dose'], 'count': 3, 'sums': [9.0], 'cross_products': [[14.0]], 'completed': False}
    """
    _check_shape(table, site, smallest_count)
    # Sorting before any arithmetic makes the result independent of the column order, to the last bit.
    columns = read_columns(table.iloc[:, np.argsort([str(name) for name in table.columns])], site)
    keep = noise.rates_among([each.name for each in columns]) if isinstance(noise, Dropout) else np.ones(1)
    undropped = _before_dropout(columns, keep, site) if keep.min() < 1 else None
    columns = _observed(undropped or columns, site)
    identifiers = [column.name for column in columns if is_identifier(column)]
    wild = wild_rows(columns, smallest_count)
    columns = found = _observed([column.rows(~wild) for column in columns], site)
    if smallest_count > 1:
        columns = without_small_groups(columns, smallest_count)
    blocks, rows = [column.linear_terms() for column in columns], len(found[0].cells)
    if smallest_count > 1 and not (columns and rows >= smallest_count + sum(block.shape[1] for block in blocks)):
        raise DiscoveryError(
            f"{site} has too few rows for covariances under its smallest count of {smallest_count}. Leave it out."
        )
    mean, covariance = site_moments(blocks)
    summary = Summary(
        columns=[column.name for column in columns],
        count=rows,
        sums=(mean * rows).tolist(),
        cross_products=(covariance * rows).tolist(),
        completed=undropped is not None,
    )
    if any(column.levels is not None for column in columns):
        summary["levels"] = [None if column.levels is None else list(column.levels) for column in columns]
    if not (observed := np.array([column.observed for column in columns], dtype=float)).all():
        summary["pairs"] = ((observed @ observed.T).astype(int) // smallest_count * smallest_count).tolist()
        summary["pairwise"] = not suits_em(blocks)
    if rows >= _FEWEST_TO_RANK and (undropped or keep.min() == 1):
        room = min(rows - smallest_count, _MOST_EXPANDED) if smallest_count > 1 else _MOST_EXPANDED
        if expansion := _expansion(columns, room, observed):
            summary["expansion"] = expansion
    if wild.any():
        summary["wild"] = int(wild.sum())
    whole = {each.name for each in columns if each.levels is None or np.nanmax(each.cells) < len(each.levels)}
    if withheld := [column.name for column in found if column.name not in whole]:
        summary["withheld"] = withheld
    if identifiers:
        summary["identifiers"] = identifiers
    if autocorrelation := autocorrelation_of(columns):
        summary["autocorrelation"] = autocorrelation
    return summary


def _expansion(columns: list[SiteColumn], room: int, observed: np.ndarray) -> Expansion | None:
    """As many terms as the rows can bear, and at least each column's normal score if there is `room` for them."""
    bearable = observed.shape[1] if observed.all() else np.mean(observed @ observed.T) / ROWS_PER_TERM
    lost = np.mean((1 - observed).sum(axis=0) ** 2)  # EM's work on a row grows with the square of its lost terms
    blocks = [column.terms(min(MOST_TERMS, max(room // len(columns), 2))) for column in columns]
    for most in range(MOST_TERMS, 1, -1):
        blocks = [each if column.levels else each[:, :most] for column, each in zip(columns, blocks, strict=True)]
        terms = [block.shape[1] for block in blocks]
        affordable = most <= _FEWEST_BENT or len(observed.T) * lost * most**2 <= _MOST_WORK
        if sum(terms) <= (room if most == 2 else min(room, bearable)) and affordable:
            products = site_moments(blocks, tolerance=0.3)[1] * observed.shape[1]
            kinds = [each.kind for each in columns]
            hermite = [each.hermite() if each.most_terms > 1 else [] for each in columns]
            return Expansion(kinds=kinds, terms=terms, hermite=hermite, cross_products=products.tolist())
    return None


def _observed(columns: list[SiteColumn], site: str) -> list[SiteColumn]:
    """Without the columns that have hardly a value, which count as absent, and the rows that then have none."""
    fewest = max(min(_FEWEST_TO_RANK, len(columns[0].cells) // 2), FEWEST_ROWS)
    if not (columns := [column for column in columns if column.observed.sum() >= fewest]):
        raise DiscoveryError(f"{site} has no column with {fewest} values. Leave this site out.")
    used = np.any([column.observed for column in columns], axis=0)
    return [column.rows(used) for column in columns]


def _before_dropout(columns: list[SiteColumn], keep: np.ndarray, site: str) -> list[SiteColumn] | None:
    """The columns with their zeros missing, if dropout explains them all and enough cells are left for EM."""
    dropped = [column.levels is None and rate < 1 for column, rate in zip(columns, keep, strict=True)]
    blanked = [
        replace(column, cells=np.where(column.cells == 0, np.nan, column.cells)) if lossy else column
        for column, lossy in zip(columns, dropped, strict=True)
    ]
    before, after = (np.array([column.observed.sum() for column in each]) for each in (columns, blanked))
    surplus = np.where(np.array(dropped) & (before > 0), after / np.maximum(before, 1) - keep, 0)
    slack = _RATE_SLACK + 5 * np.sqrt(keep * (1 - keep) / np.maximum(before, 1))
    if (surplus > slack).any():
        raise DiscoveryError(
            f"{site} has far fewer zeros in {listed(each.name for each in compress(columns, surplus > slack))} than "
            "the keep rate implies. Give the share of cells that were kept, for each column if it differs."
        )
    varied = all(len(column.tally[0]) > 1 for column in compress(blanked, dropped))
    usable = varied and (surplus >= -slack).all() and suits_em([column.linear_terms() for column in blanked])
    return blanked if usable else None


def _check_shape(table: pd.DataFrame, site: str, smallest_count: Any) -> None:
    if not isinstance(smallest_count, Integral) or int(smallest_count) < 1:
        raise DiscoveryError(f"smallest_count is {smallest_count!r}. Give a whole number, 1 or more.")
    if not isinstance(table, pd.DataFrame):
        raise DiscoveryError(f"{site} is a {type(table).__name__}. Give a pandas DataFrame with named columns.")
    rows, width = table.shape
    if not 0 < width <= _MOST_COLUMNS:
        raise DiscoveryError(f"{site} has {width} columns. Discovery takes 1 to {_MOST_COLUMNS}: choose among them.")
    if repeated := [name for name, count in Counter(map(str, table.columns)).items() if count > 1]:
        raise DiscoveryError(f"{site} has several columns named {listed(repeated)}. Rename them.")
    if rows < FEWEST_ROWS:
        raise DiscoveryError(
            f"{site} has {rows} rows of {listed(table.columns)}. The sums of fewer than {FEWEST_ROWS} rows would "
            "give the rows away: leave this site out."
        )

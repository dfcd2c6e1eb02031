"""Whole numbers that name rows or people, and measure nothing."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import kolmogi, pdtr

from anchored.columns import SiteColumn
from anchored.errors import DiscoveryError, listed, position

_WHO = "patient|pat|pt|subject|subj|person|participant|record|row|case|serial|study|hospital|nhs"
_NAME = re.compile(
    rf"(.* )?([pu]?id|mrn|usubjid)|id .*|({_WHO}) ?(id|no|nr|num|number|code)"
    "|patient|subject|person|participant|unnamed 0"
)
_FEWEST_NAMED = 20  # values, unless no two rows share one; fewer may be the codes of groups
_MANY = 100  # values
_CHANCE = 1e-4  # that a measurement repeats so seldom
_WINDOW = 10  # the neighbouring values over which their density is taken
_LONG = 100_000  # Numbers of six digits are too sparse for a measurement to repeat.


def is_identifier(column: SiteColumn) -> bool:
    """By its name, or by values that were handed out rather than measured.

    >>> ages = np.random.default_rng(0).integers(20, 90, 200).astype(float)
    >>> is_identifier(SiteColumn("a", ages)), is_identifier(SiteColumn("b", np.arange(200.0)))
    (False, True)
    """
    values, _, counts = column.tally
    if column.levels is not None or len(values) <= _WINDOW or (values % 1).any():
        return False
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", str(column.name)).strip().lower()
    if _NAME.fullmatch(words) and len(values) >= min(_FEWEST_NAMED, counts.sum()):
        return True
    equal_visits = counts.min() == counts.max() > 1
    if len(values) >= _MANY and (equal_visits or _drawn_by_lot(values, counts)):
        return True
    # Independent measurements that lie this densely would coincide in about so many pairs of rows.
    step = np.diff(values).min()
    expected = counts.sum() / 2 * np.mean(_WINDOW * step / (values[_WINDOW:] - values[:-_WINDOW]))
    ties = counts @ (counts - 1) / 2
    return bool(ties < expected / 4 and pdtr(ties, expected) < _CHANCE)


def refuse_identifiers(
    summaries: Mapping[str, Mapping[str, Any]], columns: Sequence[Hashable], not_identifiers: Iterable[Hashable]
) -> None:
    """Those that any site found, apart from those that the user vouches for."""
    if isinstance(not_identifiers, str) or not isinstance(not_identifiers, Iterable):
        raise DiscoveryError(f'not_identifiers is {not_identifiers!r}. Give a list of names, as in ["year"].')
    vouched = {str(columns[position(name, columns, "not_identifiers")]) for name in not_identifiers}
    for site, summary in summaries.items():
        if found := [name for name in summary.get("identifiers", ()) if str(name) not in vouched]:
            raise DiscoveryError(
                f"{site} seems to have an identifier in {listed(found)}: whole numbers that name rows or people, and "
                "cause nothing. Leave the column out. If it does measure something, list it in not_identifiers."
            )


def _drawn_by_lot(values: np.ndarray, counts: np.ndarray) -> bool:
    """Long numbers that hardly repeat, and are spread evenly over their range, by Kolmogorov's test at 0.1%."""
    distance = np.abs((values - values[0]) / np.ptp(values) - np.linspace(0, 1, len(values))).max()
    long = values[0] >= 0 and values[-1] >= _LONG and len(values) > 0.99 * counts.sum()
    return bool(long and distance * np.sqrt(len(values)) < kolmogi(1e-3))

"""The error and the warning that a user can meet, and the wording that their messages share."""

from collections.abc import Hashable, Iterable, Sequence
from difflib import get_close_matches

_MOST_LISTED = 12


class DiscoveryError(ValueError):
    """A mistake in the data or the settings. The message says what is wrong, where, and what to do."""


class DiscoveryWarning(UserWarning):
    """A reason to doubt the discovered graph."""


def listed(names: Iterable[Hashable]) -> str:
    """Names for a message, cut short where they are many.

    >>> listed(["age", "dose"])
    '"age", "dose"'
    """
    quoted = [f'"{name}"' for name in names]
    rest = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def position(name: Hashable, columns: Sequence[Hashable], setting: str) -> int:
    """Where the column that a setting names stands among the columns."""
    spellings = [str(column) for column in columns]
    if str(name) in spellings:
        return spellings.index(str(name))
    hint = "".join(f' (closest: "{match}")' for match in get_close_matches(str(name), spellings, n=1))
    raise DiscoveryError(f'{setting} names "{name}", which is no column{hint}. The columns are {listed(columns)}.')

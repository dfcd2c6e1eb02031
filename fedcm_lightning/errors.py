"""The errors and warnings that a user can meet."""

from collections.abc import Iterable
from difflib import get_close_matches

UNNAMED = (
    " Others are too rare to be named. If you list them in dataset.types, an effect on one has an interval that allows "
    "for any small count."
)
SMALLEST_COUNT = (
    "That count is `smallest_count` in a site's policy, and privacy.smallest_count in a simulation. A cluster counts "
    "as one person, unless dataset.person says otherwise."
)


class FedcmError(Exception):
    """A mistake in the input or the settings. The message says what is wrong, where, and what to do."""


class GraphError(FedcmError):
    """The causal graph can't be read or used."""


class SharedSetError(GraphError):
    """The proposed shared set splits a c-component."""


class DataError(FedcmError):
    """A table can't be read or used."""


class ConfigError(FedcmError):
    """A setting is unknown, out of range or impossible on this machine."""


class TrainingError(FedcmError):
    """Training can't go on."""


class RunFolderError(FedcmError):
    """A run folder can't be read, or would be overwritten."""


class DeploymentError(FedcmError):
    """A kit can't be used, or the consortium can't be reached."""


class PolicyError(FedcmError):
    """A study asks a site for more than its policy allows. The message names no value, so it may leave the site."""

    def __init__(self, message: str, code: str = "") -> None:
        """The `code` tells the refusals apart that a coordinator can go on from."""
        super().__init__(message)
        self.code = code


class QueryError(FedcmError):
    """A question can't be answered as asked."""


class FedcmWarning(UserWarning):
    """A reason to doubt an answer."""


def closest(name: object, known: Iterable[object]) -> str:
    """A hint for a misspelt name, to append to a message; empty where nothing is close.

    >>> closest("age", ["age_years", "sex"])
    ' (closest: "age_years")'
    """
    spellings = {str(each).casefold(): each for each in known}
    matches = get_close_matches(str(name).casefold(), spellings, n=1, cutoff=0.5)
    return f' (closest: "{spellings[matches[0]]}")' if matches else ""


def some(names: Iterable[str], most: int = 5) -> str:
    """Names for a warning.

    >>> some("ABCD", most=2)
    '"A", "B" and 2 more'
    """
    quoted = [f'"{name}"' for name in dict.fromkeys(names)]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")

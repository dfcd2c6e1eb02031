"""Known randomisations f, each as the transform from the moments of Z = f(X + E) to those of X + E."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from anchored.errors import DiscoveryError, listed, position

PerColumn = float | Mapping[Any, float]


@dataclass(frozen=True, eq=False)
class Moments:
    """The first two moments of one site's columns.

    Attributes:
        columns: Their names.
        rows: The number of rows behind the moments.
        mean: Of each column.
        covariance: Of each pair of columns.
        removed_variance: What a transform took off each column. That noise no longer biases `covariance`, but it still
            widens its sampling error, which is that of `sampled`.
    """

    columns: tuple[Hashable, ...]
    rows: int
    mean: np.ndarray
    covariance: np.ndarray
    removed_variance: np.ndarray

    @property
    def sampled(self) -> np.ndarray:
        """The covariance with the removed noise still in it, whose sampling error is Wishart."""
        return self.covariance + np.diag(self.removed_variance)

    def minus(self, variance: np.ndarray | float) -> "Moments":
        """The moments without uncorrelated noise of this variance.

        Args:
            variance: One value, or one for each column.
        """
        each = np.broadcast_to(variance, len(self.columns))
        return replace(self, covariance=self.covariance - np.diag(each), removed_variance=self.removed_variance + each)


MomentTransform = Callable[[Moments], Moments]


@dataclass(frozen=True)
class Additive:
    """Gaussian noise of known variance was added.

    Attributes:
        variance: One value, or a mapping from column to value. A column that it leaves out has no noise.
    """

    variance: PerColumn

    def __post_init__(self) -> None:
        _check(self.variance, "The noise variance", "a number, 0 or more", lambda value: 0 <= value < np.inf)

    def variances(self, columns: Sequence[Hashable]) -> np.ndarray:
        """The variance that was added to each of these columns.

        Args:
            columns: The table's columns, in the order of the result.
        """
        return _per_column(self.variance, columns, "The noise variance", unnamed=0.0)

    def __call__(self, moments: Moments) -> Moments:
        return moments.minus(self.variances(moments.columns))


@dataclass(frozen=True)
class Dropout:
    """Each cell was kept with a known probability, or else set to zero.

    Attributes:
        keep: One probability, or a mapping from column to probability. A column that it leaves out lost no cells.
    """

    keep: PerColumn

    def __post_init__(self) -> None:
        _check(self.keep, "The keep rate", "a number above 0 and at most 1", lambda value: 0 < value <= 1)

    def rates(self, columns: Sequence[Hashable]) -> np.ndarray:
        """The probability that a cell was kept, for each of these columns.

        Args:
            columns: The table's columns, in the order of the result.
        """
        return _per_column(self.keep, columns, "The keep rate", unnamed=1.0)

    def rates_among(self, columns: Sequence[Hashable]) -> np.ndarray:
        """The same as `rates` for a site that may lack some of the named columns.

        Args:
            columns: The site's columns, in the order of the result.
        """
        named = list(self.keep) if isinstance(self.keep, Mapping) else []
        return self.rates([*columns, *named])[: len(columns)]

    def __call__(self, moments: Moments) -> Moments:
        # Z / keep is X + E plus uncorrelated noise of variance (1 - keep) E[Z^2] / keep^2.
        keep = self.rates(moments.columns)
        mean, covariance = moments.mean / keep, moments.covariance / np.outer(keep, keep)
        mean_square = mean**2 + np.diag(covariance) * (1 - 1 / moments.rows)
        scaled = replace(moments, mean=mean, covariance=covariance, removed_variance=moments.removed_variance / keep**2)
        return scaled.minus((1 - keep) * mean_square)


def _check(values: PerColumn, what: str, expected: str, valid: Callable[[Any], bool]) -> None:
    named = values if isinstance(values, Mapping) else {None: values}
    for name, value in named.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not valid(value):
            where = "" if name is None else f" of {listed([name])}"
            raise DiscoveryError(
                f"{what}{where} is {value!r}. Give {expected}, or a mapping from column names to such numbers."
            )


def _per_column(values: PerColumn, columns: Sequence[Hashable], what: str, unnamed: float) -> np.ndarray:
    if not isinstance(values, Mapping):
        return np.full(len(columns), float(values))
    each = np.full(len(columns), unnamed)
    for name, value in values.items():
        each[position(name, columns, what)] = value
    return each

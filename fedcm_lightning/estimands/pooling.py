"""Estimates that differ by more than their errors: those of the sites, and those of negative controls."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc


class Pooled(NamedTuple):
    mean: float
    variance: float  # of the mean: Knapp and Hartung's (2003), but no less than the plain one
    between: float  # the variance of the true values (DerSimonian and Laird, 1986)
    i2: float  # the share of the estimates' variance that this is
    p_value: float  # of Cochran's Q
    size: int

    @property
    def spread(self) -> float:
        """The standard deviation of a new true value about `mean`."""
        return math.sqrt(self.between + self.variance)


def pooled(values: Sequence[float] | np.ndarray, errors: Sequence[float] | np.ndarray) -> Pooled:
    """Of two or more estimates, with their standard errors.

    >>> round(pooled([0.0, 2.0], [1.0, 1.0]).between, 3), pooled([1.0, 1.1, 0.9], [1, 1, 1]).i2
    (1.0, 0.0)
    """
    found, variances, others = np.asarray(values, float), np.square(errors), len(values) - 1
    total = (weights := 1 / variances).sum()
    q = float(weights @ np.square(found - weights @ found / total))
    between = max(0.0, q - others) / float(total - weights @ weights / total)
    total = (weights := 1 / (variances + between)).sum()
    mean = float(weights @ found / total)
    variance = max(1.0, float(weights @ np.square(found - mean)) / others) / float(total)
    return Pooled(mean, variance, between, max(0.0, q - others) / max(q, 1e-300), float(chdtrc(others, q)), len(found))

"""The time by which half have had an event, read from a curve of risk and from its band."""

import numpy as np
import pandas as pd


def median_of(times: np.ndarray, risks: np.ndarray) -> float:
    """Between two times the hazard is taken to be constant. NaN if the risk stays below a half.

    >>> round(median_of(np.array([0.0, 2.0]), np.array([0.0, 0.75])), 6)
    1.0
    """
    hazard = -np.log1p(-np.maximum.accumulate(risks).clip(max=1 - 1e-9))
    return float(np.interp(np.log(2), hazard, times, right=np.nan))


def medians(curves: pd.DataFrame, start: float, times: int) -> pd.DataFrame:
    """The interval holds the times at which the band holds a half, as Brookmeyer and Crowley's (1982) does."""
    lines = []
    for _, own in curves.groupby(np.arange(len(curves)) // times):
        found = (median_of(np.r_[start, own.time], np.r_[0, own[each]]) for each in ("risk", "high", "low"))
        lines.append([own.value.iloc[0], *found])
    return pd.DataFrame(lines, columns=["value", "median", "low", "high"])

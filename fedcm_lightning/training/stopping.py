"""Ending a stage once its fit has stopped improving."""

from collections.abc import Sequence
from statistics import fmean

from fedcm_lightning.settings import Stopping


def plateau(losses: Sequence[float], stopping: Stopping) -> int | None:
    """The first round before which `patience` rounds gained less than the tolerance on the `patience` before them.

    Means are compared, since the loss of one round is noisy.

    >>> plateau([9, 7, 5, 4, 4, 4, 4, 4, 4], Stopping(patience=2, tolerance=0.1))
    7
    """
    window = stopping.patience
    for end in range(2 * window, len(losses) + 1) if window else ():
        if fmean(losses[end - 2 * window : end - window]) - fmean(losses[end - window : end]) < stopping.tolerance:
            return end
    return None

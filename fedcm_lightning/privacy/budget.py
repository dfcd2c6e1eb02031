"""Sharing a budget out among a study's releases. Opacus's Renyi accountant does the accounting."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy.optimize import brentq

from fedcm_lightning.config.settings import Privacy

SUMMARY_SHARE, DISCOVERY_SHARE, ANSWER_SHARE = 0.1, 0.3, 0.35  # of the budget, counted in inverse variances
_ORDERS = [1.25, 1.5, 1.75, 2.5, 3.5, *np.unique(np.geomspace(2, 1000, 40).astype(int)).tolist()]
_TOLERANCE = 1e-3

Release = tuple[float, float, int]  # the noise's standard deviation over the sensitivity, the sample rate, the steps


@dataclass(frozen=True)
class Multipliers:
    """The noise of each release over its sensitivity, zero where there is no such release, and what all spend."""

    summary: float
    discovery: float
    answer: float
    counts: float
    gradients: float
    epsilon: float


@cache
def multiplier(privacy: Privacy, share: float) -> float:
    """Of a release that takes a fixed `share`. It depends on the budget alone, so it can precede the agreement."""
    return _least_noise(privacy, lambda scale: [(scale, 1.0, 1)]) / math.sqrt(share)


@cache
def multipliers(
    privacy: Privacy, tables: int, by_rows: int, steps: int, discovers: bool = False, answers: bool = False
) -> Multipliers:
    """What the fixed shares leave is split evenly among the `tables` and the mechanisms learned `by_rows`."""
    shares = ((SUMMARY_SHARE, True), (DISCOVERY_SHARE, discovers), (ANSWER_SHARE, answers))
    summary, discovery, answer = (multiplier(privacy, share) * taken for share, taken in shares)
    rate, mechanisms = privacy.sample_rate, tables + by_rows
    counts = math.sqrt(mechanisms / tables) if tables else 0.0
    gradients = rate * math.sqrt(steps * mechanisms / by_rows) if by_rows else 0.0

    def releases(scale: float) -> list[Release]:
        return [
            *((each, 1.0, 1) for each in (summary, discovery, answer, scale * counts)),
            (scale * gradients, rate, steps),
        ]

    scale = _least_noise(privacy, releases) if mechanisms else 0.0
    return Multipliers(
        summary, discovery, answer, scale * counts, scale * gradients, _epsilon(releases(scale), privacy.delta)
    )


def _least_noise(privacy: Privacy, releases: Callable[[float], Sequence[Release]]) -> float:
    def excess(log_scale: float) -> float:
        return math.log(max(1e-9, _epsilon(releases(math.exp(log_scale)), privacy.delta)) / (privacy.epsilon or 0))

    return math.exp(brentq(excess, math.log(1e-2), math.log(1e7), xtol=_TOLERANCE) + 2 * _TOLERANCE)


def _epsilon(releases: Sequence[Release], delta: float) -> float:
    accountant = _accountant()
    accountant.history = [each for each in releases if each[0]]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that another order might be tighter
        return accountant.get_epsilon(delta, _ORDERS)


def _accountant() -> Any:
    """Importing Opacus would configure the caller's logging, unless that already has a handler."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        from opacus.accountants import RDPAccountant
    finally:
        logging.root.removeHandler(placeholder)
    return RDPAccountant()

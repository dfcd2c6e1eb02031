"""A site's summary under differential privacy: the declared types, and one noisy vector of counts and moments."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedcm_lightning.data import Discrete, SiteSummary
from fedcm_lightning.data.columns import Declared
from fedcm_lightning.data.declared import Types, declared_type
from fedcm_lightning.data.labels import listing
from fedcm_lightning.data.summary import ColumnSummary
from fedcm_lightning.data.types.date import Date, days
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.privacy.budget import summary_multiplier
from fedcm_lightning.privacy.noise import gaussian
from fedcm_lightning.settings import Privacy, Settings


def require_coverable(settings: Settings, columns: Sequence[str] | None) -> None:
    """Refuse a private study that needs something the budget doesn't cover. `columns` is None without a graph."""
    if settings.privacy.epsilon is None:
        return
    if settings.holdout:
        raise ConfigError("privacy.epsilon doesn't cover the score of the held-out rows. Set holdout=0.")
    if columns is None:
        raise ConfigError("privacy.epsilon doesn't cover discovery, which needs exact covariances. State a graph.")
    if not settings.objective.likelihood:
        raise ConfigError(
            f"privacy.epsilon doesn't cover objective={settings.objective.name}, whose shared critics see the rows. "
            "Use objective=hybrid or objective=likelihood."
        )
    if settings.dataset.noise_variance:
        raise ConfigError(
            "privacy.epsilon doesn't cover dataset.noise_variance: the draw of each true value depends on all the "
            "site's rows. Unset one of the two."
        )
    types = settings.dataset.types
    if open_ended := [name for name in columns if not _has_domain(declared_type(name, types))]:
        raise ConfigError(
            "With privacy.epsilon, levels and ranges can't be read from the rows. Declare them for "
            f"{listing(open_ended)}, as in "
            "'dataset.types={smoker:binary,ward:{type:categorical,levels:[a,b,c]},age:{type:bounded,low:18,high:100}}'."
        )


def private_summary(table: pd.DataFrame, types: Types, privacy: Privacy) -> SiteSummary:
    """Missing cells aren't counted: each column of `table` is said to be complete."""
    declared = {str(name): declared_type(str(name), types) for name in table}
    exact = {name: _statistics(table[name], each) for name, each in declared.items()}
    # A row adds 1 to the row count and to one count of each discrete column, and at most 1 to a number's three sums.
    sd = summary_multiplier(privacy) * math.sqrt(1 + sum(1 if each.discrete else 3 for each in declared.values()))
    rows = max(1, round(len(table) + float(gaussian(sd))))
    noisy = {name: each + gaussian(sd, len(each)) for name, each in exact.items()}
    return SiteSummary(
        rows,
        {
            name: _levels(noisy[name], each, rows) if each.discrete else _moments(noisy[name], each, rows, sd)
            for name, each in declared.items()
        },
    )


def _has_domain(declared: Declared) -> bool:
    return declared.type == "binary" or bool(declared.levels) or None not in (declared.low, declared.high)


def _statistics(cells: pd.Series, declared: Declared) -> np.ndarray:
    """The count of each level; or the count, sum and sum of squares of numbers scaled to lie between -1 and 1."""
    if declared.discrete:
        levels = declared.levels or (0, 1)
        codes = Discrete(str(cells.name), "categorical", levels, None).encode(cells.dropna())
        return np.bincount(codes.astype(int), minlength=len(levels)).astype(float)
    centre, radius = _span(declared)
    values = ((days(cells).dropna().to_numpy() - centre) / radius).clip(-1, 1)
    return np.array([len(values), values.sum(), np.square(values).sum()])


def _levels(counts: np.ndarray, declared: Declared, rows: int) -> ColumnSummary:
    return ColumnSummary(
        rows, levels=list(declared.levels or (0, 1)), counts=np.rint(counts).clip(0, rows).astype(int).tolist()
    )


def _moments(sums: np.ndarray, declared: Declared, rows: int, sd: float) -> ColumnSummary:
    """They only set the column's scale, so a variance that is lost in the noise is put at the noise's level."""
    (centre, radius), count = _span(declared), max(float(sums[0]), sd)
    mean = float(np.clip(sums[1] / count, -1, 1))
    variance = float(np.clip(sums[2] / count - mean**2, sd / count, 1))
    return ColumnSummary(
        rows,
        numeric=True,
        mean=centre + radius * mean,
        variance=radius**2 * variance,
        whole=declared.type == "count",
        type=declared.type if declared.type in Date.declared_as else None,
    )


def _span(declared: Declared) -> tuple[float, float]:
    low, high = declared.low or 0.0, declared.high or 0.0
    return (low + high) / 2, (high - low) / 2

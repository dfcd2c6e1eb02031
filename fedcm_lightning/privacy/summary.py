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
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.privacy.budget import SUMMARY_SHARE, multiplier
from fedcm_lightning.privacy.noise import gaussian
from fedcm_lightning.privacy.reading import CLIPPED
from fedcm_lightning.settings import Privacy, Settings

_BEYOND_NOISE = 4.5  # standard deviations


def require_coverable(settings: Settings, columns: Sequence[str] | None) -> None:
    """Refuse a private study that needs something the budget doesn't cover. `columns` is None for all there are."""
    if settings.privacy.epsilon is None:
        return
    if settings.holdout:
        raise ConfigError("privacy.epsilon doesn't cover the score of the held-out rows. Set holdout=0.")
    if columns is None:
        raise ConfigError("With privacy.epsilon, list the columns to discover from: 'graph.columns=[age,dose,pain]'.")
    if settings.graph.discover:
        _require_moments(settings, columns)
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
    for name in columns:
        options = (declared := declared_type(name, types)).options.keys()
        if declared.type == "survival" and ("entry" in options or not {"time", "until", "causes"} <= options):
            raise ConfigError(
                f'With privacy.epsilon, "{name}" needs its time in one column, no late entry, and the end of follow-up '
                "and the causes declared: {type: survival, time: days, event: died, until: 365, causes: [1]}."
            )
    if open_ended := [name for name in columns if not _has_domain(declared_type(name, types))]:
        raise ConfigError(
            "With privacy.epsilon, levels and ranges can't be read from the rows. Declare them for "
            f"{listing(open_ended)}, as in "
            "'dataset.types={smoker:binary,ward:{type:categorical,levels:[a,b,c]},age:{type:bounded,low:18,high:100}}'."
        )


def private_summary(table: pd.DataFrame, types: Types, privacy: Privacy) -> SiteSummary:
    """A column is said to be complete, unless the noisy counts leave no doubt that cells are missing or clipped."""
    declared, clipped = {str(name): declared_type(str(name), types) for name in table}, table.attrs.get(CLIPPED, {})
    exact = {name: _statistics(table[name], each, clipped.get(name, 0)) for name, each in declared.items()}
    # A row adds 1 to the row count and to at most 1 to each of a number's four sums or to one count of another column.
    sd = multiplier(privacy, SUMMARY_SHARE) * math.sqrt(1 + sum(4 if each.numeric else 1 for each in declared.values()))
    rows = max(1, round(len(table) + float(gaussian(sd))))
    noisy = {name: each + gaussian(sd, len(each)) for name, each in exact.items()}
    return SiteSummary(
        rows,
        {
            name: (_levels if each.discrete else _moments if each.numeric else _count)(noisy[name], each, rows, sd)
            for name, each in declared.items()
        },
    )


def _require_moments(settings: Settings, columns: Sequence[str]) -> None:
    if settings.anchored.get("keep") is not None:
        raise ConfigError("privacy.epsilon doesn't cover anchored.keep. Unset one of the two.")
    declared = {name: declared_type(name, settings.dataset.types) for name in columns}
    if labels := [name for name, each in declared.items() if len(each.levels or ()) > 2 or each.sources]:
        raise ConfigError(
            f"With privacy.epsilon, discovery takes numbers and binary columns, and not {listing(labels)}. Declare "
            "a score as bounded, or leave it out of graph.columns."
        )


def _has_domain(declared: Declared) -> bool:
    bounded = declared.numeric and None not in (declared.low, declared.high)
    return declared.type in ("binary", "survival") or bool(declared.levels) or bounded


def _statistics(cells: pd.Series, declared: Declared, clipped: int) -> np.ndarray:
    """The count of each level; or of numbers scaled to lie between -1 and 1, two counts and two moments."""
    if declared.discrete:
        levels = declared.levels or (0, 1)
        codes = Discrete(str(cells.name), "categorical", levels, None).encode(cells.dropna())
        return np.bincount(codes.astype(int), minlength=len(levels)).astype(float)
    if not declared.numeric:
        return np.array([cells.count()], float)
    centre, radius = _span(declared)
    values = ((cells.dropna().to_numpy(np.float64) - centre) / radius).clip(-1, 1)
    return np.array([len(values), clipped, values.sum(), (2 * np.square(values) - 1).sum()])


def _levels(counts: np.ndarray, declared: Declared, rows: int, sd: float) -> ColumnSummary:
    observed, whole = _observed(counts, rows, sd), np.rint(counts).clip(0, rows).astype(int)
    return ColumnSummary(observed, levels=list(declared.levels or (0, 1)), counts=whole.tolist())


def _count(counts: np.ndarray, declared: Declared, rows: int, sd: float) -> ColumnSummary:
    return ColumnSummary(_observed(counts, rows, sd), type=declared.type)


def _moments(sums: np.ndarray, declared: Declared, rows: int, sd: float) -> ColumnSummary:
    """They only set the column's scale, so a variance that is lost in the noise is put at the noise's level."""
    (centre, radius), count = _span(declared), max(float(sums[0]), sd)
    mean = float(np.clip(sums[2] / count, -1, 1))
    variance = float(np.clip((sums[3] / count + 1) / 2 - mean**2, sd / count / 2, 1))
    return ColumnSummary(
        _observed(sums[:2] * [1, -1], rows, sd),
        numeric=True,
        mean=centre + radius * mean,
        variance=radius**2 * variance,
        whole=declared.type == "count",
    )


def _observed(terms: np.ndarray, rows: int, sd: float) -> int:
    """The noisy `terms` add up to the cells that fit the declared type."""
    sure = rows - terms.sum() > _BEYOND_NOISE * sd * math.sqrt(1 + len(terms))
    return max(1, round(terms.sum())) if sure and rows > 1 else rows


def _span(declared: Declared) -> tuple[float, float]:
    low, high = declared.low or 0.0, declared.high or 0.0
    return (low + high) / 2, (high - low) / 2

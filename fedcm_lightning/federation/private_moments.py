"""Discovery under a budget: each site releases the cross-products of its standardised rows once, with noise.

The mechanism is that of Dwork, Talwar, Thakurta and Zhang (2014).
"""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

import anchored
from fedcm_lightning.errors import DataError
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.withheld import Summaries
from fedcm_lightning.gate.statistic import Computed, Statistic, Sum
from fedcm_lightning.privacy.budget import DISCOVERY_SHARE, multiplier
from fedcm_lightning.privacy.reading import declared_column
from fedcm_lightning.tables import Numeric, agree
from fedcm_lightning.tables.discovery import discover

REACH = 5.0  # the most that a row's squares may be, on average over its columns
FEWEST_ROWS = 50  # exact ones, that the noisy moments must be worth


class CrossProducts(Statistic):
    """Over the rows that have all the columns. `scales` has each one's mean and standard deviation."""

    name, consent, precedes_agreement = "cross_products", "discovery", True

    scales: dict[str, tuple[float, float]]

    def __call__(self, sites: Sites) -> Computed:
        exact = torch.from_numpy(np.stack([self.products(table, sites) for table in sites.tables.values()]))
        return {"products": Sum(exact, exact[:, 0, 0], bound=_bound(len(self.scales)))}

    def multiplier(self, sites: Sites) -> float | None:
        return multiplier(sites.settings.privacy, DISCOVERY_SHARE) if sites.settings.graph.discover else None

    def products(self, table: pd.DataFrame, sites: Sites) -> np.ndarray:
        """Each row is shortened to the longest that is allowed, and led by a 1."""
        columns, types = [], sites.settings.dataset.types
        for name, (mean, std) in self.scales.items():
            cells = declared_column(name, types).encode(table[name]) if name in table else np.full(len(table), np.nan)
            with np.errstate(all="ignore"):
                columns.append((cells.astype(float) - mean) / std)
        rows, longest = np.stack(columns, 1), math.sqrt(REACH * len(columns))
        rows = rows[np.isfinite(rows).all(1)].clip(-1e9, 1e9)
        rows *= longest / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=longest)
        rows = np.hstack([np.ones((len(rows), 1)), rows])
        return rows.T @ rows


def discover_privately(federation: Federation, summaries: Summaries) -> anchored.Result:
    """The search takes the noisy moments for those of as many exact rows as would be equally uncertain."""
    settings = federation.settings
    schema = agree(summaries.sites, settings.graph.columns or (), settings.dataset.types, rest=summaries.rest)
    scales = {name: (each.mean, each.std) if isinstance(each, Numeric) else (0.5, 0.5) for name, each in schema.items()}
    products = federation.total(CrossProducts(scales=scales))["products"].numpy()
    products, rows = (products + products.T) / 2, max(1.0, float(products[0, 0]))
    sd = multiplier(settings.privacy, DISCOVERY_SHARE) * _bound(len(scales))
    noise = sd * math.sqrt(len(summaries.sites) / 2) / rows
    mean = products[0, 1:] / rows
    variances, axes = np.linalg.eigh(products[1:, 1:] / rows - np.outer(mean, mean))
    covariance = axes * variances.clip(min=noise) @ axes.T
    # The error of a partial correlation is the noise over the two residuals' variances.
    worth = int(1 / (1 / rows + np.mean(np.linalg.inv(covariance).diagonal() ** 2) * noise**2))
    if worth < FEWEST_ROWS:
        raise DataError(
            f"The privacy noise drowns the covariances: they are worth {worth} exact rows. Discovery needs more rows "
            "that have all the columns, fewer columns, narrower declared ranges or a larger epsilon."
        )
    centres, units = np.array([*scales.values()]).T
    pooled = {
        "columns": [*scales],
        "count": worth,
        "sums": (worth * (centres + units * mean)).tolist(),
        "cross_products": (worth * (covariance + covariance.T) / 2 * np.outer(units, units)).tolist(),
    }
    result = discover(settings, {"all sites": pooled})
    notes = [
        f"Under differential privacy the covariances of about {rows:,.0f} rows are worth those of {worth:,} exact "
        "ones, so weak edges may be missed. Bends and differences between the sites weren't looked for."
    ]
    if any(result.noise_variance.values()):
        notes.append("The readings seem noisy, but a private study takes them as exact, which can bias its effects.")
    return replace(result, warnings=(*result.warnings, *notes))


def _bound(columns: int) -> float:
    """The length of a row's products is the squared length of the row."""
    return 1 + REACH * columns

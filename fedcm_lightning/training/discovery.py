"""Discovering the graph with `anchored`, from the `anchored` config group."""

import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

import anchored
from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.settings import Config


def discover(config: Config, tables: Mapping[str, Any]) -> anchored.Result:
    """From each site's table or its `anchored.summarize`. The result holds its own warnings."""
    options = {key: value for key, value in config["anchored"].items() if value is not None}
    variance, keep = options.pop("variance", config["dataset"]["noise_variance"]), options.pop("keep", None)
    if variance and keep is not None:
        raise ConfigError(
            "Discovery corrects for added noise or for dropout: set anchored.keep or a variance, not both."
        )
    try:
        noise = (
            anchored.Dropout(keep=keep)
            if keep is not None
            else anchored.Additive(variance=variance)
            if variance
            else None
        )
        with warnings.catch_warnings(action="ignore", category=anchored.DiscoveryWarning):
            return anchored.discover(tables, noise=noise, seed=config["seed"], **options)
    except anchored.DiscoveryError as error:
        raise DataError(str(error)) from error


def without_dropped_cells(config: Config, tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """The zeros that dropout left are missing cells to training."""
    keep = config["anchored"]["keep"]

    def blanked(cells: pd.Series) -> pd.Series:
        share = keep.get(cells.name, 1) if isinstance(keep, Mapping) else keep
        return cells if share in (None, 1) else cells.mask(cells == 0)

    return {site: table.apply(blanked) for site, table in tables.items()}

"""Discovering the graph with `anchored`, from the `anchored` config group."""

import re
import shlex
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

import anchored
from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.graph import PartialGraph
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


def graph_of(config: Config, found: anchored.Result) -> PartialGraph:
    """With the settings that make training on it, as a stated graph, allow for the same noise."""
    variances = {name: f"{each:.4g}" for name, each in found.noise_variance.items()}
    keep, advice = config["anchored"]["keep"], []
    if len(distinct := set(variances.values())) > 1:
        advice.append(f"dataset.noise_variance={_mapping(variances)}")
    elif distinct != {"0"}:
        advice.append(f"dataset.noise_variance={distinct.pop()}")
    if isinstance(keep, Mapping):
        advice.append(f"dataset.missing_in={_mapping({name: '[0]' for name, share in keep.items() if share != 1})}")
    elif keep not in (None, 1):
        advice.append("dataset.missing=[0]")
    return replace(PartialGraph.parse(found.to_text()), advice=shlex.join(advice))


def _mapping(values: Mapping[Any, str]) -> str:
    return "{" + ",".join(f"{name}:{each}" for name, each in values.items()) + "}"


def unheeded_advice(config: Config, graph: PartialGraph) -> list[str]:
    """It isn't followed unasked, because the graph may be used on other readings than it was found in."""
    unset = [key for key in re.findall(r"dataset\.(\w+)=", graph.advice) if config["dataset"].get(key) is None]
    note = (
        "The graph was discovered from noisy readings, but training takes these as exact, which can bias effects "
        f"beyond their intervals. If they are the same readings, add {graph.advice}. If they are exact, remove the "
        "graph's comment."
    )
    return [note] if unset else []


def without_dropped_cells(config: Config, tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """The zeros that dropout left are missing cells to training."""
    keep = config["anchored"]["keep"]

    def blanked(cells: pd.Series) -> pd.Series:
        share = keep.get(cells.name, 1) if isinstance(keep, Mapping) else keep
        return cells if share in (None, 1) else cells.mask(cells == 0)

    return {site: table.apply(blanked) for site, table in tables.items()}

"""Discovering the graph with `anchored`, from the `anchored` config group."""

import inspect
import re
import shlex
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

import anchored
from fedcm_lightning.errors import ConfigError, DataError, closest
from fedcm_lightning.graph.formats import names_a_file
from fedcm_lightning.settings import Inputs

_COMMENT = "# The readings are noisy. Train with: "


def require_known_options(settings: Inputs) -> None:
    known = {*inspect.signature(anchored.discover).parameters, "variance", "keep"} - {"data", "noise", "seed"}
    for key in settings.anchored.keys() - known:
        raise ConfigError(f'Nothing reads the setting "anchored.{key}"{closest(key, known)}. Remove it.')


def discover(settings: Inputs, tables: Mapping[str, Any]) -> anchored.Result:
    """From each site's table or its `anchored.summarize`. The result holds its own warnings."""
    options = {key: value for key, value in settings.anchored.items() if value is not None}
    variance, keep = options.pop("variance", settings.dataset.noise_variance), options.pop("keep", None)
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
            return anchored.discover(tables, noise=noise, seed=settings.seed, **options)
    except anchored.DiscoveryError as error:
        raise DataError(str(error)) from error


def noise_settings(settings: Inputs, noise: Mapping[Any, float]) -> str:
    """Those that make training on a discovered graph, once it is a stated one, allow for the same `noise`."""
    variances = {name: f"{each:.4g}" for name, each in noise.items()}
    keep, advice = settings.anchored.get("keep"), []
    if len(distinct := set(variances.values())) > 1:
        advice.append(f"dataset.noise_variance={_mapping(variances)}")
    elif distinct - {"0"}:
        advice.append(f"dataset.noise_variance={distinct.pop()}")
    if isinstance(keep, Mapping):
        advice.append(f"dataset.missing_in={_mapping({name: '[0]' for name, share in keep.items() if share != 1})}")
    elif keep not in (None, 1):
        advice.append("dataset.missing=[0]")
    return shlex.join(advice)


def as_comment(advice: str) -> str:
    """A reminder for the end of a graph file. No training takes a setting from it."""
    return f"{_COMMENT}{advice}\n" if advice else ""


def advice_in(source: object) -> str:
    """The settings in the comment of a graph's text or file."""
    if isinstance(source, Path) or (isinstance(source, str) and names_a_file(source)):
        source = Path(source).expanduser().read_text(encoding="utf-8", errors="replace")
    found = re.search(f"^{re.escape(_COMMENT)}(.*)", source, re.MULTILINE) if isinstance(source, str) else None
    return found[1].strip() if found else ""


def _mapping(values: Mapping[Any, str]) -> str:
    return "{" + ",".join(f"{name}:{each}" for name, each in values.items()) + "}"


def unheeded_advice(settings: Inputs) -> list[str]:
    """It isn't followed unasked, because the graph may be used on other readings than it was found in."""
    advice = advice_in(Path(settings.graph.path) if settings.graph.path else settings.graph.edges)
    unset = [key for key in re.findall(r"dataset\.(\w+)=", advice) if getattr(settings.dataset, key, None) is None]
    note = (
        "The graph was discovered from noisy readings, but training takes these as exact, which can bias effects "
        f"beyond their intervals. If they are the same readings, add {advice}. If they are exact, remove the "
        "graph's comment."
    )
    return [note] if unset else []


def without_dropped_cells(settings: Inputs, tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """The zeros that dropout left are missing cells to training."""
    if (keep := settings.anchored.get("keep")) is None:
        return dict(tables)

    def blanked(cells: pd.Series) -> pd.Series:
        share = keep.get(cells.name, 1) if isinstance(keep, Mapping) else keep
        return cells if share in (None, 1) else cells.mask(cells == 0)

    return {site: table.apply(blanked) for site, table in tables.items()}

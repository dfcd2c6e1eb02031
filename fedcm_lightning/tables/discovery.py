"""Discovering the graph with `anchored`, from the `anchored` config group."""

import inspect
import re
import shlex
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import anchored
from anchored.result import Graph
from fedcm_lightning.config.settings import Inputs
from fedcm_lightning.errors import ConfigError, DataError, closest
from fedcm_lightning.findings import Finding
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.graph.alternatives import Discovery, Rival
from fedcm_lightning.graph.formats import names_a_file
from fedcm_lightning.tables.declared import declared_type
from fedcm_lightning.tables.labels import as_level, level_key, name_key
from fedcm_lightning.tables.settings import as_list
from fedcm_lightning.tables.types.date import Date, days

_COMMENT = "# The readings are noisy. Train with: "
_KEPT = "# Discovered: "
NO_CONFOUNDERS = Finding(
    "no_confounders",
    "The graph was discovered on the assumption that no two variables have an undeclared hidden confounder. If some "
    "have, effects can be wrong beyond their intervals. anchored.hidden=true allows for them.",
)
_LEAVE_OUT = re.compile(r"[Ll]eave (out those|them|the column|these columns|columns|the labels)")
_SETTING = re.compile(r"\b(not_identifiers|independent_rows)\b")


def require_known_options(settings: Inputs) -> None:
    known = {*inspect.signature(anchored.discover).parameters, "variance", "keep"} - {"data", "noise", "seed"}
    for key in settings.anchored.keys() - known:
        raise ConfigError(f'Nothing reads the setting "anchored.{key}"{closest(key, known)}. Remove it.')


def summary_of(settings: Inputs, site: str, table: pd.DataFrame, smallest_count: int = 1) -> dict[str, Any]:
    """What a site sends for discovery, with each column taken as its declared type."""
    typed = pd.DataFrame({name: _typed(settings, cells) for name, cells in table.items()})
    keep = settings.anchored.get("keep")
    with _as_data_error():
        noise = None if keep is None else anchored.Dropout(keep=keep)
        return dict(anchored.summarize(typed, noise, site=f'Site "{site}"', smallest_count=smallest_count))


def discover(settings: Inputs, summaries: Mapping[str, Any]) -> anchored.Result:
    """From each site's `summary_of`. The result holds its own warnings."""
    options = {key: value for key, value in settings.anchored.items() if value is not None}
    variance, keep = options.pop("variance", settings.dataset.noise_variance), options.pop("keep", None)
    if variance and keep is not None:
        raise ConfigError(
            "Discovery corrects for added noise or for dropout: set anchored.keep or a variance, not both."
        )
    with _as_data_error(), warnings.catch_warnings(action="ignore", category=anchored.DiscoveryWarning):
        noise: Any = anchored.Additive(variance) if variance else None if keep is None else anchored.Dropout(keep)
        return anchored.discover(summaries, noise=noise, seed=settings.seed, **options)


def described(result: anchored.Result) -> str:
    """How the graph was found, in one sentence."""
    error = f", with an error variance of {result.error_variance:.3g}" if result.model == "linear" else ""
    return f"Discovered from {result.rows:,} rows under the {result.model} model{error}."


def kept_of(result: anchored.Result, noisy: bool = True) -> Discovery:
    """What a study keeps for its answers. Unless `noisy`, they are about the readings as they are."""

    def rival(graph: Graph) -> Rival:
        noise = {str(name): each for name, each in graph.noise_variance.items() if each and noisy}
        return Rival(graph=graph.to_text(), noise=noise)

    rivals = [rival(each) for each in result.rivals]
    return Discovery(model=result.model, hidden=result.pag is not None, own=rival(result), rivals=rivals)


def comments_of(source: object) -> str:
    """What a graph that is given in any form says besides its edges, as comments of edge text."""
    if isinstance(source, anchored.Result):
        return f"{_KEPT}{kept_of(source).model_dump_json()}\n"
    return as_comment(advice_in(source))


def kept_in(settings: Inputs, graph: PartialGraph) -> Discovery | None:
    """From the comment that `comments_of` left, unless the edges have been changed since."""
    found = re.search(f"^{re.escape(_KEPT)}(.*)", settings.graph.edges or "", re.MULTILINE)
    kept = Discovery.model_validate_json(found[1]) if found else None
    return kept if kept and PartialGraph.parse(kept.own.graph) == graph else None


@contextmanager
def _as_data_error() -> Iterator[None]:
    try:
        yield
    except anchored.DiscoveryError as error:
        hint = " dataset.exclude leaves columns out." if _LEAVE_OUT.search(str(error)) else ""
        raise DataError(_SETTING.sub(r"anchored.\g<0>", str(error)) + hint) from error


def _typed(settings: Inputs, cells: pd.Series) -> pd.Series:
    """Numbers, an ordered categorical, or labels that are spelt as every other site spells them."""
    name = str(cells.name)
    declared = declared_type(name, settings.dataset.types)
    if Date.recognise(cells):
        return days(cells).reset_index(drop=True) + 0.5  # as whole numbers, a run of days would pass for row numbers
    if declared.type and not (declared.numeric or declared.discrete):
        raise ConfigError(
            f'Discovery takes numbers and labels, but "{name}" is declared {declared.type}. Leave it out with '
            "dataset.exclude, and add it to the graph file that fedcm-discover writes."
        )
    categorical, values = isinstance(cells.dtype, pd.CategoricalDtype), pd.Series(np.asarray(cells)).infer_objects()
    if declared.type == "ordinal" and declared.levels and any(isinstance(each, str) for each in declared.levels):
        return values.map(level_key, na_action="ignore").map({level_key(v): at for at, v in enumerate(declared.levels)})
    if categorical and cells.cat.ordered and declared.type in (None, "ordinal"):
        return cells.reset_index(drop=True)
    labelled = declared.type == "categorical" or (categorical and declared.type is None)
    if pd.api.types.is_numeric_dtype(values) and not labelled:
        return values
    cased = name_key(name) in map(name_key, as_list(getattr(settings.dataset, "keep_case", None)))
    spelling = {value: as_level(value) if cased else level_key(value) for value in values.dropna().unique()}
    return values.map(spelling).astype("category")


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


def unheeded_advice(settings: Inputs) -> list[Finding]:
    """It isn't followed unasked, because the graph may be used on other readings than it was found in."""
    advice = advice_in(Path(settings.graph.path) if settings.graph.path else settings.graph.edges)
    unset = [key for key in re.findall(r"dataset\.(\w+)=", advice) if getattr(settings.dataset, key, None) is None]
    note = Finding(
        "noisy_readings",
        "The graph was discovered from noisy readings, but training takes these as exact, which can bias effects "
        f"beyond their intervals. If they are the same readings, add {advice}. If they are exact, remove the "
        "graph's comment.",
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

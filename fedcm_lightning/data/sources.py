"""The tables and the graph that a config names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Dataset, Inputs, Settings
from fedcm_lightning.data.drawn import scan_example, with_scans
from fedcm_lightning.data.synthetic import DiscreteSCM, LinearSCM, front_door_example
from fedcm_lightning.errors import ConfigError, DataError, closest
from fedcm_lightning.graph import ADMG, PartialGraph, read_partial_graph
from fedcm_lightning.graph.controls import with_controls
from fedcm_lightning.graph.lags import lags_in, within_period
from fedcm_lightning.tables import TableSettings, prepare_sites, read_sites
from fedcm_lightning.tables.design import assemble, columns_to_read, for_protocol, types_to_read
from fedcm_lightning.tables.settings import INTERNAL

Frames: TypeAlias = Mapping[str, pd.DataFrame] | Sequence[pd.DataFrame] | pd.DataFrame
Truth = Callable[[str, str, tuple[Any, Any]], float | None]


@dataclass(frozen=True)
class Source:
    """Each site's cleaned table. Simulated data also know the `truth`: the effect for (treatment, outcome, values)."""

    tables: dict[str, pd.DataFrame]
    truth: Truth | None = None
    as_read: dict[str, pd.DataFrame] = field(default_factory=dict)  # with the files' own columns


def stated_graph(settings: Inputs) -> PartialGraph | None:
    """With any lags, and with the negative controls. None if the graph is to be discovered."""
    graph = settings.graph
    if graph.discover:
        return None
    if graph.path is None and graph.edges is None:
        raise ConfigError("The config names no graph. Set graph.path or graph.edges, or choose graph=discovered.")
    stated = PartialGraph.parse(graph.edges or "") if graph.path is None else read_partial_graph(graph.path)
    return with_controls(stated, controls) if (controls := settings.dataset.negative_controls) else stated


def configured_graph(settings: Inputs) -> PartialGraph | None:
    """The graph over the tables' own columns: for a long table, that within one period."""
    stated, dataset = stated_graph(settings), settings.dataset
    return within_period(stated, dataset.time) if stated and dataset.time else stated


def causes_in(settings: Inputs) -> frozenset[str]:
    """The columns of a long table that have effects, in their own period or a later one."""
    stated = stated_graph(settings) if settings.dataset.time else None
    if stated is None or (partial := configured_graph(settings)) is None:
        return frozenset()
    graph = partial.known
    return frozenset(
        [*lags_in(stated), *(name for node in graph.nodes if graph.children(node) for name in graph.columns(node))]
    )


def _stated_graph(settings: Inputs) -> PartialGraph | None:
    return configured_graph(settings) if settings.graph.edges or settings.graph.path else None


def possible_outcomes(settings: Inputs) -> list[str] | None:
    """The columns that may have a cause in the graph. None, for all, where that isn't stated."""
    if (partial := _stated_graph(settings)) is None:
        return None
    graph, undirected = partial.known, {node for edge in partial.undirected_edges for node in edge}
    return [name for node in graph.nodes if graph.parents(node) or node in undirected for name in graph.columns(node)]


def final_outcomes(settings: Inputs) -> list[str]:
    """The columns of a stated graph that have causes and no effects."""
    if (partial := _stated_graph(settings)) is None:
        return []
    graph = partial.known
    return [
        name for node in graph.nodes if graph.parents(node) and not graph.children(node) for name in graph.columns(node)
    ]


def table_settings(dataset: Dataset) -> TableSettings:
    """Also refuses a key that neither the tables nor a built-in data set reads, and one that is lacking."""
    reading, stated = {each.name for each in fields(TableSettings)} - INTERNAL, dataset.model_dump()
    own = _OWN_KEYS.get(dataset.name, ())
    for key in stated.keys() - (known := {*reading, *own, *Dataset.model_fields}):
        raise ConfigError(f'Nothing reads the setting "dataset.{key}"{closest(key, known)}. Remove it.')
    for key in (each for each in own if each not in stated):
        raise ConfigError(f'The config has no "dataset.{key}", which dataset.name={dataset.name} needs. Add it.')
    return TableSettings(**{key: value for key, value in stated.items() if key in reading})


def synthetic_model(settings: Inputs, graph: PartialGraph | None) -> DiscreteSCM | LinearSCM | None:
    """The model that draws the rows of a built-in data set."""
    make = _MODELS.get(settings.dataset.name)
    return make(settings.dataset.model_dump(), graph, settings.seed) if make else None


def known_types(settings: Inputs, graph: PartialGraph | None) -> Config | None:
    """`dataset.types`, with the levels of a built-in discrete model: they are known without any row."""
    if not isinstance(model := graph and synthetic_model(settings, graph), DiscreteSCM):
        return settings.dataset.types
    levels = {name: list(range(table.shape[-1])) for name, table in model.tables.items()}
    types = {
        name: "binary" if len(each) == 2 else {"type": "categorical", "levels": each} for name, each in levels.items()
    }
    return types | (settings.dataset.types or {})


def read_source(inputs: Inputs, graph: PartialGraph | None, frames: Frames | None = None) -> Source:
    """The caller's `frames`, or else what `dataset` says. Without a graph, all columns are read."""
    dataset, seed, settings = inputs.dataset.model_dump(), inputs.seed, table_settings(inputs.dataset)
    variables = graph.all_columns if graph else inputs.graph.columns
    columns, settings = (
        columns_to_read(inputs.dataset, variables),
        for_protocol(replace(settings, types=types_to_read(inputs.dataset)), inputs.dataset, variables),
    )
    truth: Truth | None = None
    if frames is None and dataset["name"] == "ihdp":
        frames, truth = _ihdp(dataset, seed)
    elif frames is None and dataset["name"] in _MODELS:
        if dataset["path"] is not None:
            raise ConfigError(f"dataset={dataset['name']} makes its own rows. To read dataset.path, add dataset=csv.")
        model = _MODELS[dataset["name"]](dataset, graph, seed)
        table, truth = model.sample(_total_rows(dataset), seed), model.effect
        # Few rows can't show that many numbered levels are categories.
        frames = table.astype("category") if isinstance(model, DiscreteSCM) else table
        if dataset["name"] == "scans":
            frames = with_scans(frames, seed)
    tables = read_sites(settings, columns, seed) if frames is None else prepare_sites(frames, settings, columns, seed)
    causes, fewest = causes_in(inputs), inputs.privacy.smallest_count if isinstance(inputs, Settings) else 1
    assembled = {site: assemble(site, table, inputs, variables, causes, fewest) for site, table in tables.items()}
    return Source(assembled, truth, tables)


def _total_rows(dataset: Config) -> int:
    if not all(isinstance(dataset[key], int) and dataset[key] > 0 for key in ("rows", "sites")):
        raise ConfigError("dataset.rows and dataset.sites must be whole numbers from 1 up.")
    return dataset["rows"] * dataset["sites"]


def _stated(graph: PartialGraph | None) -> ADMG:
    if graph is None:
        raise ConfigError("A synthetic dataset is drawn on a stated graph. For graph=discovered, use dataset=csv.")
    return graph.extension()


_OWN_KEYS = {
    "example": ("sites", "rows"),
    "scans": ("sites", "rows"),
    "discrete": ("sites", "rows", "levels", "latent_levels", "concentration"),
    "linear": ("sites", "rows", "binary"),
    "ihdp": ("sites", "rows", "replicate"),
}
_MODELS: dict[str, Callable[[Config, PartialGraph | None, int], DiscreteSCM | LinearSCM]] = {
    "example": lambda dataset, graph, seed: front_door_example(),
    "scans": lambda dataset, graph, seed: scan_example(),
    "discrete": lambda dataset, graph, seed: DiscreteSCM.random(
        _stated(graph), dataset["levels"] or {}, seed, dataset["latent_levels"], dataset["concentration"]
    ),
    "linear": lambda dataset, graph, seed: LinearSCM.random(_stated(graph), seed, dataset["binary"]),
}


def _ihdp(dataset: Config, seed: int) -> tuple[pd.DataFrame, Truth]:
    path = Path(dataset["path"])
    path = path / f"ihdp_npci_{dataset['replicate']}.csv" if path.is_dir() else path
    (table,) = read_sites(TableSettings(path=str(path))).values()
    if not {"mu0", "mu1"} <= {*table}:
        raise DataError(f"{path} has no columns mu0 and mu1, so it is no IHDP replicate. Read it with dataset=csv.")
    if dataset["rows"] is not None:
        if (wanted := _total_rows(dataset)) > len(table):
            raise ConfigError(f"{path} has {len(table)} rows, fewer than dataset.sites times dataset.rows, {wanted}.")
        table = table.sample(wanted, random_state=seed % 2**32)
    effects = {("treatment", "y_factual", (0, 1)): float((table["mu1"] - table["mu0"]).mean())}
    return table, lambda *question: effects.get(question)

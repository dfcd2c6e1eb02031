"""From a config to a trained run. The command line and `fedcm.fit` both come through here."""

import hashlib
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import anchored
from fedcm_lightning.config import compose_config
from fedcm_lightning.data import Numeric, check, summarise
from fedcm_lightning.errors import ConfigError, FedcmWarning
from fedcm_lightning.federation.study import Study, agree_on_study
from fedcm_lightning.graph import PartialGraph, agree_on_share, identify
from fedcm_lightning.queries import questions
from fedcm_lightning.queries.answers import Effect
from fedcm_lightning.queries.run import Run
from fedcm_lightning.settings import Config, Settings
from fedcm_lightning.training import storage
from fedcm_lightning.training.discovery import discover, without_dropped_cells
from fedcm_lightning.training.folder import claim
from fedcm_lightning.training.loggers import open_loggers
from fedcm_lightning.training.simulation import simulate
from fedcm_lightning.training.sources import (
    Frames,
    GraphSource,
    Source,
    configured_graph,
    read_graph_source,
    read_source,
)
from fedcm_lightning.training.stages import Stages, find_device

Say = Callable[[str], None]


@dataclass(frozen=True)
class Prepared:
    """Input that has passed every check that can be made before training."""

    config: Config
    settings: Settings
    source: Source
    study: Study
    notes: list[str]
    discovery: anchored.Result | None


def fit(
    data: Frames | str | Path,
    graph: GraphSource,
    share: str | Sequence[str] | None = None,
    seed: int | None = None,
    overrides: Sequence[str] = (),
) -> Run:
    """Train a federated deep causal model.

    Args:
        data: A DataFrame for each site, by name or in a list; one DataFrame; or the path of a folder or table.
        graph: Edge text, dagitty, DOT or GML; the path of such a file; or "discovered".
        share: The variables whose mechanisms the sites share: a list, "all" (the default) or [].
        seed: The same seed gives the same run on a CPU.
        overrides: Settings as on the command line, such as `["objective=wgan", "dataset.sites=5"]`.
    """
    discovered = isinstance(graph, str) and graph == "discovered"
    stated = None if discovered else read_graph_source(graph)
    overrides = [overrides] if isinstance(overrides, str) else overrides
    config = compose_config(["dataset=csv", *["graph=discovered"] * discovered, *overrides])
    if stated is not None:
        config["graph"] = {"edges": stated.to_text(), "path": None}
    if share is not None:
        config["federation"]["share"] = share if isinstance(share, str) else list(share)
    if seed is not None:
        config["seed"] = seed
    if isinstance(data, str | Path):
        config["dataset"]["path"] = str(data)
    run, _ = train(prepare(config, None if isinstance(data, str | Path) else data))
    for note in run.warnings:
        warnings.warn(note, FedcmWarning, stacklevel=2)
    return run


def prepare(config: Config, frames: Frames | None = None, say: Say = lambda text: None) -> Prepared:
    settings, graph = Settings.of(config), configured_graph(config)
    config = config | {"seed": settings.seed}
    find_device(settings.trainer)
    if graph is not None:
        agree_on_share(graph.extension(), settings.federation.share, settings.federation.accept_offer)
    source, types, noise = (
        read_source(config, graph, frames),
        config["dataset"].get("types"),
        config["dataset"]["noise_variance"],
    )
    found, notes = None, []
    if graph is None:
        found = discover(config, source.tables)
        graph, notes = PartialGraph.parse(found.to_text()), [f"Discovery: {each}" for each in found.warnings]
        source = Source(without_dropped_cells(config, source.tables), source.truth)
        say(f"Discovered, with an error variance of {found.error_variance:.3g}:\n{graph.to_text()}")
    summaries = {site: summarise(table, types) for site, table in source.tables.items()}
    study = agree_on_study(graph, summaries, settings.federation, types, noise if found is None else None)
    if found is not None and noise != 0:
        variances = {
            str(name): each
            for name, each in found.noise_variance.items()
            if isinstance(study.schema[str(name)], Numeric)
        }
        study = agree_on_study(graph, summaries, settings.federation, types, variances)
    checked = check(summaries, study.schema)
    say(str(checked))
    say(
        f"Shared mechanisms: {', '.join(node for node in study.graph.nodes if study.graph.columns(node)[0] in study.shared) or 'none'}."
    )
    if checked.missing_cells:
        notes.append(
            f"{checked.missing_cells:,} cells are missing. They are taken to be missing at random, and all {checked.rows:,} rows are used."
        )
    _check_query(config, study)
    return Prepared(config, settings, source, study, [*notes, *checked.flags], found)


def query_of(config: Config) -> Config | None:
    """The arguments of the effect to report after training: the user's, or else the dataset's own."""
    query = config["query"]
    if (query["treatment"] is None) != (query["outcome"] is None):
        raise ConfigError("Set both query.treatment and query.outcome, or neither.")
    return query if query["treatment"] is not None else config["dataset"].get("question")


def _check_query(config: Config, study: Study) -> None:
    if query := query_of(config):
        treatments = questions.treatment_names(study, query["treatment"])
        settings = questions.contrast(study.schema, treatments, query.get("values"))
        questions.ask(study, settings, str(query["outcome"]), None, query.get("level"), query.get("outcome_range"))
        identify(study.graph, treatments, str(query["outcome"]))


def train(prepared: Prepared, say: Say = lambda text: None) -> tuple[Run, Effect | None]:
    """Train, write the run folder if the config names one, and answer the config's query if it has one."""
    config, settings, tables = prepared.config, prepared.settings, prepared.source.tables
    folder = None if config["output_dir"] is None else Path(str(config["output_dir"]))
    with ExitStack() as logging:
        with ExitStack() as writing:
            checkpoints = folder and writing.enter_context(claim(folder, config["overwrite"], _fingerprint(prepared)))
            if checkpoints and any(checkpoints.glob("*.pt")):
                say(f"Resuming the unfinished run in {folder}.")
            loggers = logging.enter_context(open_loggers(config, folder))
            trained = simulate(
                prepared.study, tables, settings, Stages(settings.trainer, settings.seed, loggers, checkpoints)
            )
            run = Run(trained, config, prepared.notes)
            if folder:
                storage.write(trained, config, run.warnings, folder)
        query = query_of(config)
        with warnings.catch_warnings(action="ignore", category=FedcmWarning):
            effect = run.effect(**query) if query else None
    return run, effect


def _fingerprint(prepared: Prepared) -> Mapping[str, str]:
    """What a resumed run must have in common with its first part."""

    def digest(content: object) -> str:
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    tables = prepared.source.tables
    return {
        "settings": digest(prepared.settings.model_dump(exclude={"trainer"})),
        "graph": digest(prepared.study.partial.to_text()),
        "data": digest(
            [prepared.study.to_dict(), [int(pd.util.hash_pandas_object(each).sum()) for each in tables.values()]]
        ),
    }

"""From a config to a trained run. The command line and `fedcm.fit` both come through here."""

import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

import anchored
from fedcm_lightning.config import compose_config
from fedcm_lightning.data import summarise
from fedcm_lightning.deployment import require_flare
from fedcm_lightning.errors import ConfigError, FedcmWarning
from fedcm_lightning.federation.study import Study
from fedcm_lightning.privacy.summary import private_summary
from fedcm_lightning.privacy.training import gaps_note
from fedcm_lightning.queries.answers import Effect
from fedcm_lightning.queries.run import Run
from fedcm_lightning.recording import check_query, digest, query_of, record
from fedcm_lightning.settings import Config, Settings
from fedcm_lightning.sweeps import holdout, truth
from fedcm_lightning.training.agreement import Say, checked_graph, known_types, settle
from fedcm_lightning.training.discovery import discover, without_dropped_cells
from fedcm_lightning.training.simulation import Trained, simulate
from fedcm_lightning.training.sources import Frames, GraphSource, Source, read_graph_source, read_source
from fedcm_lightning.training.stages import Stages, find_device


@dataclass(frozen=True)
class Prepared:
    """Input that has passed every check that can be made before training."""

    config: Config
    settings: Settings
    source: Source
    study: Study
    notes: list[str]
    discovery: anchored.Result | None
    as_read: dict[str, pd.DataFrame]  # the tables before the zeros of dropout were blanked
    held_out: dict[str, pd.DataFrame]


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
    settings = Settings.of(config)
    config, private = config | {"seed": settings.seed}, settings.privacy.epsilon is not None
    if settings.deployment.kit is not None:
        raise ConfigError("deployment.kit names a real consortium. Start a study on it with fedcm-launch.")
    if settings.federation.engine == "flare":
        require_flare()
    folders = [
        Path(str(each)).expanduser().resolve() for each in (config["output_dir"], config["dataset"]["path"]) if each
    ]
    if len(folders) > len(set(folders)):
        raise ConfigError("output_dir is dataset.path, where the run's files would be read as sites. Choose another.")
    if private and frames is None:
        config["dataset"] = config["dataset"] | {"types": known_types(config)}
    graph = checked_graph(config, settings)
    find_device(settings.trainer)
    source, types = read_source(config, graph, frames), config["dataset"].get("types")
    as_read, held_out = holdout.split(source.tables, config["holdout"], settings)
    found = graph or discover(config, as_read)
    tables, held_out = (each if graph else without_dropped_cells(config, each) for each in (as_read, held_out))
    summaries = {
        site: private_summary(table, types, settings.privacy) if private else summarise(table, types)
        for site, table in tables.items()
    }
    study, notes = settle(config, settings, found, summaries, say)
    check_query(config, study)
    if held_out:
        holdout.require_likelihood(study)
    notes += gaps_note(study, tables) if private else []
    discovery = found if isinstance(found, anchored.Result) else None
    return Prepared(config, settings, replace(source, tables=tables), study, notes, discovery, as_read, held_out)


def train(
    prepared: Prepared, say: Say = lambda text: None, take_scores: Callable[[truth.Scores], None] = lambda scores: None
) -> tuple[Run, Effect | None]:
    """Train, write the run folder if the config names one, and answer the config's query if it has one."""

    def work(stages: Stages) -> tuple[Trained, list[str]]:
        if prepared.settings.federation.engine == "simulation":
            return simulate(prepared.study, prepared.source.tables, prepared.settings, stages), prepared.notes
        from fedcm_lightning.deployment.rehearsal import rehearse

        return rehearse(prepared.config, prepared.as_read, stages, say)

    def score(trained: Trained, effect: Effect | None) -> truth.Scores:
        take_scores(scores := _scores(prepared, trained, effect))
        return scores

    return record(prepared.config, prepared.settings, _fingerprint(prepared), work, say, score)


def _scores(prepared: Prepared, trained: Trained, effect: Effect | None) -> truth.Scores:
    """On the held-out rows if there are any, and against the truth if it is known."""
    source = prepared.source
    scores = {holdout.LOSS: holdout.held_out_loss(trained, prepared.held_out)} if prepared.held_out else {}
    if effect and (value := truth.true_effect(source.truth, query_of(prepared.config))) is not None:
        scores |= truth.effect_scores(effect, value)
    if source.truth and (model := truth.discrete_model(prepared.config, prepared.study)):
        scores |= truth.table_scores(trained, model, source.tables)
    return scores


def _fingerprint(prepared: Prepared) -> Mapping[str, str]:
    """What a resumed run must have in common with its first part. A private study differs each time, by its noise."""
    study = prepared.study.to_dict() if prepared.settings.privacy.epsilon is None else None
    tables, images = prepared.as_read.values(), prepared.study.schema.images
    cells = (cell for table in tables for name in images if name in table for cell in table[name])
    files = [zlib.crc32(Path(cell).read_bytes()) for cell in cells if isinstance(cell, str)]
    return {
        "settings": digest(prepared.settings.model_dump(exclude={"trainer", "deployment"})),
        "graph": digest(prepared.study.partial.to_text()),
        "data": digest([study, [int(pd.util.hash_pandas_object(each).sum()) for each in tables], files]),
    }

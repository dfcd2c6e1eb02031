"""From a config to a simulated study and its run. The command line and `fedcm.fit` both come through here."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.settings import Config, Settings
from fedcm_lightning.config.threads import one_thread
from fedcm_lightning.data.sources import Frames, Source, configured_graph, known_types, read_source
from fedcm_lightning.deployment import require_flare
from fedcm_lightning.diagnostics.fit import diagnose
from fedcm_lightning.diagnostics.subsample import examined
from fedcm_lightning.errors import SMALLEST_COUNT, ConfigError, DataError, FedcmWarning, PolicyError
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding, abridged
from fedcm_lightning.graph import PartialGraph, as_partial_graph
from fedcm_lightning.planning import checked_graph
from fedcm_lightning.run.loggers import require_usable
from fedcm_lightning.run.recording import digest, record
from fedcm_lightning.run.run import Run
from fedcm_lightning.study import Study
from fedcm_lightning.sweeps import truth
from fedcm_lightning.tables.cleaning import reading_notes
from fedcm_lightning.tables.discovery import comments_of
from fedcm_lightning.training.stages import Stages, find_device
from fedcm_lightning.training.trained import Trained

MOST_CHECKED_ALONE = 16  # sites of a private study


@dataclass(frozen=True)
class Prepared:
    """Input that has passed every check that can be made before training."""

    config: Config
    settings: Settings
    source: Source
    sites: Sites
    study: Study


def fit(
    data: Frames | str | Path,
    graph: object,
    share: str | Sequence[str] | None = None,
    seed: int | None = None,
    overrides: Sequence[str] = (),
) -> Run:
    """Train a federated deep causal model.

    Args:
        data: A DataFrame for each site, by name or in a list; one DataFrame; or the path of a folder or table.
        graph: Edge text, dagitty, DOT or GML; the path of such a file; a graph object; or "discovered".
        share: The variables whose mechanisms the sites share: a list, "all" (the default) or [].
        seed: The same seed gives the same run on a CPU.
        overrides: Settings as on the command line, such as `["objective=wgan", "dataset.sites=5"]`.

    Returns:
        The trained run, which answers questions.
    """
    discovered = isinstance(graph, str) and graph == "discovered"
    stated = None if discovered else as_partial_graph(graph)
    overrides = [overrides] if isinstance(overrides, str) else overrides
    config = compose_config(["dataset=csv", *["graph=discovered"] * discovered, *overrides])
    if stated is not None:
        config["graph"] = {"edges": stated.to_text() + comments_of(graph), "path": None}
    if share is not None:
        config["federation"]["share"] = share if isinstance(share, str) else list(share)
    if seed is not None:
        config["seed"] = seed
    if isinstance(data, str | Path):
        config["dataset"]["path"] = str(data)
    run, _, _ = train(prepared := prepare(config, None if isinstance(data, str | Path) else data))
    said = reading_notes(prepared.source.tables)
    for note in abridged(note for note in run.warnings if note not in said):
        warnings.warn(note, FedcmWarning, stacklevel=2)
    return run


@one_thread()
def prepare(config: Config, frames: Frames | None = None) -> Prepared:
    settings = Settings.of(config)
    if settings.deployment.kit is not None:
        raise ConfigError("deployment.kit names a real consortium. Start a study on it with fedcm-launch.")
    if settings.federation.engine == "flare":
        require_flare()
    folders = [Path(each).expanduser().resolve() for each in (settings.output_dir, settings.dataset.path) if each]
    if len(folders) > len(set(folders)):
        raise ConfigError("output_dir is dataset.path, where the run's files would be read as sites. Choose another.")
    config = config | {"seed": settings.seed}
    if settings.private and frames is None:
        config["dataset"] = config["dataset"] | {"types": known_types(settings, configured_graph(settings))}
        settings = Settings.of(config)
    graph = checked_graph(settings)
    find_device(settings.trainer)
    require_usable(settings)
    source = _read(settings, graph, frames)
    try:
        sites = Sites(source.tables, settings)
    except PolicyError as error:
        raise DataError(f"The study can't be simulated: {error}. {SMALLEST_COUNT}") from error
    if settings.holdout and not any(map(len, sites.held_out.values())):
        raise ConfigError(
            f"holdout={settings.holdout} keeps no row of any site, since people are held out "
            f"{sites.gate.smallest_count} at a time. Raise it."
        )
    study = Study(Batched(sites), settings, graph)
    study.agree()
    return Prepared(config, settings, source, sites, study)


def _read(settings: Settings, graph: PartialGraph | None, frames: Frames | None) -> Source:
    """Sites whose tables are alike would each give the same warnings."""
    notes = list[Finding]()
    try:
        with warnings.catch_warnings(record=True, action="always", category=FedcmWarning) as caught:
            notes = reading_notes((source := read_source(settings, graph, frames)).tables)
    finally:
        for each in (each for each in caught if str(each.message) not in notes):
            warnings.warn(each.message, stacklevel=2)
    for note in abridged(notes):
        warnings.warn(note, FedcmWarning, stacklevel=2)
    return source


def train(prepared: Prepared) -> tuple[Run, Effect | None, truth.Scores]:
    """Train, write the run folder if the config names one, and answer the config's query if it has one."""
    study, settings, scores = prepared.study, prepared.settings, prepared.study.scores
    read = reading_notes(prepared.source.tables)

    def work(stages: Stages) -> tuple[Trained, list[Finding]]:
        if settings.federation.engine == "flare":
            from fedcm_lightning.deployment.rehearsal import rehearse

            trained, notes, rehearsed = rehearse(settings, prepared.source.as_read, stages)
            scores.update(rehearsed.scores)
            study.effect = rehearsed.effect
            return trained, [*read, *notes]
        study.run(stages)
        trained = prepared.sites.trained
        # No budget covers the checks, so each site of a private study runs them for itself.
        alone = examined(Batched.of(trained)).sites[:MOST_CHECKED_ALONE] if settings.private else ()
        own = (note for site in alone for note in diagnose(Batched.of(trained.site(site))))
        return trained, [*read, *study.notes, *prepared.sites.notes, *own]

    def score(trained: Trained, effect: Effect | None) -> truth.Scores:
        scores.update(truth.scores(trained, prepared.source, prepared.sites.tables, effect))
        return scores

    return *record(prepared.config, settings, _fingerprint(prepared), work, score, lambda: study.effect), scores


def _fingerprint(prepared: Prepared) -> Mapping[str, str]:
    """What a resumed run must have in common with its first part. A private study differs each time, by its noise."""
    agreement, tables = prepared.sites.agreement, prepared.source.tables.values()
    agreed = None if prepared.settings.private else agreement.to_dict()
    cells = (cell for table in tables for name in agreement.schema.images if name in table for cell in table[name])
    files = [zlib.crc32(Path(cell).read_bytes()) for cell in cells if isinstance(cell, str)]
    return {
        "settings": digest(prepared.settings.model_dump(include=Settings.TRAINING)),
        "graph": digest(agreement.partial.to_text()),
        "data": digest([agreed, [int(pd.util.hash_pandas_object(each).sum()) for each in tables], files]),
    }

"""From a config to a simulated study whose sites have agreed. Every check that needs no training is made here."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedcm_lightning.api.loading import load
from fedcm_lightning.config.composing import compose_config, name_for_wandb
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.config.threads import one_thread
from fedcm_lightning.data.sources import Frames, Source, configured_graph, known_types, read_source
from fedcm_lightning.deployment import require_flare
from fedcm_lightning.errors import SMALLEST_COUNT, ConfigError, DataError, FedcmWarning, PolicyError
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.decisions import Agreed
from fedcm_lightning.federation.distributed import Distributed
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding, abridged
from fedcm_lightning.graph import PartialGraph, as_partial_graph
from fedcm_lightning.planning import checked_graph
from fedcm_lightning.run.loggers import require_usable
from fedcm_lightning.storage.checksums import digest
from fedcm_lightning.study import Study
from fedcm_lightning.tables.cleaning import reading_notes
from fedcm_lightning.tables.discovery import comments_of
from fedcm_lightning.training.ranks import Ranks
from fedcm_lightning.training.stages import find_device
from fedcm_lightning.training.trained import Trained


@dataclass(frozen=True)
class Prepared:
    """Input that has passed every check that can be made before training."""

    config: Config
    settings: Settings
    source: Source
    sites: Sites
    study: Study
    earlier: Trained | None = None  # what `start_from` names

    def afresh(self, settings: Settings, ranks: Ranks) -> "Prepared":
        """With untrained networks for this process's sites. A private agreement is noisy, so all take the first's."""
        agreed, notes = ranks.first((Agreed.on(self.sites.agreement), [each.to_dict() for each in self.study.notes]))
        sites = Sites({site: self.source.tables[site] for site in ranks.dealt(self.sites.names)}, settings)
        study = Study(
            Distributed(sites, self.sites, ranks) if ranks.size > 1 else Batched(sites), settings, self.study.graph
        )
        study.federation.announce(agreed)
        study.notes, sites.notes = [*map(Finding.from_dict, notes)], self.sites.notes
        return replace(self, settings=settings, sites=sites, study=study)

    def start_from(self, earlier: Trained) -> None:
        """The weights of an `earlier` run of the same study take the place of untrained ones."""
        now, then = (
            {
                "graph": agreement.partial,
                "columns, sites or shared mechanisms": digest(agreement.to_dict()),
                "model or folds": (settings.model, settings.intervals),
            }
            for agreement, settings in ((self.sites.agreement, self.settings), (earlier.agreement, earlier.settings))
        )
        if self.settings.private or earlier.settings.private:
            raise ConfigError("A private run can't go on training, since its budget is spent.")
        for name in (each for each in now if now[each] != then[each]):
            raise ConfigError(f"Training can go on only in the same study, and the earlier run differs in its {name}.")
        if earlier.sites != tuple(earlier.agreement.sites):
            raise ConfigError("Training can go on only from a run that holds all the sites' models.")
        self.sites.start_from(earlier)
        self.study.keeps_kinds = True


def config_for(
    data: Frames | str | Path,
    graph: object,
    share: str | Sequence[str] | None,
    seed: int | None,
    overrides: Sequence[str],
) -> tuple[Config, Frames | None]:
    """From the arguments of `fit` to those of `prepare`."""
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
    name_for_wandb(config, overrides)
    return config, None if isinstance(data, str | Path) else data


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
    earlier = _earlier(settings)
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
    return Prepared(config, settings, source, sites, study, earlier)


def _earlier(settings: Settings) -> Trained | None:
    if settings.start_from is None:
        return None
    run = load(settings.start_from, [*filter(None, settings.classes)])
    if settings.federation.engine == "flare" or not hasattr(run, "_trained"):
        raise ConfigError("start_from is for simulations. Across machines, each site keeps its own model.")
    return run._trained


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

"""From a config to a simulated study and its run. The command line and `fedcm.fit` both come through here."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from fedcm_lightning.api.data import SitesDataModule
from fedcm_lightning.api.module import FederatedDCM
from fedcm_lightning.api.preparing import Prepared, config_for, prepare
from fedcm_lightning.api.processes import Processes
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.config.threads import one_thread
from fedcm_lightning.config.trainer import Hardware
from fedcm_lightning.data.sources import Frames
from fedcm_lightning.errors import FedcmWarning
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.findings import Finding, abridged
from fedcm_lightning.run.recording import record, stages_for
from fedcm_lightning.run.run import Run
from fedcm_lightning.storage.checksums import digest
from fedcm_lightning.sweeps import truth
from fedcm_lightning.tables.cleaning import reading_notes
from fedcm_lightning.training.stages import Stages
from fedcm_lightning.training.trained import Trained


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
    run, _, _ = train(prepared := prepare(*config_for(data, graph, share, seed, overrides)))
    said = reading_notes(prepared.source.tables)
    for note in abridged(note for note in run.warnings if note not in said):
        warnings.warn(note, FedcmWarning, stacklevel=2)
    return run


def train(prepared: Prepared) -> tuple[Run, Effect | None, truth.Scores]:
    """Train, write the run folder if the config names one, and answer the config's query if it has one.

    Of several processes, only the first writes, logs and answers.
    """
    settings, scores, effect = prepared.settings, truth.Scores(), list[Effect | None]([None])
    processes = Processes(settings, len(prepared.sites.names))

    def work(stages: Stages) -> tuple[Trained, list[Finding]]:
        if settings.federation.engine == "flare":
            from fedcm_lightning.deployment.rehearsal import rehearse

            trained, notes, study = rehearse(settings, prepared.source.as_read, stages)
            notes = [*reading_notes(prepared.source.tables), *notes]
        else:
            processes.launch(stages)
            run = (model := FederatedDCM(SitesDataModule.of(prepared))).fit_all(stages)
            trained, notes, study = run._trained, run.warnings, model.study
        scores.update(study.scores)
        effect[0] = study.effect
        return trained, notes

    def score(trained: Trained, effect: Effect | None) -> truth.Scores:
        scores.update(truth.scores(trained, prepared.source, prepared.sites.tables, effect))
        return scores

    if processes.ranks.rank:
        with one_thread():
            trained, notes = work(stages_for(settings, (), None))
        return Run(trained, prepared.config, notes), None, scores
    fingerprint = _fingerprint(prepared, processes.ranks.size)
    return *record(prepared.config, settings, fingerprint, work, score, lambda: effect[0]), scores


def _fingerprint(prepared: Prepared, processes: int) -> Mapping[str, str]:
    """What a resumed run must have in common with its first part. A private study differs each time, by its noise."""
    agreement, tables = prepared.sites.agreement, prepared.source.tables.values()
    agreed = None if prepared.settings.private else agreement.to_dict()
    cells = (cell for table in tables for name in agreement.schema.images if name in table for cell in table[name])
    files = [zlib.crc32(Path(cell).read_bytes()) for cell in cells if isinstance(cell, str)]
    settings = prepared.settings
    more = settings.trainer.model_dump(include={*Hardware.STEPPING, "fast_dev_run"}, exclude_none=True)
    more |= {"processes": processes} if processes > 1 else {}
    more |= {"start_from": settings.start_from} if settings.start_from else {}
    return {
        "settings": digest(settings.model_dump(include=Settings.TRAINING) | more),
        "graph": digest(agreement.partial.to_text()),
        "data": digest([agreed, [int(pd.util.hash_pandas_object(each).sum()) for each in tables], files]),
    }

"""Running one study from the coordinator's machine."""

import json
import logging
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import pandas as pd
import yaml

from fedcm_lightning import planning
from fedcm_lightning.config.composing import CONF
from fedcm_lightning.config.logs import captured
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.config.threads import one_thread
from fedcm_lightning.config.trainer import Hardware
from fedcm_lightning.data.sources import table_settings
from fedcm_lightning.deployment import checkpoint
from fedcm_lightning.deployment.launched import NO_ANSWERS, Connect, LaunchedRun, over_flare
from fedcm_lightning.deployment.policy import READING
from fedcm_lightning.deployment.remote import Remote
from fedcm_lightning.deployment.secure_remote import remote_for
from fedcm_lightning.errors import ConfigError, RunFolderError
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.privacy.encryption import require_tenseal
from fedcm_lightning.privacy.secure import require_all_sites
from fedcm_lightning.run.loggers import WANDB_ID, open_loggers, require_usable, wants
from fedcm_lightning.run.recording import answer, report, stages_for
from fedcm_lightning.storage import answers, checksums
from fedcm_lightning.storage.checksums import read_if_whole
from fedcm_lightning.storage.folder import RESULT
from fedcm_lightning.storage.format import FORMAT, graph_text, listed, read_json, write_json
from fedcm_lightning.study import Study
from fedcm_lightning.tables import TableSettings
from fedcm_lightning.training import checkpoints
from fedcm_lightning.training.stages import Stages

log = logging.getLogger(__name__)

CHECKPOINTS, EFFECT, REPORT = "checkpoints", "effect.json", "report.html"
_DEFAULTS = yaml.safe_load((CONF / "train.yaml").read_text(encoding="utf-8"))
_RECORD = ("config.yaml", "graph.txt", "schema.json", "history.json")
_OURS = (checkpoint.NAME, RESULT, CHECKPOINTS, EFFECT, "metrics.csv", "hparams.yaml", *_RECORD, REPORT)


@one_thread()
def launch(config: Config, connect: Connect = over_flare) -> tuple[list[Finding], Effect | None]:
    """Run the study, or resume the one in `output_dir`, and give its warnings and its answer."""
    settings, folder = Settings.of(config), Path(config["output_dir"])
    _refuse_reading_settings(settings)
    require_usable(settings)
    if settings.privacy.secure_aggregation:
        require_tenseal()
        require_all_sites(settings)
    for key in settings.trainer.stated.keys() & {*Hardware.STEPPING, "devices", "num_nodes", "strategy"}:
        raise ConfigError(
            f"trainer.{key} isn't for a launch: each site steps on its own machine, as fedcm-site is told."
        )
    if settings.start_from:
        raise ConfigError("start_from is for simulations. Across machines, each site keeps its own model.")
    if wants(settings, "artifact"):
        raise ConfigError("logger.artifact is for fedcm-train. Here, each site keeps its own model.")
    graph = planning.checked_graph(settings)
    answers.require_room(folder, answers.tables_for(settings.query.arguments), RESULT)
    with connect(settings) as roster:
        _prepare_folder(folder, settings.overwrite)
        remote = remote_for(settings)(settings, graph, roster, folder)
        name = remote.checkpoint.name
        log.info("Study %s. If it is cut short, repeat the command with output_dir=%s to resume it.", name, folder)
        study = agreed_study(remote, graph)
        if settings.check_only:
            return [], None
        with open_loggers(settings, config, folder, work=folder / CHECKPOINTS) as loggers:
            stages = stages_for(settings, loggers, folder / CHECKPOINTS)
            notes = run_study(study, remote, stages)
            _write_record(folder, config, study, remote, stages, notes)
            log.info(
                "%s finished: each has runs/%s in its kit. The record is in %s", ", ".join(remote.sites), name, folder
            )
            for logger in loggers:
                logger.log_metrics(study.scores | {"warnings": len(notes)}, step=len(stages.history))
            run, effect = LaunchedRun(folder, lambda settings: nullcontext(roster), launching=True), None
            if settings.private:
                effect = study.effect
                notes += [NO_ANSWERS] * (remote.agreement.answers and not effect)
            elif settings.question and not remote.consenting("answers").sites:
                notes = [*notes, NO_ANSWERS]
            else:
                effect = answer(run, settings, RESULT)
            if effect:
                _write_effect(folder, effect)
            report(run, settings, effect, loggers)
    return notes, effect


def agreed_study(remote: Remote, graph: PartialGraph | None) -> Study:
    settings = remote.settings
    if graph and settings.private:  # a mistake should show before the sites' budgets are charged
        empty = dict.fromkeys(remote.sites, pd.DataFrame(columns=list(graph.all_columns)))
        with captured(planning.__name__):
            Study(Batched(Sites(empty, settings)), settings, graph).agree()
    remote.offer()
    (study := Study(remote, settings, graph)).agree()
    return study


def run_study(study: Study, remote: Remote, stages: Stages) -> list[Finding]:
    """A checkpoint follows every round, since a round costs the sites' time."""
    assert stages.checkpoints is not None
    stages.checkpoints.mkdir(exist_ok=True)
    stages.hardware = stages.hardware.model_copy(update={"checkpoint_seconds": 0})
    study.run(stages)
    remote.close(notes := [*study.notes, *remote.checkpoint.warnings])
    assert remote.finished is not None
    return notes + [
        Finding(
            "unconfirmed",
            f'Site "{site}" has not confirmed its run folder ({reason}). Repeat the command to hand it the proxies '
            "again.",
            sites=[site],
        )
        for site, reason in remote.finished.missing.items()
    ]


def _write_record(
    folder: Path, config: Config, study: Study, remote: Remote, stages: Stages, notes: list[Finding]
) -> None:
    if read_if_whole(folder / RESULT).get("study") != remote.checkpoint.name:  # the study that this one replaces
        answers.remove(folder, RESULT)
        for name in (EFFECT, REPORT):
            (folder / name).unlink(missing_ok=True)
    kept = answers.own(folder, RESULT)
    kit = remote.settings.deployment.kit
    config = config | remote.settings.model_dump(include={"federation", "intervals"})
    config["deployment"] = config["deployment"] | {"kit": kit and str(Path(kit).expanduser().resolve())}
    (folder / "config.yaml").write_text(yaml.safe_dump(config, allow_unicode=True), encoding="utf-8")
    (folder / "graph.txt").write_text(graph_text(remote.agreement, remote.settings), encoding="utf-8")
    write_json(folder / "schema.json", remote.agreement.to_dict())
    write_json(folder / "history.json", stages.history)
    rounds = [*remote.checkpoint.participation.values()]
    result = {"format": FORMAT, "study": remote.checkpoint.name, "finished": remote.sites, "scores": study.scores}
    result |= listed(notes) | {answers.KEY: kept}
    result |= checksums.of_files(folder, _RECORD)
    checksums.write_manifest(folder, result | {"task": remote.task, "rounds": rounds}, RESULT)


def _write_effect(folder: Path, effect: Effect) -> None:
    """The answer to an earlier question moves aside."""
    if (path := folder / EFFECT).exists() and read_json(path) != json.loads(json.dumps(effect.to_dict())):
        aside = next(each for number in count(1) if not (each := folder / f"effect_{number}.json").exists())
        answers.add(aside, path.rename, RESULT)
    write_json(path, effect.to_dict())


def _refuse_reading_settings(settings: Settings) -> None:
    dataset, unset = table_settings(settings.dataset), TableSettings()
    if dataset.name != unset.name:
        raise ConfigError(f"A launched study reads each site's own table, so it takes no dataset={dataset.name}.")
    for key in (*READING, "site_column", "sites", "per_site"):
        if getattr(dataset, key) != getattr(unset, key):
            raise ConfigError(f"dataset.{key} is each site's own choice. It goes in that site's policy.yaml.")
    if settings.privacy.smallest_count != _DEFAULTS["privacy"]["smallest_count"]:
        raise ConfigError("privacy.smallest_count is for simulations. Each site sets its own, in its policy.yaml.")


def _prepare_folder(folder: Path, overwrite: bool) -> None:
    """An earlier study's record stays until the new one is written."""
    taken, saved = [name for name in _OURS if (folder / name).exists()], checkpoints.versions(folder / checkpoint.NAME)
    if taken and not (overwrite or "study" in read_if_whole(folder / RESULT) or any(each.exists() for each in saved)):
        raise RunFolderError(
            f"A study would overwrite {folder / taken[0]}. Choose another output_dir, or set overwrite=true."
        )
    folder.mkdir(parents=True, exist_ok=True)
    if overwrite:
        for each in (*(folder / CHECKPOINTS).glob("*.ckpt"), folder / CHECKPOINTS / WANDB_ID, *reversed(saved)):
            each.unlink(missing_ok=True)

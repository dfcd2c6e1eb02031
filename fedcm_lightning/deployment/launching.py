"""Running one study from the coordinator's machine."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import yaml
from tqdm.auto import tqdm

from fedcm_lightning.data import TableSettings
from fedcm_lightning.deployment.coordinator import Coordinator
from fedcm_lightning.deployment.flare.line import FlareLine
from fedcm_lightning.deployment.kits import Kit
from fedcm_lightning.deployment.policy import READING
from fedcm_lightning.deployment.roll import Answers, Roll
from fedcm_lightning.errors import ConfigError, DeploymentError, RunFolderError
from fedcm_lightning.settings import Config, Settings
from fedcm_lightning.training.agreement import Say
from fedcm_lightning.training.loggers import open_loggers, wants_artifact
from fedcm_lightning.training.stages import Record, Stages

CHECKPOINT = "coordinator.pt"
_RESULT = "result.json"


def launch(config: Config, say: Say) -> list[str]:
    """Run the study, or resume the one in `output_dir`, and give its warnings."""
    settings, folder = Settings.of(config), Path(config["output_dir"])
    _refuse_reading_settings(config)
    if config["holdout"] or wants_artifact(config):
        raise ConfigError("holdout and logger.artifact are for fedcm-train. Here, each site keeps its own model.")
    if settings.deployment.kit is None:
        raise ConfigError("Set deployment.kit to the coordinator's kit, the folder that fedcm-coordinator runs on.")
    kit = Kit.open(settings.deployment.kit, coordinates=True)
    with kit.used_by("fedcm-launch"), flare_roll(kit, settings, say) as roll:
        _make_room(folder, config["overwrite"])
        coordinator = Coordinator(config, roll, folder / CHECKPOINT, say)
        if not kit.reaches_coordinator():
            raise DeploymentError(f"Nothing answers at {kit.host}:{kit.port}. Start fedcm-coordinator kit={kit.folder}")
        name = coordinator.progress.name
        say(f"Study {name}. If it is cut short, repeat the command with output_dir={folder} to resume it.")
        coordinator.agree()
        if config["check_only"]:
            return []
        with open_loggers(config, folder) as loggers:
            train(coordinator, Stages(settings.trainer, settings.seed, loggers))
        say("The proxies are fitted. Each site now trains its causal model.")
        answers = coordinator.finish()
    notes = _write_record(folder, config, coordinator, answers)
    say(f"{', '.join(answers.accepted)} finished: each has runs/{name} in its kit. The record is in {folder}")
    return notes


def train(coordinator: Coordinator, stages: Stages) -> None:
    """The coordinator's rounds, into the log and onto a progress bar."""
    with tqdm(unit=" rounds", leave=False, disable=None if stages.hardware.progress_bar else True) as bar:

        def log(record: Record) -> None:
            stages.log(record)
            bar.set_description(record["stage"], refresh=False)
            bar.update()

        coordinator.train(log)


@contextmanager
def flare_roll(kit: Kit, settings: Settings, say: Say) -> Iterator[Roll]:
    with ExitStack() as stack:
        lines = {site: stack.enter_context(closing(FlareLine(kit.admin, name))) for site, name in kit.sites.items()}
        yield stack.enter_context(closing(Roll(lines, settings.deployment, say)))


def _write_record(folder: Path, config: Config, coordinator: Coordinator, finished: Answers[None]) -> list[str]:
    progress = coordinator.progress
    notes = progress.warnings + [
        f'Site "{site}" has not confirmed its run folder ({reason}). Repeat the command to hand it the proxies again.'
        for site, reason in finished.missing.items()
    ]
    result = {
        "study": progress.name,
        "finished": [*finished.accepted],
        "warnings": notes,
        "rounds": progress.attendance,
    }
    (folder / _RESULT).write_text(json.dumps(result, indent=1, ensure_ascii=False), encoding="utf-8")
    (folder / "config.yaml").write_text(yaml.safe_dump(config, allow_unicode=True), encoding="utf-8")
    (folder / "graph.txt").write_text(coordinator.study.partial.to_text(), encoding="utf-8")
    return notes


def _refuse_reading_settings(config: Config) -> None:
    dataset, unset = config["dataset"], TableSettings()
    if dataset["name"] != unset.name:
        raise ConfigError(f"A launched study reads each site's own table, so it takes no dataset={dataset['name']}.")
    for key in (*READING, "site_column", "sites", "per_site"):
        if dataset[key] != getattr(unset, key):
            raise ConfigError(f"dataset.{key} is each site's own choice. It goes in that site's policy.yaml.")


def _make_room(folder: Path, overwrite: bool) -> None:
    ours = [folder / name for name in (CHECKPOINT, _RESULT, "metrics.csv", "graph.txt", "config.yaml")]
    if (taken := [each for each in ours if each.exists()]) and not (ours[0] in taken or ours[1] in taken or overwrite):
        raise RunFolderError(f"A study would overwrite {taken[0]}. Choose another output_dir, or set overwrite=true.")
    folder.mkdir(parents=True, exist_ok=True)
    if overwrite:
        for each in ours[:2]:
            each.unlink(missing_ok=True)

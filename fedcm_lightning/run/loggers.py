"""The loggers and the callbacks that a config names."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning import Callback
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

from fedcm_lightning.config.classes import resolve
from fedcm_lightning.config.section import Config, Section
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import ConfigError, closest
from fedcm_lightning.storage.folder import MANIFEST
from fedcm_lightning.storage.format import FORMAT, installed_version
from fedcm_lightning.training.callbacks import metric_names, require_supported

# An allow-list: a file that a later format adds stays at home until it is named here.
MODEL_FILES = (
    MANIFEST,
    "config.yaml",
    "graph.txt",
    "schema.json",
    "model.json",
    "history.json",
    "sites/*/model.safetensors",
)
WANDB_ID = "wandb_id.txt"  # beside the checkpoints, so that a resumed run goes on in its W&B run


class _Wandb(Section):
    name: str
    project: str | None
    entity: str | None = None
    group: str | None = None
    run_name: str | None = None
    tags: list[str] | None = None
    offline: bool = False
    artifact: bool = False
    real_images: bool = False
    settings: Config | None = None


def require_usable(settings: Settings) -> None:
    """Refuse a logger or a callback that would do nothing, before any training."""
    own, targets = _split(settings.logger)
    known = _Wandb.model_fields if own.get("name") == "wandb" else {"name"}
    if own.get("name", "csv") not in ("csv", "wandb"):
        raise ConfigError(f'There is no logger "{own["name"]}". Choose csv, wandb or tensorboard, or give a _target_.')
    for key in own.keys() - known:
        raise ConfigError(f'Nothing reads the setting "logger.{key}"{closest(key, known)}. Remove it.')
    if own.get("name") == "wandb" and "project" not in own:
        raise ConfigError('The config has no "logger.project", which W&B needs. Add it.')
    for key, each in targets.items():
        resolve(key, each["_target_"], Logger)
    for callback in user_callbacks(settings):
        monitor = getattr(callback, "monitor", None)
        if isinstance(callback, Checkpoint) and settings.trainer.enable_checkpointing is False:
            raise ConfigError(f"trainer.enable_checkpointing=false leaves {type(callback).__name__} nothing to do.")
        if monitor and monitor not in (names := metric_names(monitor.partition("/")[0], validates=True)):
            raise ConfigError(
                f'No stage logs "{monitor}", which {type(callback).__name__} monitors. Use {" or ".join(names[:2])}.'
            )


def user_callbacks(settings: Settings) -> list[Callback]:
    return [
        _instantiate(f"callbacks.{name}", each, Callback) for name, each in (settings.callbacks or {}).items() if each
    ]


@contextmanager
def open_loggers(
    settings: Settings, config: Config, folder: Path | None, aside: Path | None = None, work: Path | None = None
) -> Iterator[list[Logger]]:
    """`metrics.csv` in the run folder or `aside`, and the loggers that the settings name, told the `config`.

    `work` is the folder of the checkpoints.
    """
    loggers: list[Logger] = []
    if folder is not None:
        ((aside or folder) / "metrics.csv").unlink(missing_ok=True)  # a resumed run logs its finished rounds again
        table = CSVLogger(aside or folder, name="", version="", flush_logs_every_n_steps=20)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the folder holds other files
            _ = table.experiment
        loggers.append(table)
    with _finalised(loggers), open_trackers(settings, config, folder, work) as trackers:
        yield [*loggers, *trackers]


@contextmanager
def open_trackers(
    settings: Settings, config: Config, folder: Path | None, work: Path | None = None
) -> Iterator[list[Logger]]:
    """The loggers that the settings name, told the `config`."""
    (own, targets), loggers = _split(settings.logger), list[Logger]()
    for key, each in targets.items():
        takes_folder = "save_dir" in inspect.signature(resolve(key, each["_target_"], Logger)).parameters
        home = {"save_dir": str(folder or ".")} if takes_folder and each.get("save_dir") is None else {}
        loggers.append(logger := _instantiate(key, each | home, Logger))
        logger.log_hyperparams(config)
    if own.get("name") == "wandb":
        loggers.append(_start_wandb(_Wandb(**own), config, folder, work))
    with _finalised(loggers):
        yield loggers


@contextmanager
def _finalised(loggers: Sequence[Logger]) -> Iterator[None]:
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        for logger in loggers:
            logger.finalize("failed" if exit_code else "success")
            if isinstance(logger, WandbLogger):
                logger.experiment.finish(exit_code=exit_code)  # or a sweep's next job would write into this run


def _split(stated: Config) -> tuple[Config, dict[str, Config]]:
    """The keys of our own loggers, and the Lightning loggers: the group itself, or its entries by name."""
    if "_target_" in stated:
        return {}, {"logger": {key: each for key, each in stated.items() if (key, each) != ("name", "csv")}}
    named = {key: each for key, each in stated.items() if isinstance(each, dict) and "_target_" in each}
    own = {key: each for key, each in stated.items() if key not in named}
    return own, {f"logger.{key}": each for key, each in named.items()}


def _instantiate(key: str, stated: Config, base: type) -> Any:
    if "_target_" not in stated:
        raise ConfigError(f'The config has no "{key}._target_". Add it.')
    require_supported(resolve(key, stated["_target_"], base))
    try:
        return instantiate(stated | {"_target_": stated["_target_"].replace(":", ".")}, _convert_="all")
    except InstantiationException as error:
        raise ConfigError(f"{key} can't use {stated['_target_']}: {error.__cause__ or error}") from error


def wants(settings: Settings, option: str) -> bool:
    """One of W&B's: "artifact" or "real_images"."""
    return settings.logger.get(option) is True


def upload_model(folder: Path, loggers: Sequence[Logger], metadata: Config) -> None:
    """The run folder without any site's rows, pictures or report, as a W&B artifact."""
    import wandb  # slow to import

    for run in (logger.experiment for logger in loggers if isinstance(logger, WandbLogger)):
        artifact = wandb.Artifact(
            f"model-{run.id}", type="model", metadata=metadata | {"format": FORMAT, "version": installed_version()}
        )
        for path in (path for pattern in MODEL_FILES for path in sorted(folder.glob(pattern))):
            artifact.add_file(str(path), path.relative_to(folder).as_posix())
        run.log_artifact(artifact)


def _start_wandb(options: _Wandb, config: Config, folder: Path | None, work: Path | None) -> WandbLogger:
    import wandb  # slow to import

    earlier = (work / WANDB_ID).read_text(encoding="utf-8") if work and (work / WANDB_ID).exists() else None
    try:
        run = wandb.init(
            project=options.project,
            entity=options.entity,
            group=options.group,
            name=options.run_name,
            tags=options.tags or None,
            id=earlier,
            resume="allow" if earlier else None,
            mode="offline" if options.offline else None,
            dir=folder and folder.resolve(),  # W&B's service can be a parent process's, in another directory
            config=config,
            reinit="create_new",
            settings={"console": "off", **(options.settings or {})},  # an error on the console can quote a cell
        )
    except wandb.Error as error:
        raise ConfigError(f"W&B can't start: {error} Run `wandb login`, or set logger.offline=true.") from error
    if work:
        work.mkdir(exist_ok=True)
        (work / WANDB_ID).write_text(run.id, encoding="utf-8")
    run.define_metric("*", step_metric="trainer/global_step")  # Lightning's logger does so only for a run of its own
    return WandbLogger(experiment=run)

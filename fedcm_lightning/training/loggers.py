"""Where a run's metrics go."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.settings import Config
from fedcm_lightning.training.folder import MANIFEST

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


@contextmanager
def open_loggers(config: Config, folder: Path | None) -> Iterator[list[Logger]]:
    """`metrics.csv` if there is a run folder, and a W&B run if the config asks for one."""
    loggers: list[Logger] = []
    if folder is not None:
        (folder / "metrics.csv").unlink(missing_ok=True)  # a resumed run logs its finished rounds again
        table = CSVLogger(folder, name="", version="", flush_logs_every_n_steps=20)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the folder holds other files
            _ = table.experiment
        loggers.append(table)
    tracker = _start_wandb(config, folder) if config["logger"]["name"] == "wandb" else None
    exit_code = 1
    try:
        yield [*loggers, tracker] if tracker else loggers
        exit_code = 0
    finally:
        for logger in loggers:
            logger.save()
        if tracker:
            tracker.experiment.finish(exit_code=exit_code)  # or a sweep's next job would write into this run


def wants_artifact(config: Config) -> bool:
    return config["logger"].get("artifact") is True


def upload_model(folder: Path, loggers: Sequence[Logger]) -> None:
    """The run folder without any site's rows, pictures or report, as a W&B artifact."""
    import wandb  # slow to import

    for run in (logger.experiment for logger in loggers if isinstance(logger, WandbLogger)):
        artifact = wandb.Artifact(f"model-{run.id}", type="model")
        for path in (path for pattern in MODEL_FILES for path in sorted(folder.glob(pattern))):
            artifact.add_file(str(path), path.relative_to(folder).as_posix())
        run.log_artifact(artifact)


def _start_wandb(config: Config, folder: Path | None) -> WandbLogger:
    import wandb  # slow to import

    options = config["logger"]
    try:
        run = wandb.init(
            project=options["project"],
            entity=options["entity"],
            group=options["group"],
            name=options["run_name"],
            mode="offline" if options["offline"] else None,
            dir=folder and folder.resolve(),  # W&B's service can be a parent process's, in another directory
            config=config,
            reinit="create_new",
            settings={"console": "off", **(options["settings"] or {})},  # an error on the console can quote a cell
        )
    except wandb.Error as error:
        raise ConfigError(f"W&B can't start: {error} Run `wandb login`, or set logger.offline=true.") from error
    return WandbLogger(experiment=run)

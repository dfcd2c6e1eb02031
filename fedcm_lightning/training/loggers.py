"""Where a run's metrics go."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.settings import Config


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

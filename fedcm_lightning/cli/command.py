"""What the commands have in common: Hydra, and errors without a traceback."""

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path

import hydra
from omegaconf import DictConfig

from fedcm_lightning.config import CONF, plain
from fedcm_lightning.errors import ConfigError, FedcmError
from fedcm_lightning.settings import Config


def command(config_name: str) -> Callable[[Callable[[Config], None]], Callable[[], None]]:
    """Make a function of a plain config into a Hydra application."""

    def decorate(task: Callable[[Config], None]) -> Callable[[], None]:
        @wraps(task)
        def guarded(config: DictConfig) -> None:
            try:
                task(plain(config))
            except FedcmError as error:
                sys.exit(f"Error: {error}")
            except OSError as error:
                sys.exit(f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}")

        return hydra.main(str(CONF), config_name, version_base="1.3")(guarded)

    return decorate


def warn(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"Warning: {note}", file=sys.stderr)


def new_file(config: Config, suffixes: tuple[str, ...] = (), key: str = "out") -> Path | None:
    """The file that `key` names, checked before any work is done."""
    if config[key] is None:
        return None
    path = Path(str(config[key]))
    if suffixes and path.suffix.lower() not in suffixes:
        raise ConfigError(f"{key}={path} must end in {' or '.join(suffixes)}.")
    if path.is_dir() or (path.exists() and not config["overwrite"]):
        raise ConfigError(f"{path} already exists. Choose another name, or replace a file with overwrite=true.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path

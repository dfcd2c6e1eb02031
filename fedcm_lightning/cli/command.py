"""What the commands have in common: Hydra, the log on standard output, and errors without a traceback."""

import gc
import io
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial, wraps
from pathlib import Path
from typing import NoReturn

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig

from fedcm_lightning.config.composing import CONF, explained, plain
from fedcm_lightning.config.logs import routed
from fedcm_lightning.config.section import Config
from fedcm_lightning.errors import ConfigError, FedcmError
from fedcm_lightning.storage.folder import make_folder, remove_empty

PLUGINS = ("hydra/launcher/joblib", "hydra/launcher/submitit_", "hydra/sweeper/optuna")

Main = Callable[[Config], float | None]

# Of the running command, or of the running job of a sweep.
_warned: dict[str, None] = {}
_new_folders: list[Path] = []


def command(config_name: str) -> Callable[[Main], Callable[[], None]]:
    """Make a function of a plain config into a Hydra application. What it returns goes to the sweeper."""

    def decorate(task: Main) -> Callable[[], None]:
        @wraps(task)
        def guarded(config: DictConfig) -> float | None:
            _warned.clear()
            _new_folders.clear()
            try:
                with warnings.catch_warnings(), routed(partial(print, flush=True)):
                    warnings.showwarning = lambda message, *_, **__: warn([str(message)])
                    return task(plain(config, config_name))
            except FedcmError as error:
                _fail(str(error))
            except OSError as error:
                _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
            finally:
                remove_empty(_new_folders)

        application = hydra.main(str(CONF), config_name, version_base="1.3")(guarded)
        return _in_our_words()(_own_groups_in_help(config_name)(application))

    return decorate


@contextmanager
def importing() -> Iterator[None]:
    """For large imports. Their objects last to the end, so the garbage collector needn't walk them, now or at exit."""
    loaded = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > loaded:  # a sweep's later jobs import nothing, and their garbage must stay collectable
            gc.freeze()
        gc.enable()


def in_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def _fail(message: str) -> NoReturn:
    """Exiting would end a sweep's other jobs too. Hydra lets them run, and then repeats the first failure."""
    if not in_sweep():
        sys.exit(f"Error: {message}")
    print(f"Error: {message}", file=sys.stderr, flush=True)
    raise CompactHydraException(message) from None


@contextmanager
def _in_our_words() -> Iterator[None]:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    try:
        yield
    except CompactHydraException as error:
        if isinstance(error, MissingConfigException) and (error.missing_cfg_file or "").startswith(PLUGINS):
            sys.exit(f"Error: {error.missing_cfg_file} is a plugin. Install it: pip install 'fedcm-lightning[sweeps]'")
        sys.exit(f"Error: {explained(error)}")
    except KeyboardInterrupt as error:
        print("\nInterrupted.", *getattr(error, "__notes__", ()), file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


@contextmanager
def _own_groups_in_help(config_name: str) -> Iterator[None]:
    """Hydra lists every group in `conf/`, whether the command reads it or not."""
    if {"--help", "-h"}.isdisjoint(sys.argv):
        yield
        return
    unused = {path.name for path in CONF.iterdir() if path.is_dir()} - _groups(config_name)
    try:
        with redirect_stdout(printed := io.StringIO()):
            yield
    finally:
        groups, mark, rest = printed.getvalue().partition("== Config ==")
        groups = re.sub(r"(?m)^(\w+): .*\n", lambda line: "" if line[1] in unused else line[0], groups)
        print(re.sub(r"== Configuration groups ==\n.*\n\s*$", "", groups), mark, rest, sep="", end="")


def _groups(config_name: str) -> set[str]:
    """Those in the command's defaults list. Discovery has no choice of graph."""
    defaults = yaml.safe_load((CONF / f"{config_name}.yaml").read_text(encoding="utf-8"))["defaults"]
    own = {name for entry in defaults if isinstance(entry, dict) and entry != {"graph": "discovered"} for name in entry}
    return own | (_groups("train") if "train" in defaults else set())


def warn(notes: Iterable[str]) -> None:
    """Print each note that hasn't been printed before."""
    for note in notes:
        if note not in _warned:
            _warned[note] = None
            print(f"Warning: {note}", file=sys.stderr)


def warned() -> list[str]:
    return list(_warned)


def new_file(config: Config, suffixes: tuple[str, ...] = (), key: str = "out") -> Path | None:
    """The file that `key` names, checked before any work is done."""
    if config[key] is None:
        return None
    path = Path(str(config[key]))
    if suffixes and path.suffix.lower() not in suffixes:
        raise ConfigError(f"{key}={path} must end in {' or '.join(suffixes)}.")
    if path.is_dir() or (path.exists() and not config["overwrite"]):
        raise ConfigError(f"{path} already exists. Set {key}= to another name, or replace it with overwrite=true.")
    _new_folders.extend(make_folder(path.parent))
    return path

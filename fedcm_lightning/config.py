"""Hydra's edge: finding `conf/`, composing a config from overrides, and checking it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.settings import Config

_PACKAGE = Path(__file__).parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # in a wheel, or in a checkout


def compose_config(overrides: Sequence[str]) -> Config:
    """The training config, also from within the caller's own Hydra application."""
    callers = GlobalHydra.instance()
    outer = callers.hydra
    callers.clear()
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            return plain(compose("train", list(overrides)))
    except HydraException as error:
        raise ConfigError(str(error).split("Config search path")[0].strip()) from error
    finally:
        GlobalHydra.instance().hydra = outer


def plain(config: DictConfig) -> Config:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise ConfigError(f"Set {error.full_key}, as in {error.full_key}=VALUE.") from error
    except OmegaConfBaseException as error:
        raise ConfigError(str(error)) from error

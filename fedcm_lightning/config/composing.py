"""Hydra's edge: finding `conf/`, composing a config from overrides, and checking it."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from fedcm_lightning.config.section import Config
from fedcm_lightning.config.trainer import REFUSED, refusal
from fedcm_lightning.errors import ConfigError, closest

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # in a wheel, or in a checkout
LONGEST_NAME = 128
_UNTELLING = r"\+*(logger|output_dir|overwrite|report|hydra|trainer\.progress_bar|dataset\.path|graph\.(path|edges))\b"


def compose_config(overrides: Sequence[str]) -> Config:
    """The training config, also from within the caller's own Hydra application."""
    callers = GlobalHydra.instance()
    outer = callers.hydra
    callers.clear()
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            return plain(compose("train", list(overrides)), "train")
    except HydraException as error:
        raise ConfigError(explained(error)) from error
    finally:
        GlobalHydra.instance().hydra = outer


def name_for_wandb(config: Config, overrides: Sequence[str]) -> None:
    """Unless it has a name, a W&B run is called after the overrides that set its study apart."""
    if config["logger"].get("name") == "wandb" and not config["logger"].get("run_name"):
        telling = (each.lstrip("+") for each in overrides if not re.match(_UNTELLING, each))
        config["logger"]["run_name"] = " ".join(telling)[:LONGEST_NAME] or None


def explained(error: HydraException) -> str:
    """Hydra advises adding an unknown key with a plus, after which nothing would read it."""
    if not (unknown := re.match(r"Could not override '(?!hydra)(.+)'\.\s+To append", str(error))):
        return str(error).split("Config search path")[0].strip()
    key, homes = unknown[1], _homes()
    if key.startswith("trainer.") and (argument := key.removeprefix("trainer.")) in REFUSED:
        return refusal(argument)
    if choices := [each for each in homes.get(key, ()) if each]:
        return f"{key} is a setting of {' or '.join(choices)}. Choose that too."
    if (parent := key.rpartition(".")[0]) in homes:
        return f"{parent} has no entry {key.rpartition('.')[2]} to replace. Give it whole: '{parent}={{...}}'."
    return f'This command has no setting "{key}"{closest(key, homes.keys() - {key})}. --help lists them.'


def _homes() -> dict[str, list[str]]:
    """Each packaged key, with the choices that bring it; a command's own keys have an empty one."""
    homes: dict[str, list[str]] = {}
    for path in sorted(CONF.rglob("*.yaml")):
        text, group = path.read_text(encoding="utf-8"), "" if path.parent == CONF else path.parent.name
        if not text.startswith("# @package _global_") and path.stem != "wandb_sweep":
            for key in _leaves(yaml.safe_load(text), group):
                homes.setdefault(key, []).append(group and f"{group}={path.stem}")
    return homes


def _leaves(content: Any, key: str) -> list[str]:
    if not isinstance(content, dict) or not content:
        return [key]
    return [leaf for name, each in content.items() for leaf in _leaves(each, f"{key}.{name}".lstrip("."))]


def plain(config: DictConfig, command: str) -> Config:
    """The resolved config of `command`. A top-level key must be the command's own, or be read by an interpolation."""
    unresolved, known = str(OmegaConf.to_container(config)), _top_level_keys(command)
    for key in map(str, config):
        if key not in known and not re.search(rf"\$\{{[^}}]*\b{re.escape(key)}\b", unresolved):
            raise ConfigError(f'Nothing reads the setting "{key}"{closest(key, known)}. Remove it.')
    try:
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise ConfigError(f"Set {error.full_key}, as in {error.full_key}=VALUE.") from error
    except OmegaConfBaseException as error:
        raise ConfigError(str(error)) from error


@cache
def _top_level_keys(command: str) -> frozenset[str]:
    """`figure` is the plot of an experiment, and `slurm_gpus` is read by that launcher."""
    content = yaml.safe_load((CONF / f"{command}.yaml").read_text(encoding="utf-8"))
    defaults = content.pop("defaults")
    if "train" in defaults:
        return _top_level_keys("train") | {*content}
    groups = {name for entry in defaults if isinstance(entry, dict) for name, choice in entry.items() if choice}
    return frozenset({*content, *groups, *(("figure", "slurm_gpus") if command == "train" else ())})

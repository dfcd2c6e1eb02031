"""Classes that a config names. One from a run folder or a coordinator is imported only if it is allowed."""

import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fedcm_lightning.errors import ConfigError

_TRUSTED = re.compile(r"torch\.optim\.(lr_scheduler\.)?[A-Z]\w*|fedcm_lightning\.images\.networks\.Conv(En|De)coder")


def resolve(key: str, target: str | None, base: type) -> Any:
    """The subclass of `base` that the setting `key` names. Modules in the working directory are found too."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{key} can't use {target}: {error}. It must be importable.") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{key} can't use {target}: it is no {base.__module__.split('.')[0]} {base.__name__}.")
    return found


def unlisted(targets: Iterable[str | None], allowed: Collection[str]) -> list[str]:
    """Those of `targets` that are neither ours, nor torch's optimisers and schedulers, nor `allowed`."""
    listed = {name.replace(":", ".") for name in allowed}
    foreign = {each for each in targets if each and not _TRUSTED.fullmatch(each)}
    return sorted(each for each in foreign if each.replace(":", ".") not in listed)

"""Classes that a config names. One from a run folder or a coordinator is imported only if it is allowed.

Nothing is imported from a kit, because the coordinator made it.
"""

import os
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable
from importlib import machinery
from importlib.abc import PathEntryFinder
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from fedcm_lightning.errors import ConfigError

KIT_MANIFEST = "kit.json"

_TRUSTED = re.compile(
    r"torch\.optim\.(lr_scheduler\.)?[A-Z]\w*|fedcm_lightning\.images\.(networks\.Conv(En|De)coder|adapters\.Pretrained)"
)
_PACKAGE = Path(__file__).parents[1]
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), str(_PACKAGE))
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def resolve(key: str, target: str | None, base: type) -> Any:
    """The subclass of `base` that the setting `key` names. Modules in the working directory are found too."""
    shun_kits()
    try:
        _add_working_directory(re.split("[.:]", str(target))[0])
        found = resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        where = " from outside the kit" if in_kit(Path.cwd()) else ""
        raise ConfigError(f"{key} can't use {target}: {error}. It must be importable{where}.") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{key} can't use {target}: it is no {base.__module__.split('.')[0]} {base.__name__}.")
    return found


def unlisted(targets: Iterable[str | None], allowed: Collection[str]) -> list[str]:
    """Those of `targets` that are neither ours, nor torch's optimisers and schedulers, nor `allowed`."""
    listed = {name.replace(":", ".") for name in allowed}
    foreign = {each for each in targets if each and not _TRUSTED.fullmatch(each)}
    return sorted(each for each in foreign if each.replace(":", ".") not in listed)


def in_kit(path: str | Path) -> bool:
    """Whether it is a kit or lies in one, as it is written or where its links lead."""
    places = {Path(os.path.normpath(Path(path).absolute())), Path(os.path.realpath(path))}
    return any(os.path.lexists(each / KIT_MANIFEST) for place in places for each in (place, *place.parents))


def shun_kits() -> None:
    """For the rest of this process, imports find nothing in a kit, whichever folders are on the path."""
    if _finder not in sys.path_hooks:
        sys.path_hooks.insert(0, _finder)
        sys.path_importer_cache.clear()


class _OutsideKits(machinery.FileFinder):
    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        if (spec := super().find_spec(fullname, target)) is None:
            return None
        places = (spec.origin, spec.cached, *(spec.submodule_search_locations or ()))
        return None if any(in_kit(each) for each in places if each and not _installed(each)) else spec


def _finder(folder: str) -> PathEntryFinder:
    """An `ImportError` leaves the entry to the next hook."""
    if _installed(folder):
        raise ImportError(folder)
    return _OutsideKits.path_hook(*_LOADERS)(folder)


def _installed(path: str) -> bool:
    """The running environment stays usable if the site made it inside its kit. A kit's link to it doesn't count."""
    return any(map(Path(os.path.normpath(path)).is_relative_to, _INSTALLED))


def _add_working_directory(module: str) -> None:
    """Only for a module that is there and nowhere else: each library's optional imports would search it too."""
    if (here := str(Path.cwd())) in sys.path or module in sys.modules:
        return
    if not getattr(find_spec(module), "origin", None) and _OutsideKits(here, *_LOADERS).find_spec(module):
        sys.path.append(here)

"""The column types that a user declares in `dataset.types`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedcm_lightning.data.labels import Level, as_level, listing, name_key
from fedcm_lightning.errors import ConfigError, closest

Types = Mapping[str, Any] | None

_DISCRETE = ("binary", "categorical", "ordinal")
_NUMERIC = ("continuous", "positive", "count", "bounded", "zero_inflated")


@dataclass(frozen=True)
class Declared:
    """What the user says about one column; `type` is None where it is left to inference."""

    type: str | None = None
    levels: tuple[Level, ...] | None = None
    low: float | None = None
    high: float | None = None

    @property
    def discrete(self) -> bool:
        return self.type in _DISCRETE

    @property
    def numeric(self) -> bool:
        return self.type in _NUMERIC

    @property
    def image(self) -> bool:
        return self.type == "image"


def entry_for(name: str, entries: Mapping[str, Any] | None) -> Any:
    """The entry of a per-column setting for column `name`, however its key is spelt; None if there is none."""
    if not entries:
        return None
    if name in entries:
        return entries[name]
    return next((entry for key, entry in entries.items() if name_key(key) == name_key(name)), None)


def require_known(setting: str, keys: Collection[str], names: Collection[str]) -> None:
    """Refuse a per-column setting for a column that doesn't exist, since it would silently do nothing."""
    known = {name_key(name) for name in names}
    for key in keys:
        if name_key(key) not in known:
            raise ConfigError(f'dataset.{setting} names "{key}", which is no column{closest(key, names)}.')


def declared_type(name: str, types: Types) -> Declared:
    """The declaration for column `name`.

    >>> declared_type("pain", {"Pain": ["mild", "severe"]})
    Declared(type='ordinal', levels=('mild', 'severe'), low=None, high=None)
    """
    entry = entry_for(name, types)
    if entry is None:
        return Declared()
    where = f'dataset.types for "{name}"'
    options = dict(entry) if isinstance(entry, Mapping) else {"type": entry}
    if _is_list(entry):
        options = {"type": "ordinal", "levels": entry}
    kind = _type_name(options.pop("type", None), where)
    allowed = ["levels"] if kind in _DISCRETE else [] if kind in ("continuous", "image") else ["low", "high"]
    if unknown := [key for key in options if key not in allowed]:
        raise ConfigError(f"{where}: type {kind} takes no {listing(unknown)}{closest(unknown[0], allowed)}.")
    if kind in _DISCRETE:
        return Declared(kind, levels=_levels(options.get("levels"), where))
    return Declared(kind, None, *_bounds(kind, options, where))


def image_columns(types: Types) -> list[str]:
    """The columns that are declared as images, as `types` spells them."""
    return [name for name in types if declared_type(name, types).image] if isinstance(types, Mapping) else []


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _type_name(given: Any, where: str) -> str:
    kind = str(given).strip().casefold().replace("-", "_")
    if kind not in (known := (*_DISCRETE, *_NUMERIC, "image")):
        raise ConfigError(
            f'{where}: "{given}" is no type{closest(kind, known)}. Use {", ".join(known)}, or the labels in order.'
        )
    return kind


def _levels(given: Any, where: str) -> tuple[Level, ...] | None:
    if given is None:
        return None
    levels = tuple(map(as_level, given)) if _is_list(given) else ()
    if len(levels) < 2 or len(set(levels)) < len(levels):
        raise ConfigError(f"{where}: list two or more levels, each once; got {given}.")
    return levels


def _bounds(kind: str, options: Mapping[str, Any], where: str) -> tuple[float | None, float | None]:
    low, high = options.get("low", 0 if kind in ("positive", "count") else None), options.get("high")
    given = [bound for bound in (low, high) if bound is not None]
    numbers = all(isinstance(bound, int | float) for bound in given)
    if not numbers or (kind == "bounded" and not given) or (len(given) == 2 and not given[0] < given[1]):
        raise ConfigError(f"{where}: give numbers with low below high, such as {{type: {kind}, low: 0, high: 100}}.")
    return None if low is None else float(low), None if high is None else float(high)

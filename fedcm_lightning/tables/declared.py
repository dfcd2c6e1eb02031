"""The column types that a user declares in `dataset.types`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fedcm_lightning.errors import ConfigError, closest
from fedcm_lightning.tables.columns import COLUMN_TYPES, Declared
from fedcm_lightning.tables.labels import listing, name_key
from fedcm_lightning.tables.pretrained import BUILT_IN

Types = Mapping[str, Any] | None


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
    if isinstance(entry, Sequence) and not isinstance(entry, str):
        options = {"type": "ordinal", "levels": entry}
    given = options.pop("type", None)
    if (kind := str(given).strip().casefold().replace("-", "_")) not in COLUMN_TYPES:
        advice = f"Use {', '.join(COLUMN_TYPES)}, or the labels in order."
        raise ConfigError(f'{where}: "{given}" is no type{closest(kind, COLUMN_TYPES)}. {advice}')
    allowed = COLUMN_TYPES[kind].declared_as[kind]
    if unknown := [key for key in options if key not in allowed]:
        raise ConfigError(f"{where}: type {kind} takes no {listing(unknown)}{closest(unknown[0], allowed)}.")
    return COLUMN_TYPES[kind].declare(kind, options, where)


def image_columns(types: Types) -> list[str]:
    """The columns that are declared as images, as `types` spells them."""
    return [name for name in types if declared_type(name, types).image] if isinstance(types, Mapping) else []


def wide_columns(types: Types) -> dict[str, Declared]:
    declared = {name: declared_type(name, types) for name in types} if isinstance(types, Mapping) else {}
    return {name: each for name, each in declared.items() if each.wide}


def encoder_of(declared: Declared) -> str:
    return str(declared.options.get("encoder", BUILT_IN))


def encoders(types: Types) -> list[str]:
    """The pretrained models that these types load."""
    declared = (declared_type(name, types) for name in types) if isinstance(types, Mapping) else ()
    return [name for each in declared if (name := encoder_of(each)) != BUILT_IN]

"""The `dataset.*` settings for the user's own tables."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from fedcm_lightning.errors import ConfigError, closest
from fedcm_lightning.tables.dates import ORDERS
from fedcm_lightning.tables.declared import entry_for
from fedcm_lightning.tables.labels import listing, tidy


@dataclass
class TableSettings:
    """Where the tables are and how to read them; conf/dataset/csv.yaml explains each field."""

    name: str = "csv"
    path: str | None = None
    site_column: str | None = None
    sites: int | None = None
    types: dict[str, Any] | None = None
    exclude: list[str] | None = None
    query: str | None = None
    names: list[str] | None = None
    header_row: int | None = None
    sheet: int | str | None = None
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str = "utf-8-sig"
    value_labels: bool = True
    missing: list[Any] | None = None
    missing_in: dict[str, Any] | None = None
    rename: dict[str, str] | None = None
    recode: dict[str, Any] | None = None
    blanks: dict[str, Any] | None = None
    multiply: dict[str, Any] | None = None
    keep_case: list[str] | None = None
    per_site: dict[str, Any] | None = None
    cluster: str | None = None
    unit: str | None = None
    person: str | bool | None = None
    # No user sets the rest.
    lenient: bool = False  # at a real site: a cell that breaks its declared type gets a note, and is no error
    texts: list[str] = field(default_factory=list)  # the keys of the columns that an expression reads as text
    texts_alone: list[str] = field(default_factory=list)  # of those that nothing reads in another way
    unmodelled: list[str] = field(default_factory=list)  # and of those that only expressions read

    def markers(self, column: str) -> list[Any]:
        """The user's markers of a missing cell in that column."""
        return [*as_list(self.missing), *as_list(entry_for(column, self.missing_in))]

    def factor(self, column: str) -> float:
        """What converts that column's numbers to the study's unit."""
        return entry_for(column, self.multiply) or 1


INTERNAL = frozenset({"lenient", "texts", "texts_alone", "unmodelled"})
_STUDY_WIDE = (
    *("name", "path", "site_column", "sites", "types", "exclude", "per_site"),
    *("cluster", "unit", "person", *INTERNAL),
)
_PER_SITE = [each.name for each in fields(TableSettings) if each.name not in _STUDY_WIDE]
_MAPPINGS = ("types", "missing_in", "rename", "recode", "blanks", "multiply", "per_site")


def as_list(value: Any) -> list[Any]:
    """A setting that takes a list, given as a list, one value or nothing."""
    if value is None:
        return []
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else [value]


def validate(settings: TableSettings) -> None:
    """Refuse settings that can't be meant."""
    for key in _MAPPINGS:
        _mapping(getattr(settings, key), key)
    for column, recoding in (settings.recode or {}).items():
        _mapping(recoding, f"recode.{column}")
    for column, factor in (settings.multiply or {}).items():
        if not isinstance(factor, int | float) or not 0 < factor < math.inf:
            raise ConfigError(f'dataset.multiply of "{column}" must be a number above 0, not {factor!r}.')
    for key in ("sites", "header_row"):
        value = getattr(settings, key)
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ConfigError(f"dataset.{key} must be a whole number from 1 up, not {value!r}.")
    if settings.site_column is not None and settings.sites is not None:
        raise ConfigError("Set dataset.site_column or dataset.sites, not both.")
    if settings.decimal not in (None, ".", ","):
        raise ConfigError(f'dataset.decimal must be "." or ",", not {settings.decimal!r}.')
    if not isinstance(settings.value_labels, bool):
        raise ConfigError(f"dataset.value_labels must be true or false, not {settings.value_labels!r}.")
    if settings.date_order not in (None, *ORDERS):
        raise ConfigError(f"dataset.date_order must be one of {', '.join(ORDERS)}, not {settings.date_order!r}.")


def for_sites(settings: TableSettings, sites: Collection[str]) -> dict[str, TableSettings]:
    """Each site's own settings: the common ones with its entry of `per_site` laid over them."""
    own = dict.fromkeys(sites, settings)
    spellings = {tidy(site).casefold(): site for site in sites}
    for given, entry in _entries(settings.per_site or {}, spellings):
        site = given if given in own else spellings.get(tidy(given).casefold())
        if site is None:
            raise ConfigError(
                f'dataset.per_site names "{given}", which is no site{closest(given, sites)}. '
                f"The sites are {listing(sites)}."
            )
        own[site] = _overlay(own[site], entry, f"per_site.{site}")
        validate(own[site])
    return own


def _entries(per_site: Mapping[str, Any], sites: Collection[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The entries by site; a dotted name that the command line turned into nested keys is joined again."""
    for key, entry in per_site.items():
        name = f"{prefix}{key}"
        folded = tidy(name).casefold()
        if folded not in sites and isinstance(entry, Mapping) and any(site.startswith(f"{folded}.") for site in sites):
            yield from _entries(entry, sites, f"{name}.")
        else:
            yield name, entry


def _overlay(settings: TableSettings, entry: Any, where: str) -> TableSettings:
    changes = {}
    for key, value in _mapping(entry, where).items():
        if key not in _PER_SITE:
            raise ConfigError(
                f'dataset.{where} has no setting "{key}"{closest(key, _PER_SITE)}. Use {", ".join(_PER_SITE)}.'
            )
        changes[key] = _combined(getattr(settings, key), value) if key != "names" else value
    return replace(settings, **changes)


def _combined(common: Any, own: Any) -> Any:
    if isinstance(common, Mapping) and isinstance(own, Mapping):
        return {**common, **{key: _combined(common.get(key), value) for key, value in own.items()}}
    if isinstance(common, Collection) and not isinstance(common, str | Mapping):
        return [*common, *as_list(own)]
    return own


def _mapping(value: Any, key: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"dataset.{key} must be a mapping such as {{a: b}}, not {value!r}.")
    return value or {}

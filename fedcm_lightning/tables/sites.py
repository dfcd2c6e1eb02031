"""One cleaned table per site, from files or from DataFrames."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError, DataError, closest
from fedcm_lightning.tables.cleaning import clean
from fedcm_lightning.tables.declared import declared_type, require_known
from fedcm_lightning.tables.folders import site_files
from fedcm_lightning.tables.gathering import gathered
from fedcm_lightning.tables.labels import BLANKS, as_level, in_order, is_placeholder, level_key, listing, name_key
from fedcm_lightning.tables.layout import RawTable, from_frame, header_names, read_table, select
from fedcm_lightning.tables.limits import enforce_sites
from fedcm_lightning.tables.readers.frames import as_narwhals
from fedcm_lightning.tables.settings import TableSettings, as_list, for_sites, validate
from fedcm_lightning.tables.value_labels import labelled

FEWEST_UNCODED = 10  # rows


def read_sites(
    settings: TableSettings, columns: Sequence[str] | None = None, seed: int | None = 0
) -> dict[str, pd.DataFrame]:
    """Each site's table from `settings.path`, holding those of `columns` that the site has (None: all)."""
    validate(settings)
    paths = site_files(settings.path)
    wanted = None if columns is None else [*columns, *as_list(settings.site_column)]
    own = dict.fromkeys(paths, settings) if _splits(settings, len(paths)) else for_sites(settings, paths)
    raw = {site: read_table(path, own[site], wanted) for site, path in paths.items()}
    return clean_sites(raw, settings, columns, seed)


def prepare_sites(
    tables: Any, settings: TableSettings, columns: Sequence[str] | None = None, seed: int | None = 0
) -> dict[str, pd.DataFrame]:
    """What `read_sites` gives, from DataFrames, which are left unchanged.

    >>> prepare_sites({"north": pd.DataFrame({"Age": ["61", "?"], "id": [7, 8]})}, TableSettings(), ["age"])["north"]
        age
    0  61.0
    1   NaN
    """
    validate(settings)
    if isinstance(tables, pd.DataFrame) or as_narwhals(tables) is not None:
        tables = [tables]
    if isinstance(tables, str) or not isinstance(tables, Mapping | Sequence) or not tables:
        raise DataError("Give the sites' tables as a dict of DataFrames by site name, a list of them, or one.")
    enforce_sites("The study", len(tables))
    if settings.query:
        raise ConfigError("dataset.query is for a database, and these tables are frames. Unset it.")
    named = tables if isinstance(tables, Mapping) else dict(zip(_numbered(len(tables)), tables, strict=True))
    raw = {str(site): from_frame(table, f'Site "{site}"') for site, table in named.items()}
    if len(raw) < len(named):
        raise DataError(f"Two sites have the same name: {listing(named)}.")
    return clean_sites(raw, settings, columns, seed)


def _numbered(count: int) -> list[str]:
    return [f"site_{number}" for number in range(1, count + 1)]


def _splits(settings: TableSettings, tables: int) -> bool:
    splits = settings.site_column is not None or settings.sites is not None
    if splits and tables > 1:
        raise ConfigError(f"dataset.site_column and dataset.sites split one table, but there are {tables}. Unset them.")
    return splits


def clean_sites(
    raw: Mapping[str, RawTable], settings: TableSettings, columns: Sequence[str] | None, seed: int | None = 0
) -> dict[str, pd.DataFrame]:
    """What `read_sites` gives, from the files' cells."""
    for table in raw.values():
        if not len(table.cells):
            raise DataError(f"{table.origin} has no rows. Leave the site out, or export its table again.")
    if _splits(settings, len(raw)):
        (table,) = raw.values()
        raw = (
            _split_at_random(table, settings.sites, settings, seed)
            if settings.sites
            else _split_by(table, settings, columns)
        )
    own = for_sites(settings, raw)
    raw = {site: gathered(table, own[site], columns or ()) for site, table in raw.items()}
    headers = {site: header_names(table, own[site]) for site, table in raw.items()}
    chosen = {site: select(table, own[site], columns) for site, table in raw.items()}
    _require_columns(chosen, headers, columns or ())
    _require_settings_apply(own, raw, headers)
    if columns is None:
        chosen = _spelt_alike(chosen)
    tables = {site: clean(table, own[site]) for site, table in chosen.items()}
    _blank_placeholders(tables, settings)
    _blank_uncoded(tables, settings)
    _codes_beside_numbers(tables, chosen, own)
    for site, table in tables.items():
        if table.isna().all(axis=None):
            raise DataError(f'Site "{site}" has no value in {listing(table.columns)}. Leave the site out.')
    return tables


def _split_at_random(table: RawTable, sites: int, settings: TableSettings, seed: int | None) -> dict[str, RawTable]:
    """A long table's unit stays whole."""
    enforce_sites("dataset.sites", sites)
    named = select(table, settings, [settings.unit]).cells.get(settings.unit) if settings.unit else None
    units = np.arange(len(table.cells)) if named is None else pd.factorize(named, use_na_sentinel=False)[0]
    if sites > (count := units.max(initial=-1) + 1):
        what = "rows" if named is None else "units"
        raise DataError(f"{table.origin} has {count} {what}, too few for dataset.sites={sites}.")
    dealt = np.array_split(np.random.default_rng(seed).permutation(count), sites)
    shares = dealt if named is None else [np.flatnonzero(np.isin(units, each)) for each in dealt]
    pairs = zip(_numbered(sites), shares, strict=True)
    return {site: replace(table, cells=table.cells.iloc[np.sort(rows)]) for site, rows in pairs}


def _split_by(table: RawTable, settings: TableSettings, columns: Sequence[str] | None) -> dict[str, RawTable]:
    name = str(settings.site_column)
    names = header_names(table, settings)
    chosen = select(table, settings, [name])
    if name not in (found := chosen.cells):
        raise DataError(f'{table.origin} has no column "{name}" for dataset.site_column{closest(name, names)}.')
    where = f'{table.origin}, column "{name}"'
    codes, values = labelled(name, found[name], chosen.labels.get(name), settings).factorize()
    enforce_sites(where, len(values))
    labels = [*(str(as_level(value)) for value in values), ""]
    spelling = {level_key(label): label for label in reversed(labels)}
    sites = np.array([spelling[level_key(label)] for label in labels], dtype=object)[codes]
    if (blank := np.array([label.casefold() in BLANKS for label in labels])[codes]).any():
        raise DataError(f"{where}, row {found.index[blank.argmax()]} names no site. Fill it in, or remove the row.")
    cells = table.cells if columns is not None else table.cells.loc[:, [name_key(n) != name_key(name) for n in names]]
    rows = pd.Series(sites).groupby(sites).indices
    return {str(site): replace(table, cells=cells.iloc[rows[site]]) for site in in_order(rows)}


def _require_columns(chosen: Mapping[str, RawTable], headers: Mapping[str, list[str]], columns: Sequence[str]) -> None:
    for site, table in chosen.items():
        if table.cells.columns.empty:
            raise DataError(
                f"{table.origin} has none of the columns {listing(columns)}, only {listing(headers[site])}. "
                "Use dataset.rename for other names or dataset.names if there is no header, or leave the table out."
            )
    found = {name for table in chosen.values() for name in table.cells.columns}
    for name in columns:
        if name not in found:
            others = list(dict.fromkeys(each for header in headers.values() for each in header if each))
            origins = dict.fromkeys(table.origin for table in chosen.values())
            raise DataError(
                f'No site has a column "{name}"{closest(name, others)}. The columns of {next(iter(origins))}'
                f"{' and the other tables' if len(origins) > 1 else ''} are {listing(others, most=20)}. Correct the "
                "name or use dataset.rename; for a variable that nobody measured, draw a <-> edge instead."
            )


def _require_settings_apply(
    own: Mapping[str, TableSettings], raw: Mapping[str, RawTable], headers: Mapping[str, list[str]]
) -> None:
    renamed = {name for header in headers.values() for name in header}
    saved = {str(name) for table in raw.values() for name in table.cells.columns}
    for setting in ("rename", "types", "exclude", "missing_in", "recode", "blanks", "multiply", "keep_case"):
        keys = {key for each in own.values() for key in as_list(getattr(each, setting))}
        require_known(setting, keys, saved if setting == "rename" else renamed)


def _spelt_alike(tables: Mapping[str, RawTable]) -> dict[str, RawTable]:
    """Every table with each column under the first site's spelling of it."""
    names: dict[str, None] = {}
    for table in tables.values():
        known = set(map(name_key, names))
        names |= dict.fromkeys(name for name in table.cells.columns if name_key(name) not in known)
    return {site: select(table, TableSettings(), list(names)) for site, table in tables.items()}


def _codes_beside_numbers(
    tables: Mapping[str, pd.DataFrame], raw: Mapping[str, RawTable], settings: Mapping[str, TableSettings]
) -> None:
    """Take a file's codes instead of their labels where another site has only numbers."""
    for name in {name for table in raw.values() for name in table.labels}:
        columns = {site: table[name].dropna() for site, table in tables.items() if name in table}
        has_numbers = any(cells.dtype.kind in "fb" and len(cells) for cells in columns.values())
        for site, cells in columns.items():
            if has_numbers and name in raw[site].labels and cells.dtype == "category":
                codes = replace(raw[site], cells=raw[site].cells[[name]])
                tables[site][name] = clean(codes, replace(settings[site], value_labels=False))[name]


def _blank_placeholders(tables: Mapping[str, pd.DataFrame], settings: TableSettings) -> None:
    """Make a site's column of nothing but "NA" missing, unless another site shows that the column holds labels."""
    for name in {name for table in tables.values() for name in table.columns}:
        if declared_type(name, settings.types).wide:
            continue
        text = [table for table in tables.values() if name in table and table[name].dtype.kind == "O"]
        labels = (label for table in text for label in table[name].dropna().unique())
        if all(map(is_placeholder, labels)) and not declared_type(name, settings.types).levels:
            for table in text:
                table[name] = np.nan


def _blank_uncoded(tables: Mapping[str, pd.DataFrame], settings: TableSettings) -> None:
    """A site at which nobody has any code doesn't record them. Its people aren't all in good health."""
    for table in (each for each in tables.values() if len(each) >= FEWEST_UNCODED):
        for name in (each for each in table if declared_type(str(each), settings.types).type == "codes"):
            if not table[name].fillna("").any():
                table[name] = None

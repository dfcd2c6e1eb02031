"""Warnings about a few of a site's cells. No summary shows those, so only that site is told."""

from collections.abc import Iterator, Mapping

import pandas as pd

from fedcm_lightning.findings import Finding
from fedcm_lightning.tables import ColumnType, Numeric, Schema
from fedcm_lightning.tables.labels import as_level, listing
from fedcm_lightning.tables.people import People

STRANDED = 4.0  # standard deviations, between zero and a column's mean


def stray_zeros(schema: Schema, tables: Mapping[str, pd.DataFrame], people: Mapping[str, People]) -> Iterator[Finding]:
    """Zeros far below a column's other values."""
    names = [name for name, each in schema.items() if isinstance(each, Numeric) and each.mean > STRANDED * each.std]
    for site, table in tables.items():
        for name in (each for each in names if each in table):
            if people[site][zeros := (table[name] == 0).to_numpy(bool, na_value=False)].are_few:
                text = (
                    f'"{name}" is 0 in {zeros.sum()} of the rows of "{site}", far below its other values. If 0 means '
                    "not measured, list it in dataset.missing_in."
                )
                yield Finding("stray_zeros", text, [name], [site], public="")


def rare_cells(site: str, cells: pd.Series, column: ColumnType) -> Finding:
    labels = cells if (own := column.labels(cells)) is None else own
    text = (
        f'"{column.name}" is {"taken as missing" if column.loses_cells else "merged with other values"} in '
        f'{len(cells):,} of the rows of "{site}", whose labels ({listing(map(as_level, labels.unique()))}) too few '
        "people have. If they are misspelt, use dataset.recode."
    )
    return Finding("rare_cells", text, [column.name], [site], public="")

"""Stopping a study whose tables have two readings that would give different answers. It sees summaries only."""

from collections.abc import Mapping, Sequence

from fedcm_lightning.errors import ConfigError, DataError, closest
from fedcm_lightning.tables.checks import FALSE_ALARMS
from fedcm_lightning.tables.columns import ColumnType, Extent
from fedcm_lightning.tables.duplicates import repeated_sites
from fedcm_lightning.tables.harmonisation import Rest, all_parts
from fedcm_lightning.tables.labels import name_key
from fedcm_lightning.tables.summary import SiteSummary

MOST_SHOWN = 12


def require_one_reading(
    summaries: Mapping[str, SiteSummary], rest: Rest, schema: Mapping[str, ColumnType], as_is: Sequence[str]
) -> None:
    """`as_is` names the columns and the sites that the user vouches for."""
    known = [*summaries, *(each for column in schema.values() for each in column.spellings)]
    for name in (each for each in as_is if name_key(each) not in map(name_key, known)):
        raise ConfigError(f'dataset.as_is names "{name}", which is no column or site{closest(name, known)}.')
    settled, alpha, found = {*map(name_key, as_is)}, FALSE_ALARMS / (len(schema) * len(summaries)), []
    for name, column in schema.items():
        if settled.isdisjoint(map(name_key, column.spellings)):
            sites = {site: _extent(each, name) for site, each in summaries.items() if each.observed(name)}
            found += [
                f'"{name}" {each} If it is right as it stands, set dataset.as_is=[{name}].'
                for each in column.ambiguities(all_parts(summaries, name, rest), sites, alpha)
            ]
    found += [
        f'Site "{site}" has {whose}. Rows that count twice make intervals too narrow, so remove them or the site. If '
        f"they are one person's visits, name that column in dataset.cluster. If they are different people's, set "
        f"dataset.as_is=[{site}]."
        for site, whose in repeated_sites(summaries)
        if name_key(site) not in settled
    ]
    if found:
        more = [f"There are {len(found) - MOST_SHOWN:,} more such findings."] * (len(found) > MOST_SHOWN)
        raise DataError("\n".join([*found[:MOST_SHOWN], *more]))


def _extent(summary: SiteSummary, name: str) -> Extent:
    column = summary.columns[name]
    return Extent(summary.rows, 0.0 if column.gaps_rounded else 1 - column.observed / summary.rows)

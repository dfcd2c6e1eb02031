"""The statistics from which the sites agree on their columns.

`Labels` finds the labels that enough people have. Each site then gives its `Summary`, and what that withholds is added
up over the sites as `Withheld`. Under a privacy budget the labels are the declared ones, and all cells are withheld.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedcm_lightning.config.settings import Privacy
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.coarsening import Column, coarsened
from fedcm_lightning.gate.statistic import Computed, Described, Statistic, Sum, Tally
from fedcm_lightning.privacy.budget import SUMMARY_SHARE, multiplier
from fedcm_lightning.tables import SiteSummary
from fedcm_lightning.tables.columns import Declared
from fedcm_lightning.tables.declared import Types, declared_type
from fedcm_lightning.tables.duplicates import row_traces
from fedcm_lightning.tables.labels import Level
from fedcm_lightning.tables.limits import MAX_ROWS
from fedcm_lightning.tables.long import clock_of
from fedcm_lightning.tables.screening import repeated_rows
from fedcm_lightning.tables.sketches import MOST_SUMS
from fedcm_lightning.tables.summary import ColumnSummary, with_units

QUANTITY = "\0quantity"  # as a label, for the cells of a site at which a column holds none


def columns_at(sites: Sites, site: str) -> dict[str, Column]:
    def read() -> dict[str, Column]:
        types, people = sites.settings.dataset.types, sites.people_at[site]
        # As levels, a column's few extremes would be too rare to keep.
        spread = {name: Declared("continuous") for name, wild in sites.wild[site].items() if wild.extreme}
        return {
            str(name): Column(each, people, spread.get(str(name)) or declared_type(str(name), types))
            for name, each in sites.tables[site].items()
        }

    return sites.cached(f"columns of {site}", None, read)


class Labels(Statistic):
    """For each column, the people who have each label."""

    name, consent, leaves_as = "labels", "study", "labels"
    precedes_agreement = True

    def __call__(self, sites: Sites) -> Computed:
        columns = [columns_at(sites, site) for site in sites.names]
        names = dict.fromkeys(name for own in columns for name in own)
        return {name: Tally([_tally(own[name]) if name in own else {} for own in columns]) for name in names}


def _tally(column: Column) -> dict[Level, int]:
    if column.labels is None:
        return {QUANTITY: column.people.count} if len(column.cells) else {}
    return dict(zip(column.tally.levels, column.tally.people.tolist(), strict=True))


class OfColumns(Statistic):
    """`named` has each column's labels that enough people have. The `quantities` are numbers that are no levels."""

    consent, precedes_agreement = "study", True

    named: dict[str, list[Level]]
    quantities: list[str]

    def coarse(self, sites: Sites, site: str) -> dict[str, tuple[ColumnSummary, np.ndarray]]:
        """Each column's summary, and the cells that this withholds."""

        def compute() -> dict[str, tuple[ColumnSummary, np.ndarray]]:
            return {
                name: coarsened(each, name in self.quantities and each.exact.numeric, {*self.named.get(name, ())})
                for name, each in columns_at(sites, site).items()
            }

        return sites.cached(f"summary of {site}", (self.named, self.quantities), compute)


class Summary(OfColumns):
    """The row count, and each column's moments and level counts."""

    name, leaves_as = "summary", "description"

    def __call__(self, sites: Sites) -> Computed:
        describe = self._declared if sites.gate.noisy else self._described
        rows = torch.tensor([len(each) for each in sites.tables.values()])
        # A site's size is no secret, so it passes as if it rested on anyone.
        counted = Sum(
            rows, torch.full_like(rows, sites.gate.smallest_count), bound=1.0 if sites.gate.noisy else math.inf
        )
        return {"summary": Described([describe(sites, site).to_dict() for site in sites.names]), "rows": counted}

    def multiplier(self, sites: Sites) -> float:
        return summary_noise(sites.settings.dataset.types, sites.settings.privacy)

    def vet(self, described: Mapping[str, Any]) -> None:
        summary = SiteSummary.from_dict(described["summary"])
        if not _is_count(summary.rows, MAX_ROWS) or not summary.rows:
            raise ValueError(f"its row count, {summary.rows!r}, is impossible")
        for sums in (summary.sketch, *summary.cluster_sketches.values()):
            if len(sums) > MOST_SUMS or not all(type(each) is int and abs(each) <= MAX_ROWS for each in sums):
                raise ValueError("its sketches are impossible")
        if not (0 < summary.alike <= 1 and _is_count(summary.last_cluster, 2 * MAX_ROWS)):
            raise ValueError("its description of its rows is impossible")
        for name, column in summary.columns.items():
            counts = (column.observed, column.zeros, column.withheld, *column.counts)
            numbers = (column.mean, column.variance, column.log_mean, column.log_variance, *column.means, *column.sizes)
            if not all(_is_count(each, summary.rows) for each in counts) or len(column.levels) != len(column.counts):
                raise ValueError(f'its counts of "{name}" are impossible')
            if not all(map(math.isfinite, (*numbers, *column.heaps, column.earliest))) or column.variance < 0:
                raise ValueError(f'its moments of "{name}" are impossible')

    def _described(self, sites: Sites, site: str) -> SiteSummary:
        table, people = sites.tables[site], sites.people_at[site]
        columns = with_units({name: each for name, (each, _) in self.coarse(sites, site).items()}, table)
        for name, wild in sites.wild[site].items():
            told = wild.codes if wild.cells >= people.rows_for_enough * max(1, len(wild.codes)) else []
            columns[name] = replace(columns[name], wild=people.at_least(wild.cells), codes=told)
            if people.are_enough:
                common = [each for each in wild.sentinels if people[(table[name] == each).to_numpy(bool)].are_enough]
                heaped = people.at_least(wild.heaped and max(1, int(people.rounded(np.array(wild.heaped)))))
                extreme = bool(wild.extreme)
                columns[name] = replace(columns[name], extreme=extreme, heaped=heaped, sentinels=common)
        if (dataset := sites.settings.dataset).unit:
            return SiteSummary(len(table), columns, clock=clock_of(table, sites.design[site], people, dataset.period))
        if dataset.cluster or dataset.counts:  # then equal rows may be one cluster's, and count as that
            return SiteSummary(len(table), columns, **sites.cluster_traces.get(site, {}))
        traces = row_traces(sites.comparable(table), people, sites.sketch_key)
        return SiteSummary(len(table), columns, people.at_least(repeated_rows(table)), **traces)

    def _declared(self, sites: Sites, site: str) -> SiteSummary:
        """Which columns the site has, as if it had one row."""
        declared = {name: declared_type(name, sites.settings.dataset.types) for name in sites.tables[site]}
        kinds = {name: None if each.numeric or each.discrete else each.type for name, each in declared.items()}
        outlines = {
            name: ColumnSummary(1, each.numeric, type=kinds[name], withheld=1) for name, each in declared.items()
        }
        return SiteSummary(1, outlines)


def squared_bound(types: Types) -> float:
    """Of `Withheld` under a budget: a row adds to one count of a column, or at most 1 to each of a number's 4 sums."""
    return sum(4 if declared_type(name, types).numeric else 1 for name in types or ())


def summary_noise(types: Types, privacy: Privacy) -> float:
    """The standard deviation of the noise in the row count and in each sum of `Withheld`, which share one release."""
    return multiplier(privacy, SUMMARY_SHARE) * math.sqrt(1 + squared_bound(types))


def _is_count(value: object, most: int) -> bool:
    return type(value) is int and 0 <= value <= most

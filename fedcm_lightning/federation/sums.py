"""The statistics of the stages before the causal models: summaries, and what training decides by."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fedcm_lightning.data import SiteSummary, summarise
from fedcm_lightning.data.limits import MAX_ROWS
from fedcm_lightning.data.screening import repeated_rows
from fedcm_lightning.data.summary import with_shapes
from fedcm_lightning.discovery import summary_of
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.statistic import Computed, Statistic, Sum
from fedcm_lightning.images.kinds import moments
from fedcm_lightning.privacy.counts import noisy_counts
from fedcm_lightning.privacy.small_counts import guarded_summary
from fedcm_lightning.privacy.summary import private_summary
from fedcm_lightning.training.callbacks import LARGEST_LOSS


class Summary(Statistic):
    """The row count, and each column's moments and level counts."""

    name, consent, noised = "summary", "study", True

    def __call__(self, sites: Sites) -> Computed:
        types, smallest = sites.settings.dataset.types, sites.smallest_count

        def summary(site: str, table: Any) -> SiteSummary:
            if sites.settings.private:
                return private_summary(table, types, sites.settings.privacy)
            plain = guarded_summary(table, types, smallest) if smallest > 1 else summarise(table, types)
            columns = dict(with_shapes(plain, table, types, smallest).columns)
            for name, wild in sites.wild[site].items():
                columns[name] = replace(columns[name], wild=max(wild.cells, smallest), codes=wild.codes)
            repeated = 0 if sites.settings.dataset.cluster else repeated_rows(table)
            return SiteSummary(plain.rows, columns, repeated and max(repeated, smallest))

        return {"summary": [summary(site, table).to_dict() for site, table in sites.tables.items()]}

    def vet(self, described: Mapping[str, Any]) -> None:
        summary = SiteSummary.from_dict(described["summary"])
        if not _is_count(summary.rows, MAX_ROWS) or not summary.rows:
            raise ValueError(f"its row count, {summary.rows!r}, is impossible")
        for name, column in summary.columns.items():
            counts = (column.observed, column.zeros, *column.counts, *column.sizes)
            numbers = (column.mean, column.variance, column.log_mean, column.log_variance, *column.means)
            if not all(_is_count(each, summary.rows) for each in counts) or len(column.levels) != len(column.counts):
                raise ValueError(f'its counts of "{name}" are impossible')
            if not all(map(math.isfinite, numbers)) or column.variance < 0:
                raise ValueError(f'its moments of "{name}" are impossible')


class Covariances(Statistic):
    """What `anchored` discovers a graph from."""

    name, consent = "covariances", "discovery"

    def __call__(self, sites: Sites) -> Computed:
        tables, smallest = sites.as_read.items(), sites.smallest_count
        return {"covariances": [summary_of(sites.settings, site, table, smallest) for site, table in tables]}


class NoisyCounts(Statistic):
    """The tables of a private study's discrete mechanisms. A site that lacks a column adds nothing to its tables."""

    name, consent, noised = "counts", "study", True

    def __call__(self, sites: Sites) -> Computed:
        assert sites.plan is not None
        released = [noisy_counts(sites.plan, site, table) for site, table in sites.tables.items()]
        tables = {str(index): torch.stack(each) for index, each in enumerate(zip(*released, strict=True))}
        sites.released_counts = tables
        return tables | {"sites": torch.stack([each.any(1) for each in tables.values()], 1)}


class HeldOutLosses(Statistic):
    """For each shared stack, each strength's loss on the rows that it didn't see, and those rows."""

    name, consent = "held_out", "study"

    def __call__(self, sites: Sites) -> Computed:
        proxies, sums = sites.proxies, dict[str, torch.Tensor]()
        own = [list(sites.agreement.sites).index(name) for name in sites.names]
        for index, losses in proxies.held_out_losses.items():
            if (stack := proxies.proxies.stacks[index]).signature.shared:
                rows = proxies.site_rows(stack)[:, own].T
                finite = losses.nan_to_num(LARGEST_LOSS).clamp(max=LARGEST_LOSS)  # a strength may have diverged
                sums |= {f"{index}/loss": finite.transpose(0, 1) * rows[..., None], f"{index}/rows": rows}
        return sums


class KindMoments(Statistic):
    """Of the encoder's scores, about the nearest of the `centres`."""

    name, consent = "kinds", "study"

    column: str
    centres: list[list[float]]

    def __call__(self, sites: Sites) -> Computed:
        image = sites.image(self.column)
        found = moments(image.scores, image.dataset.present, torch.tensor(self.centres))
        return {name: Sum(each, found.counts) for name, each in found._asdict().items()}


class EncoderGains(Statistic):
    """How much better held-out rows are predicted with their pictures."""

    name, consent = "encoder_gains", "study"

    column: str

    def __call__(self, sites: Sites) -> Computed:
        gain, squares, rows = sites.image(self.column).gains()
        return {"gain": Sum(gain, rows), "squares": Sum(squares, rows)}


def _is_count(value: object, most: int) -> bool:
    return type(value) is int and 0 <= value <= most

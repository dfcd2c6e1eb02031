"""The statistics of the stages before the causal models: what discovery and training decide by."""

from typing import Any

import pandas as pd
import torch
from torch.nn.functional import one_hot

from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Described, Statistic, Sum, Sums
from fedcm_lightning.images.kinds import moments, nearest
from fedcm_lightning.models.rows import in_order
from fedcm_lightning.privacy.counts import exact_counts
from fedcm_lightning.tables.discovery import summary_of
from fedcm_lightning.training.callbacks import LARGEST_LOSS
from fedcm_lightning.training.tuning import is_held_out


class Covariances(Statistic):
    """What `anchored` discovers a graph from."""

    name, consent, leaves_as = "covariances", "discovery", "description"
    precedes_agreement = True

    def __call__(self, sites: Sites) -> Computed:
        def summary(site: str, table: pd.DataFrame) -> dict[str, Any] | None:
            """With hardly more rows than columns, the cross-products come close to giving the rows."""
            people = sites.people_at[site]
            if people.fewest > 1 and people.count < people.fewest + table.shape[1]:
                return None
            return summary_of(sites.settings, site, table, people.rows_for_enough)

        return {"covariances": Described([summary(site, table) for site, table in sites.as_read.items()])}


class TableCounts(Statistic):
    """The tables of a private study's discrete mechanisms. A row adds 1 to one cell of each."""

    name, consent = "counts", "study"

    def __call__(self, sites: Sites) -> Computed:
        assert sites.plan is not None
        own = [exact_counts(sites.plan, table) for table in sites.tables.values()]
        tables = (torch.stack(each) for each in zip(*own, strict=True))
        everyone = torch.ones(len(own))
        counts = {str(index): Sum(each, each, bound=1.0) for index, each in enumerate(tables)}
        return counts | {"sites": Sum(everyone, everyone, bound=0.0)}

    def multiplier(self, sites: Sites) -> float | None:
        return sites.plan.noise.counts if sites.plan and sites.plan.tables else None

    def sent(self, sites: Sites, sums: Sums) -> None:
        sites.released_counts = sums


class HeldOutLosses(Statistic):
    """For each shared stack, each strength's loss on the rows that it didn't see, and those rows."""

    name, consent = "held_out", "study"

    def __call__(self, sites: Sites) -> Computed:
        proxies, sums = sites.proxies, dict[str, Sum]()
        own = [list(sites.agreement.sites).index(name) for name in sites.names]
        held = (is_held_out(each[:, 0]) & (each[:, 1] > 0) for each in proxies.design)
        people = in_order([*map(sites.people, held, proxies.identity)], proxies.rows.groups)
        for index, losses in proxies.held_out_losses.items():
            if (stack := proxies.proxies.stacks[index]).signature.shared:
                rows = proxies.site_rows(stack)[:, own].T
                finite = losses.nan_to_num(LARGEST_LOSS).clamp(max=LARGEST_LOSS)  # a strength may have diverged
                found = {"loss": finite.transpose(0, 1) * rows[..., None], "rows": rows}
                sums |= {f"{index}/{key}": Sum(each.cpu(), people) for key, each in found.items()}
        return sums


class KindMoments(Statistic):
    """Of the encoder's scores, about the nearest of the `centres`."""

    name, consent = "kinds", "study"

    column: str
    centres: list[list[float]]

    def __call__(self, sites: Sites) -> Computed:
        image = sites.image(self.column)
        centres, present = torch.tensor(self.centres), image.dataset.present
        members = one_hot(nearest(image.scores, centres), len(centres)).mT * present[:, None]
        found, people = moments(image.scores, present, centres), sites.people(members, sites.identity_as_read)
        return {name: Sum(each, people) for name, each in found._asdict().items()}


class EncoderGains(Statistic):
    """How much better held-out rows are predicted with their pictures."""

    name, consent = "encoder_gains", "study"

    column: str

    def __call__(self, sites: Sites) -> Computed:
        gain, squares, rows = sites.image(self.column).gains()
        people = sites.people_at_least(rows)
        return {"gain": Sum(gain, people), "squares": Sum(squares, people)}

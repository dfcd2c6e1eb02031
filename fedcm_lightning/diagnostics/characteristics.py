"""Table 1: each arm's covariates as they were recorded, with no cell filled in."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field

from fedcm_lightning.diagnostics.cohort import OfArms
from fedcm_lightning.estimators.selection import arms_of
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Counts, Subject, Sum
from fedcm_lightning.models.rows import tally
from fedcm_lightning.tables import Discrete, Numeric
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.types.period import FIRST, period_of

MOST_LEVELS = 12
SCORES = np.linspace(-2.1, 2.1, 15)  # the normal scores at which a number's bins end


class Characteristic(NamedTuple):
    """Arrays lead with the arms. A number has its `moments` and `quartiles`, and a level its `counts`."""

    column: str
    label: str
    missing: np.ndarray
    counts: np.ndarray | None = None  # and those of all the recorded levels
    moments: np.ndarray | None = None  # the mean and the standard deviation
    quartiles: np.ndarray | None = None


class Characteristics(OfArms):
    name = "characteristics"

    treatments: tuple[str, ...] = Field(min_length=1)

    def subject(self) -> Subject:
        found = super().subject()
        return found._replace(treatments=tuple(dict.fromkeys([*found.treatments, *self.treatments])))

    def __call__(self, sites: Sites) -> Computed:
        trained, arms, found = sites.trained, arms_of(sites, self.settings, self.given), dict[str, Sum]()
        others = arms_of(sites, [{}], ()) - arms.sum(1, keepdim=True)
        for name in self.columns(sites.agreement):
            column, cells = sites.agreement.schema[name], trained.seen[:, :, trained.rows.columns.index(name)].double()
            known, values = arms * ~cells.isnan(), cells.nan_to_num()
            # Taken from the totals that the summaries give, the arms' sums would show a few who are in neither.
            parts = sites.people(torch.cat([known, others * ~cells.isnan()], 1))
            if isinstance(column, Numeric):
                powers = torch.cat([torch.ones_like(values), values, values.square()], 1) * trained.sizes
                found[f"{name}/moments"] = Sum(known.double() @ powers.mT, sites.people(known.sum(1)), parts)
                edges = torch.tensor((bin_edges(column) - column.mean) / column.std)
                values, size = torch.bucketize(values.contiguous(), edges[1:-1]), len(edges) - 1
            else:
                size = len(column.levels)
            places = values.long().where(~cells.isnan(), size)
            people = sites.people_at_least(tally(places, arms.double(), size + 1))
            found[name] = Counts(tally(places, arms * trained.sizes, size + 1), people, people.flatten(1))
        return found

    def columns(self, agreement: Agreement) -> list[str]:
        """The outcome's and the treatments' causes that the treatments can't change."""
        graph, schema, period = agreement.graph, agreement.schema, period_of(agreement.schema)
        treated = {*map(graph.node_of, self.treatments)}
        nodes = graph.ancestors([graph.node_of(self.outcome.column), *treated]) - graph.descendants(treated)
        unlisted = {self.outcome.column, *schema.scores, *((FIRST, period.name, *period.sources) if period else ())}
        return [
            name
            for name, column in schema.items()
            if graph.node_of(name) in nodes and name not in unlisted
            if isinstance(column, Numeric | Discrete) and column.kind not in ("image", "date")
        ]

    def read(self, federation: Federation) -> Iterator[Characteristic]:
        if not (names := self.columns(federation.agreement)):
            return
        sums = {key: each.numpy() for key, each in federation.total(self).items()}
        for name in names:
            column, counts, missing = federation.agreement.schema[name], sums[name][:, :-1], sums[name][:, -1].round()
            if isinstance(column, Numeric):
                people, total, squares = np.where(sums[f"{name}/moments"][:, :1] > 1, sums[f"{name}/moments"], np.nan).T
                spread = np.sqrt((squares - total**2 / people).clip(min=0) / (people - 1)) * column.std
                moments = np.c_[total / people * column.std + column.mean, spread]
                quartiles = np.stack([_quartiles(column, each) for each in counts])
                yield Characteristic(name, "", missing, None, moments, quartiles)
                continue
            for level in sorted(np.argsort(-counts.sum(0), kind="stable")[:MOST_LEVELS]):
                yield Characteristic(name, str(column.levels[level]), missing, np.c_[counts[:, level], counts.sum(1)])


def bin_edges(column: Numeric) -> np.ndarray:
    """The agreed moments or quantiles set them, so that no real extreme shows."""
    edges = np.interp(SCORES, column.knot_scores, column.knots) if column.knots else column.mean + column.std * SCORES
    edges = np.r_[2 * edges[0] - edges[2], edges, 2 * edges[-1] - edges[-3]]
    edges = np.r_[edges, 0.0, 1e-6 * column.std] if column.zero_spike and not column.integer else edges
    edges = edges.clip(
        *(each if each is not None else end for each, end in ((column.low, -np.inf), (column.high, np.inf)))
    )
    return np.unique(np.r_[np.round(edges) - 0.5, np.round(edges[-1]) + 0.5] if column.integer else edges)


def _quartiles(column: Numeric, counts: np.ndarray) -> np.ndarray:
    """Within a bin, values are taken to be spread evenly."""
    if not counts.any():
        return np.full(3, np.nan)
    found = np.interp([0.25, 0.5, 0.75], np.r_[0, counts.cumsum()] / counts.sum(), bin_edges(column))
    return found.round() if column.integer else np.where(np.abs(found) <= 1e-6 * column.std, 0, found)

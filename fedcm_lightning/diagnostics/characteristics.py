"""Table 1: each arm's covariates as they were recorded, with no cell filled in."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from scipy.special import ndtri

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
KEPT = 2 / 3  # of an arm's people, in its rounded histogram
FEWEST_BINS, MOST_BINS, ROWS_PER_BIN = 4, 16, 40  # so that few bins of an arm are small enough to be rounded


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
                edges = torch.tensor((_edges(column, sites.agreement) - column.mean) / column.std)
                values, size = torch.bucketize(values.contiguous(), edges[1:-1]), len(edges) - 1
            else:
                size = len(column.levels)
            places = values.long().where(~cells.isnan(), size)
            people = sites.people_in(places, arms, size + 1)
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
                edges = _edges(column, federation.agreement)
                quartiles = np.stack(
                    [_quartiles(column, edges, each, known) for each, known in zip(counts, people, strict=True)]
                )
                yield Characteristic(name, "", missing, None, moments, quartiles)
                continue
            for level in sorted(np.argsort(-counts.sum(0), kind="stable")[:MOST_LEVELS]):
                yield Characteristic(name, str(column.levels[level]), missing, np.c_[counts[:, level], counts.sum(1)])


def _edges(column: Numeric, agreement: Agreement) -> np.ndarray:
    """Of bins with about equal shares. The agreed moments or quantiles set them, so that no real extreme shows."""
    rows = agreement.rows // (period.count if (period := period_of(agreement.schema)) else 1)
    bins = 4 * round(min(MOST_BINS, max(FEWEST_BINS, rows / ROWS_PER_BIN)) / 4)
    scores = ndtri(np.linspace(0, 1, bins + 1).clip(0.1 / bins, 1 - 0.1 / bins))
    edges = np.interp(scores, column.knot_scores, column.knots) if column.knots else column.mean + column.std * scores
    edges = np.r_[edges, 0.0, 1e-6 * column.std] if column.zero_spike and not column.integer else edges
    edges = edges.clip(
        *(each if each is not None else end for each, end in ((column.low, -np.inf), (column.high, np.inf)))
    )
    return np.unique(np.r_[np.round(edges) - 0.5, np.round(edges[-1]) + 0.5] if column.integer else edges)


def _quartiles(column: Numeric, edges: np.ndarray, counts: np.ndarray, people: float) -> np.ndarray:
    """Within a bin, values are taken to be spread evenly. There are none if rounding lost many `people`."""
    if not counts.sum() > KEPT * people:
        return np.full(3, np.nan)
    found = np.interp([0.25, 0.5, 0.75], np.r_[0, counts.cumsum()] / counts.sum(), edges)
    return found.round() if column.integer else np.where(np.abs(found) <= 1e-6 * column.std, 0, found)

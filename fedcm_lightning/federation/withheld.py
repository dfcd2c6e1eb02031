"""The cells that the sites' summaries withhold, as sums over the sites, and the columns that those sums describe."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from fedcm_lightning.data.sources import final_outcomes
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.summaries import (
    QUANTITY,
    Labels,
    OfColumns,
    Summary,
    columns_at,
    squared_bound,
    summary_noise,
)
from fedcm_lightning.gate.coarsening import Column, outline
from fedcm_lightning.gate.statistic import Computed, Counts, Sum, Tallied
from fedcm_lightning.privacy.reading import CLIPPED
from fedcm_lightning.tables import Discrete, SiteSummary
from fedcm_lightning.tables.checks import SMALL_SITE
from fedcm_lightning.tables.columns import Declared
from fedcm_lightning.tables.declared import declared_type
from fedcm_lightning.tables.harmonisation import are_levels
from fedcm_lightning.tables.labels import Level
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.summary import ColumnSummary, Remainder
from fedcm_lightning.tables.time_grid import TIMES

BEYOND_NOISE = 4.5  # standard deviations
_FLAGS = ("negative", "above_one", "fractional", "zeros", "beside_zero", "mixed")

Sized = tuple[np.ndarray, np.ndarray]  # sums, and the people behind each


class Withheld(OfColumns):
    """For each column: the cells with each named label, with another and with none; and the moments of numbers.

    A number's moments are its count, its gaps, and the sums of u and 2u² - 1, where u runs from -1 to 1 over any
    declared range. Under a budget that is all, and a clipped cell counts among the gaps too.
    """

    name = "withheld"

    def __call__(self, sites: Sites) -> Computed:
        found = {}
        for name in self.named:
            declared = declared_type(name, sites.settings.dataset.types)
            own = [(self._bounded if sites.gate.noisy else self._sums)(sites, site, name) for site in sites.names]
            for key in own[0]:
                value, people = (torch.from_numpy(np.stack(each)) for each in zip(*(e[key] for e in own), strict=True))
                bound = (2.0 if declared.numeric else 1.0) if sites.gate.noisy else math.inf
                found[f"{name}/{key}"] = (Counts if key == "times" else Sum)(value, people, bound=bound)
        return found

    def multiplier(self, sites: Sites) -> float:
        types = sites.settings.dataset.types
        return summary_noise(types, sites.settings.privacy) / math.sqrt(squared_bound(types))

    def _sums(self, sites: Sites, site: str, name: str) -> dict[str, Sized]:
        declared, nobody = declared_type(name, sites.settings.dataset.types), sites.people_at[site][:0]
        column = columns_at(sites, site).get(name) or Column(pd.Series([], dtype=float), nobody, declared)
        summary, withheld = self.coarse(sites, site).get(name, (column.exact, np.zeros(0, bool)))
        gaps = column.gaps if summary.gaps_rounded else nobody
        codes, labels, theirs = np.zeros(0, int), list[Level](), nobody
        if column.labels is not None and name not in self.quantities and withheld.any():
            own = withheld[rows := column.labels.index.to_numpy()]
            codes, labels, theirs = column.tally.codes[own], column.tally.levels, column.people[rows[own]]
        levels = _level_counts(self.named[name], codes, labels, theirs, gaps)
        if declared.type == "survival":
            return {"levels": levels} | _times(column, summary)
        numbers = column.numbers
        values, people = (np.zeros(0), nobody) if numbers is None else (numbers[withheld], column.people[withheld])
        mixed = column.people if withheld.any() and not declared.image and column.cells.nunique() > 1 else nobody
        moments = _moments(values, declared, 0), np.array(people.count)
        groups = [values < 0, values > 1, values % 1 > 0, values == 0, np.abs(values) == 1]
        return {"levels": levels, "moments": moments, "flags": _sizes([*(people[each] for each in groups), mixed])}

    def _bounded(self, sites: Sites, site: str, name: str) -> dict[str, Sized]:
        declared, table = declared_type(name, sites.settings.dataset.types), sites.tables[site]
        cells = table[name] if name in table else pd.Series([], dtype=float)
        present, people = cells.notna().to_numpy(), People.one_each(len(cells))
        if not declared.numeric:
            codes, labels = cells[present].factorize()
            return {"levels": _level_counts(self.named[name], codes, labels, people[present], people[~present])}
        gaps = int((~present).sum()) + table.attrs.get(CLIPPED, {}).get(name, 0)
        values = cells[present].to_numpy(np.float64).clip(declared.low, declared.high)
        return {"moments": (_moments(values, declared, gaps), np.array(len(cells)))}


def _level_counts(named: Sequence[Level], codes: np.ndarray, labels: Iterable, people: People, gaps: People) -> Sized:
    column = Discrete("", "categorical", tuple(named), None)
    places = np.array([len(named) if (at := column.index(each)) is None else at for each in labels], int)[codes]
    sizes = np.bincount(places, minlength=len(named) + 1)
    return np.append(sizes, len(gaps.numbers)), np.append(people.in_groups(places, len(sizes)), gaps.count)


def _moments(values: np.ndarray, declared: Declared, gaps: int) -> np.ndarray:
    centre, radius = _span(declared)
    scaled = (values - centre) / radius
    return np.array([len(values), gaps, scaled.sum(), (2 * np.square(scaled) - 1).sum()])


def _span(declared: Declared) -> tuple[float, float]:
    if declared.low is None or declared.high is None:
        return 0.0, 1.0
    return (declared.low + declared.high) / 2, (declared.high - declared.low) / 2


def _sizes(groups: Sequence[People]) -> Sized:
    return np.array([len(each.numbers) for each in groups]), np.array([each.count for each in groups])


def _times(column: Column, summary: ColumnSummary) -> dict[str, Sized]:
    """Beyond each of `TIMES`: the events in no group, and a small site's rows. And the entries by it."""
    times, entries = np.array([(each.time, each.entry) for each in column.cells]).reshape(-1, 2).T
    events = np.array([each.cause is not None for each in column.cells], bool)

    def beyond(values: np.ndarray, rows: np.ndarray, limits: np.ndarray) -> list[np.ndarray]:
        latest = pd.Series(values[rows], dtype=float).groupby(column.people.numbers[rows]).max().to_numpy()
        return [len(each) - np.sort(each).searchsorted(limits, "right") for each in (values[rows], latest)]

    limits = np.r_[-1, TIMES]
    counts = [
        beyond(times, events & (not summary.means), limits),
        beyond(times, np.full(len(times), not summary.mean or column.people.count < SMALL_SITE), limits),
        beyond(-entries, np.full(len(times), True), np.nextafter(-limits, -np.inf)),
    ]
    flags = {
        "fractional": (times % 1 > 0) & (summary.whole or not summary.mean),
        "zeros": ~events & (not summary.zeros),
    }
    groups = [column.people[flags.get(name, np.zeros(len(times), bool))] for name in _FLAGS]
    return {"times": (np.array(counts)[:, 0], np.array(counts)[:, 1]), "flags": _sizes(groups)}


class Summaries(NamedTuple):
    """Each site's summary, and by column what they tell only together."""

    sites: dict[str, SiteSummary]
    rest: dict[str, Remainder]


def summarised(federation: Federation) -> Summaries:
    types, private = federation.settings.dataset.types, federation.settings.private
    tallies = _declared_labels(federation) if private else federation.tally(Labels())
    named = {name: [each for each in tally.counts if each != QUANTITY] for name, tally in tallies.items()}
    last = final_outcomes(federation.settings)
    quantities = [
        name for name, each in tallies.items() if _is_quantity(each, declared_type(name, types), name in last)
    ]
    released = federation.by_site(Summary(named=named, quantities=[] if private else quantities))
    sites = {
        site: _with_rows(SiteSummary.from_dict(each), max(1, round(float(rows))))
        for site, each, rows in zip(released.sites, released.described["summary"], released["rows"], strict=True)
    }
    lacking = {
        name: [each.columns[name] for each in sites.values() if each.observed(name)]
        for name in named
        if any(_withholds(each.columns[name]) for each in sites.values() if each.observed(name))
    }
    if not lacking:
        return Summaries(sites, {})
    sums = federation.total(Withheld(named=named, quantities=[] if private else quantities))
    noise = summary_noise(types, federation.settings.privacy) * math.sqrt(len(sites)) if private else 0.0
    rest = {}
    for name, parts in lacking.items():
        own = {key: sums.get(f"{name}/{key}", torch.zeros(6)).numpy() for key in ("levels", "moments", "flags")}
        declared, tally = declared_type(name, types), tallies[name]
        rest[name] = _remainder(own, parts, [] if name in quantities else named[name], declared, noise)
        unnamed = name not in quantities and bool(tally.others or tally.counts.get(QUANTITY))
        rest[name] = replace(rest[name], unnamed=unnamed, **_shape(sums.get(f"{name}/times"), rest[name]))
        gaps = own["moments"][1] if private and declared.numeric else own["levels"][-1]
        sites = _with_gaps(sites, name, round(gaps) if gaps > BEYOND_NOISE * noise else 0, private)
    return Summaries(sites, rest)


def _declared_labels(federation: Federation) -> dict[str, Tallied]:
    declared = {name: declared_type(name, federation.settings.dataset.types) for name in federation.columns or ()}
    return {
        name: Tallied(dict.fromkeys((each.levels or (0, 1)) if each.discrete else (), 1), 0)
        for name, each in declared.items()
    }


def _is_quantity(tally: Tallied, declared: Declared, is_outcome: bool) -> bool:
    """Whether, if the column holds numbers, they are no levels."""
    if declared.discrete or declared.sources:
        return False
    counts = {level: each for level, each in tally.counts.items() if level != QUANTITY}
    if any(isinstance(level, str) for level in counts):
        return False
    others = tally.others + tally.counts.get(QUANTITY, 0)
    return not are_levels({float(level): each for level, each in counts.items()}, others, declared, is_outcome)


def _withholds(part: ColumnSummary) -> bool:
    return bool(part.withheld or part.gaps_rounded or part.type == "survival")


def _with_rows(summary: SiteSummary, rows: int) -> SiteSummary:
    """Under a budget, a summary says nothing of its size, and the noisy count stands in."""
    if summary.rows == rows:
        return summary
    return SiteSummary(
        rows, {name: replace(each, observed=rows, withheld=rows) for name, each in summary.columns.items()}
    )


def _remainder(
    sums: Mapping[str, np.ndarray],
    parts: Sequence[ColumnSummary],
    named: Sequence[Level],
    declared: Declared,
    noise: float,
) -> Remainder:
    """The moments only set the column's scale, so a variance that is lost in the noise is put at the noise's level."""
    behind = [each for each in parts if each.withheld] or parts
    form: dict = outline(behind[0]) | {"numeric": all(each.numeric for each in behind), "ordered": False}
    counts = np.rint(sums["levels"][: len(named)]).clip(min=0).astype(int)
    flags, (cells, _, first, second) = dict(zip(_FLAGS, sums["flags"].tolist(), strict=True)), sums["moments"][:4]
    fields: dict = {
        "observed": max(round(cells), int(counts.sum()), bool(noise), declared.image or declared.wide),
        "levels": [*named],
        "counts": counts.tolist(),
        "merged": 0 if noise or not named else round(sums["levels"][len(named)]),
        "whole": declared.type == "count" if noise else not flags.pop("fractional"),
        **{name: bool(flags[name]) for name in ("negative", "above_one", "mixed")},
        **{name: round(flags[name]) for name in ("zeros", "beside_zero")},
    }
    if form["numeric"] and (cells := max(cells, noise)):
        (centre, radius), limit = _span(declared), 1.0 if noise else math.inf
        mean = float(np.clip(first / cells, -limit, limit))
        variance = float(np.clip((second / cells + 1) / 2 - mean**2, noise / cells / 2, limit))
        fields |= {
            "mean": centre + radius * mean,
            "variance": radius**2 * variance * (variance > 1e-13 * (1 + mean**2)),
        }
    elif form["numeric"] and counts.any():
        values = np.repeat(np.array(named, float), counts)
        fields |= {"mean": values.mean(), "variance": values.var()}
    fields["mixed"] |= bool(noise)
    return Remainder(**form | fields)


def _shape(beyond: torch.Tensor | None, rest: Remainder) -> dict:
    """Of times to an event, from `_times`."""
    if beyond is None:
        return {}
    events, rows, entered = beyond.round().long().numpy()
    sizes, last = -np.diff(events), TIMES[min(len(TIMES), int((rows > 0).sum())) - 1] if rows.any() else 0.0
    shape = {"means": TIMES[sizes > 0].tolist(), "sizes": sizes[sizes > 0].tolist(), "mean": float(last)}
    shape["earliest"] = float(TIMES[max(0, int((entered > 0).argmax()) - 2)])
    return shape | {"observed": max(rest.observed, int(events[0]), int(rows[0]), rest.zeros, int(entered.any()))}


def _with_gaps(sites: dict[str, SiteSummary], name: str, gaps: int, private: bool) -> dict[str, SiteSummary]:
    """The sites that didn't tell how many of the column's cells they miss share out the `gaps` of all of them."""
    parts = {site: each.columns[name] for site, each in sites.items() if each.observed(name)}
    silent = {site: sites[site].rows for site, each in parts.items() if private or each.gaps_rounded}
    if not gaps or not silent:
        return sites
    shares = np.diff(np.rint(np.r_[0, np.cumsum([*silent.values()])] / sum(silent.values()) * gaps)).astype(int)
    for (site, rows), share in zip(silent.items(), shares.tolist(), strict=True):
        part, observed = parts[site], max(1, rows - share)
        withheld = observed if part.withheld >= part.observed else min(part.withheld, observed - 1)
        part = replace(part, observed=observed, withheld=withheld, gaps_rounded=False)
        sites = sites | {site: replace(sites[site], columns={**sites[site].columns, name: part})}
    return sites

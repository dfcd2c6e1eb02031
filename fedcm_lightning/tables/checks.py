"""The check before training: what each site has, and where the sites disagree. It sees summaries only."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from fedcm_lightning.findings import Finding
from fedcm_lightning.tables.columns import ColumnType, Parts
from fedcm_lightning.tables.labels import as_level, is_placeholder, listing
from fedcm_lightning.tables.summary import ColumnSummary, SiteSummary, counted_as_codes, described_parts

if TYPE_CHECKING:
    from fedcm_lightning.tables.types.discrete import Discrete

FALSE_ALARMS = 1e-3  # per kind of test, over all columns, sites and levels
_UNIT_RATIO = 1.8  # just under pounds to kilograms
_CENTRED_RATIO = 5.0
_FEWEST_VALUES = 5
RARE = 0.25  # of all the cells
SMALL_SITE = 40  # rows
_SITES_SHOWN = 8


@dataclass(frozen=True, eq=False)
class Check:
    """`table` has a row per column: its type, then its missing share at each site."""

    table: pd.DataFrame
    flags: list[Finding]
    rows: int
    missing_cells: int
    exact: bool  # or else `missing_cells` is an upper limit

    def __str__(self) -> str:
        shares = self.table.iloc[:, 1:]
        sites, cells = shares.shape[1], self.rows * len(self.table)
        if sites > _SITES_SHOWN:
            shares = pd.DataFrame({"median site": shares.median(axis=1), "worst site": shares.max(axis=1)})
        types = self.table.iloc[:, 0]
        shown = pd.concat([types.str.ljust(types.str.len().max()), shares.map(_percent)], axis=1)
        return "\n".join(
            [
                f"{self.rows:,} rows at {sites:,} site{'s' * (sites != 1)}. {'' if self.exact else 'Up to '}"
                f"{self.missing_cells:,} of {cells:,} cells "
                "are missing; no row is dropped or filled. Types and missing shares:",
                shown.to_string(justify="left"),
                *(f"! {flag}" for flag in self.flags),
            ]
        )


def check(summaries: Mapping[str, SiteSummary], schema: Mapping[str, ColumnType]) -> Check:
    """Each column's type and missing share per site, and the disagreements that chance doesn't explain."""
    rows = pd.Series({site: summary.rows for site, summary in summaries.items()})
    missing = pd.DataFrame(
        {site: [summary.rows - summary.observed(name) for name in schema] for site, summary in summaries.items()},
        index=list(schema),
    )
    types = pd.Series({name: column.describe() for name, column in schema.items()}, name="type")
    alpha = FALSE_ALARMS / (len(schema) * len(summaries))
    flags = [
        Finding("tables_disagree", f'"{name}" {flag}', [name], _behind(summaries, name))
        for name, column in schema.items()
        for flag in _flags(column, summaries, alpha)
    ]
    if repeated := {site: each.repeated for site, each in summaries.items() if each.repeated}:
        flags.append(
            Finding(
                "repeated_rows",
                f"{sum(repeated.values()):,} rows at {listing(repeated)} repeat another. If they were exported twice, "
                "remove them: they make intervals too narrow. If they are one person's visits, name the person's "
                "column in dataset.cluster.",
                sites=repeated,
            )
        )
    exact = not any(column.gaps_rounded for summary in summaries.values() for column in summary.columns.values())
    table = pd.concat([types, missing / rows], axis=1)
    return Check(table, flags, int(rows.sum()), int(missing.to_numpy().sum()), exact)


def _behind(summaries: Mapping[str, SiteSummary], name: str) -> list[str]:
    """A comparison tells something of each site that has the column."""
    return [site for site, summary in summaries.items() if summary.observed(name)]


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def _flags(column: ColumnType, summaries: Mapping[str, SiteSummary], alpha: float) -> Iterator[str]:
    parts = described_parts(summaries, column.name)
    if absent := [site for site in summaries if not summaries[site].observed(column.name)]:
        yield f"is absent or empty at {listing(absent)}. If it has another name there, use dataset.rename."
    if wild := {site: part for site, part in parts.items() if part.wild}:
        codes = sorted({as_level(code) for part in wild.values() for code in part.codes})
        yield (
            f"has wild values at {listing(wild)}{f' (such as {listing(codes)})' if codes else ''}, far beyond its "
            f"others. Such cells, at most {sum(part.wild for part in wild.values()):,} in all, are taken as missing. "
            "If they are real, declare the column's type in dataset.types."
        )
    if extreme := [site for site, part in parts.items() if part.extreme]:
        yield (
            f"has a few values far beyond its others at {listing(extreme)}. They are kept, and weigh heavily in any "
            "effect on it. If they are mistakes, correct them, or list them in dataset.missing_in. If they are real, "
            "declare the column's type in dataset.types."
        )
    yield from column.flags(parts, alpha) if parts else ()


def level_flags(column: "Discrete", parts: Parts, alpha: float) -> Iterator[str]:
    counts = _level_counts(column, parts)
    yield from _codings(column, parts, counts, alpha)
    yield from _reversed(column, list(parts), counts, alpha)
    yield from _odd_labels(column, counts.sum(axis=0))


def number_flags(parts: Parts, alpha: float) -> Iterator[str]:
    yield from _constant(parts, alpha)
    yield from _zeros(parts, alpha)
    yield from _units(parts, alpha)
    if len(printed := {part.unit.casefold(): site for site, part in parts.items() if part.unit}) > 1:
        units = " but ".join(f'in {parts[site].unit} at "{site}"' for site in list(printed.values())[:2])
        yield f"is printed {units}, and is not converted. If these differ, convert them in the table."
    if not all(part.levels for part in parts.values()) and counted_as_codes(parts):
        yield "is taken as a quantity, but looks like codes at some sites. If so, declare it categorical."


def _level_counts(column: "Discrete", parts: Parts) -> np.ndarray:
    """(sites, levels); a site that sent no counts has a row of zeros."""
    counts = np.zeros((len(parts), len(column.levels)))
    for row, part in zip(counts, parts.values(), strict=True):
        for level, count in zip(part.levels, part.counts, strict=True):
            if (index := column.index(level)) is not None:
                row[index] += count
    return counts


def _log_chance_of_none(marked: np.ndarray, drawn: np.ndarray, total: float) -> np.ndarray:
    """The log probability that `drawn` of `total` rows, taken at random, miss all of the `marked` ones."""
    ways = special.gammaln(total - marked + 1) - special.gammaln(np.maximum(total - marked - drawn, 0) + 1)
    return ways - special.gammaln(total + 1) + special.gammaln(total - drawn + 1)


def _gaps(counts: np.ndarray, parts: Parts, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Which levels a site lacks, and which it alone has, beyond chance; both (sites, levels).

    The cells that a site withholds may all be of such a level. If that is rare anyway, they are taken to be.
    """
    sizes, totals, total = counts.sum(axis=1, keepdims=True), counts.sum(axis=0), max(1.0, counts.sum())
    level, withheld = alpha / counts.shape[1], np.array([[part.withheld] for part in parts.values()])
    is_rare = totals / total < RARE

    def unlikely(drawn: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        so_few = special.bdtr(hidden, drawn.astype(int) + hidden, totals / total) < level
        return np.where(hidden > 0, so_few, _log_chance_of_none(totals, drawn, total) < math.log(level))

    lacks = (counts == 0) & unlikely(sizes, withheld) & (~is_rare | (withheld == 0))
    return lacks, (counts == totals) & unlikely(total - sizes, withheld.sum() - withheld)


def _codings(column: "Discrete", parts: Parts, counts: np.ndarray, alpha: float) -> Iterator[str]:
    numeric = np.array([part.numeric for part in parts.values()])
    in_common = counts[numeric].any(axis=0) & counts[~numeric].any(axis=0)
    if column.scores is None and 0 < numeric.sum() < len(parts) and not in_common.any():
        numbers = [site for site, part in parts.items() if part.numeric]
        yield f"holds numbers at {listing(numbers)} and labels elsewhere. Align them with dataset.per_site and recode."
        return
    levels = np.array(column.levels, dtype=object)
    findings: dict[str, list[str]] = {}
    for site, seen, lacks, alone in zip(parts, counts > 0, *_gaps(counts, parts, alpha), strict=True):
        if alone.any():
            finding = f"has {listing(levels[alone])} only at {{}}"
        elif lacks.any() and seen.sum() == 1:
            if parts[site].observed < SMALL_SITE and parts[site].observed < counts.sum() / 20:
                continue  # sites differ in their shares too, so a small one among many may well have one level
            finding = f"is constant ({listing(levels[seen])}) at {{}}"
        elif lacks.any():
            finding = f"is never {listing(levels[~seen])} at {{}}, where it takes {listing(levels[seen])}"
        else:
            continue
        findings.setdefault(finding, []).append(site)
    for finding, sites in findings.items():
        yield f"{finding.replace('{}', listing(sites), 1)}. If the coding differs, use recode in dataset.per_site."


def _reversed(column: "Discrete", sites: list[str], counts: np.ndarray, alpha: float) -> Iterator[str]:
    """Sites where a binary column's two levels have each other's shares."""
    if column.kind != "binary" or len(sites) < 2 or not (counts.sum(axis=1) > 0).all():
        return
    sizes, total = counts.sum(axis=1), counts.sum()
    here, elsewhere = counts[:, 1] / sizes, (counts[:, 1].sum() - counts[:, 1]) / (total - sizes)
    # Hoeffding's bound on the difference of two shares.
    unlikely = 2 * np.exp(-2 * (here - elsewhere) ** 2 * sizes * (total - sizes) / total) < alpha
    mirrored = np.abs(here + elsewhere - 1) < 0.05 + 1 / np.sqrt(np.minimum(sizes, total - sizes))
    for index in np.flatnonzero(unlikely & mirrored & (np.abs(here - elsewhere) > 0.5) & (counts > 0).all(axis=1)):
        yield (
            f'is {listing(column.levels[1:])} in {here[index]:.0%} of the rows at "{sites[index]}" and in '
            f"{elsewhere[index]:.0%} elsewhere. If the coding is reversed, use recode in dataset.per_site."
        )


def _odd_labels(column: "Discrete", totals: np.ndarray) -> Iterator[str]:
    """Labels that probably mean a missing cell, or are slips of the finger."""
    labels = {level: total for level, total in zip(column.levels, totals, strict=True) if isinstance(level, str)}
    abbreviations = all(re.fullmatch(r"[A-Z]{2,5}", label) for label in labels)
    for label, total in labels.items():
        if is_placeholder(label) and label.casefold() != "none" and not abbreviations:
            yield f'has a category "{label}". If that means a missing cell, list it in dataset.missing.'
        elif 0 < total < totals.max() / 50 and len(labels) <= 30 and not re.search(r"\d", label):
            common = [other for other in labels if labels[other] > 50 * total]
            for meant in get_close_matches(label, common, n=1, cutoff=0.8):
                yield f'has a rare label "{label}". If it is a misspelling of "{meant}", use dataset.recode.'


def _constant(parts: Parts, alpha: float) -> Iterator[str]:
    lacks, _ = _gaps(_zero_counts(parts), parts, alpha)
    for (site, part), lacks_nonzero in zip(parts.items(), lacks[:, 1], strict=True):
        # Whole numbers and zeros repeat by chance at a small site.
        enough = part.observed >= _FEWEST_VALUES * (4 if part.whole else 1) if part.mean else lacks_nonzero
        if part.variance == 0 and enough:
            yield f'is constant ({part.mean:g}) at "{site}". If that means not measured, use dataset.missing_in.'


def _zero_counts(parts: Parts) -> np.ndarray:
    return np.array([[part.zeros, max(0, part.nonzero)] for part in parts.values()], dtype=np.float64)


def _zeros(parts: Parts, alpha: float) -> Iterator[str]:
    """Zeros that lie far below all other values, or that only one site has."""
    counts = _zero_counts(parts)
    zeros, others = counts.sum(axis=0)
    if not zeros or others < 4 * _FEWEST_VALUES:
        return
    mean = sum(part.observed * part.mean for part in parts.values()) / others
    square = sum(part.observed * (part.variance + part.mean**2) for part in parts.values()) / others
    distance = mean / math.sqrt(max(square - mean**2, (mean / 100) ** 2, math.ulp(0)))
    by_chance = special.gammainc(zeros, others * special.ndtr(-distance))
    stranded = distance > 3 and by_chance < alpha and sum(part.beside_zero for part in parts.values()) < zeros
    if stranded or _gaps(counts, parts, alpha)[1][:, 0].any():
        sites = [site for site, part in parts.items() if part.zeros]
        yield (
            f"is 0 in {zeros:,.0f} row{'s' * bool(zeros > 1)} at {listing(sites)}, and otherwise around {mean:.3g}. "
            "If 0 means not measured, list it in dataset.missing_in."
        )


def _units(parts: Parts, alpha: float) -> Iterator[str]:
    """Sites whose values are a multiple of those at the site that holds the median row."""
    sized = [(site, part) for site, part in parts.items() if part.nonzero >= _FEWEST_VALUES and part.variance]
    if len(sized) < 2:
        return
    sized.sort(key=lambda each: each[1].log_mean)
    rows = np.cumsum([part.nonzero for _, part in sized])
    usual_site, usual = sized[int(np.searchsorted(rows, rows[-1] / 2))]
    for site, part in sized:
        if _is_rescaled(part, usual, alpha):
            yield (
                f'is about {math.exp(part.log_mean - usual.log_mean):.3g} times as large at "{site}" as at '
                f'"{usual_site}". If the units differ, use multiply in dataset.per_site.'
            )


def _is_rescaled(part: ColumnSummary, usual: ColumnSummary, alpha: float) -> bool:
    """A change of units shifts log|x|, whatever the column's shape, and stretches its spread the same way."""
    shift = part.log_mean - usual.log_mean
    stretch = math.log(part.variance / usual.variance) / 2
    # Near zero, populations that differ in their mean or spread also differ by some factor.
    near_zero = min(part.mean**2 / part.variance, usual.mean**2 / usual.variance) < 2
    centred = near_zero and (part.negative or usual.negative)
    if abs(shift) < math.log(_CENTRED_RATIO if centred else _UNIT_RATIO) or stretch / shift < 1 / 3:
        return False
    error = math.sqrt(max(part.log_variance, usual.log_variance) * (1 / part.nonzero + 1 / usual.nonzero))
    return bool(abs(shift) > -special.stdtrit(part.nonzero + usual.nonzero - 2, alpha / 2) * error)

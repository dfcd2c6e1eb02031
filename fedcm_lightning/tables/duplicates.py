"""Sites that repeat the rows of others: a pooled file, a copy or a large overlap."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fedcm_lightning.tables.labels import level_key, listing
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.sketches import MOST_SUMS, hashed, sketch
from fedcm_lightning.tables.summary import ColumnSummary, SiteSummary

PER_SUM = 5  # different rows, at least, so that the sums can't be solved for them
FEWEST_SUMS = 8
_FALSE_ALARMS = 1e-4
_FEWEST_CHANGES = 20  # from row to row; with fewer, a digest could be undone by trying all tables


def row_traces(table: pd.DataFrame, people: People, key: str) -> dict[str, Any]:
    """The fields of a site's summary by which its rows are compared with other sites'. None rests on a few people."""
    if table.empty or people.count < 4 * max(PER_SUM, people.fewest):
        return {}
    rows = reduce(np.add, (hashed(cells, f"{key} {name}") for name, cells in table.items()))
    counts = np.unique(rows, return_counts=True)[1]
    by_columns = len(rows) * np.prod([_chance_of_a_tie(cells) for _, cells in table.items()], axis=0).mean()
    alike = max(by_columns, people.at_least(int(counts @ (counts - 1))) / len(rows), 2**-7)
    sums = min(len(counts), people.count) // max(PER_SUM, people.fewest)
    # Sites that were dealt the rows of a sorted table may well have the same ones, in the same order.
    changes = int((rows[1:] != rows[:-1]).sum())
    is_telling = alike < 0.1 or changes >= 2 * len(counts) + _FEWEST_CHANGES
    return {
        "sketch": sketch(rows, sums) if sums >= FEWEST_SUMS and alike < 0.5 else [],
        "alike": 2 ** (math.ceil(2 * math.log2(alike)) / 2) if alike < 0.5 else 1.0,
        "digest": hashlib.blake2b(rows.tobytes(), digest_size=5).hexdigest() if is_telling else "",
    }


def _chance_of_a_tie(cells: pd.Series) -> np.ndarray:
    """For each cell, with another row's. A number that doesn't recur still may, where its neighbours are close."""
    codes, distinct = pd.factorize(cells, sort=cells.dtype.kind == "f")
    counts = np.bincount(codes + 1, minlength=len(distinct) + 1).astype(float)
    others = (counts - 1).clip(min=0)
    if cells.dtype.kind == "f" and len(distinct) > 2:
        values = np.asarray(distinct)
        others[1:] = np.maximum(others[1:], np.diff(values).min() / np.gradient(values))
    else:
        others = np.maximum(others, 1)
    return others[codes + 1] / len(cells)


def repeated_sites(summaries: Mapping[str, SiteSummary]) -> Iterator[tuple[str, str]]:
    """Each site that repeats others, with whose rows it has."""
    if pooled := [*_pooled_by_totals(summaries)] or [*_pooled_by_sketches(summaries)]:
        yield from ((site, "the rows of the other sites, like a pooled file") for site in pooled)
        summaries = {site: each for site, each in summaries.items() if site not in pooled}
    first: dict[tuple[int, str], str] = {}
    for site, each in summaries.items():
        if each.digest and first.setdefault((each.rows, each.digest), site) != site:
            yield site, f'the same rows as "{first[each.rows, each.digest]}"'
    yield from _overlapping({site: summaries[site] for site in summaries if site in first.values()})


def _overlaps(cosines: np.ndarray, sums: np.ndarray | int, floor: np.ndarray, tests: int) -> np.ndarray:
    """Whether the cosine of two sites' counts of each row is surely above the `floor`, by Fisher's transformation."""
    margin = -special.ndtri(_FALSE_ALARMS / tests) / np.sqrt(np.maximum(sums - 3, 1))
    return np.tanh(np.arctanh(cosines.clip(-1 + 1e-12, 1 - 1e-12)) - margin) > floor


def _overlapping(summaries: Mapping[str, SiteSummary]) -> Iterator[tuple[str, str]]:
    names = sorted((site for site, each in summaries.items() if each.sketch), key=lambda site: summaries[site].rows)
    sketches, held = np.zeros((2, len(names), MOST_SUMS))
    for at, site in enumerate(names):
        own = summaries[site].sketch
        sketches[at, : len(own)], held[at, : len(own)] = own, 1
    alike = np.array([summaries[site].alike for site in names])
    squares, pairs = sketches**2, max(1, math.comb(len(names), 2))
    for at, site in enumerate(names):
        lengths = np.sqrt((squares[:at] @ held[at]) * (held[:at] @ squares[at])).clip(min=1)
        floor = 2 * np.sqrt(alike[:at] * alike[at])  # twice the most that chance ties give, by Cauchy and Schwarz
        found = _overlaps(sketches[:at] @ sketches[at] / lengths, held[:at] @ held[at], floor, pairs)
        if found.any():
            yield site, f"many of the rows of {listing(names[each] for each in np.flatnonzero(found))}"


def _pooled_by_sketches(summaries: Mapping[str, SiteSummary]) -> Iterator[str]:
    """The largest site against the sum of the others, each of which may be too small a part of it to show."""
    site = max(summaries, key=lambda name: summaries[name].rows)
    own = summaries[site]
    for sums in (each for each in (FEWEST_SUMS, 16, 32, 64, 128, MOST_SUMS) if each <= len(own.sketch)):
        others = [each for name, each in summaries.items() if name != site and len(each.sketch) >= sums]
        if len(others) > 1:
            total, mine = np.sum([each.sketch[:sums] for each in others], axis=0), np.array(own.sketch[:sums])
            cosine = total @ mine / max(1.0, float(np.linalg.norm(total) * np.linalg.norm(mine)))
            floor = 2 * math.sqrt(own.alike * sum(each.alike for each in others)) + 0.7
            if _overlaps(np.array(cosine), sums, np.array(floor), 6):
                yield site
                return


def _pooled_by_totals(summaries: Mapping[str, SiteSummary]) -> Iterator[str]:
    """Rows that coincide by nature show in no sketch. A pooled file still has exactly the others' counts and means."""
    site = max(summaries, key=lambda name: summaries[name].rows)
    others = [each for name, each in summaries.items() if name != site]
    if len(others) < 2 or summaries[site].rows != sum(each.rows for each in others):
        return
    telling = 0
    for name, whole in summaries[site].columns.items():
        parts = [each.columns[name] for each in others if each.observed(name)]
        if not whole.observed or not parts:
            continue
        total, sums = _totals(whole), [_totals(part) for part in parts]
        # A summary that withholds cells is rounded, and its moments by up to a quarter of a deviation.
        rough = [each for each in (whole, *parts) if each.withheld or each.gaps_rounded or each.type == "survival"]
        for key, value in total.items():
            slack = sum(_slack(each, key) for each in rough) + 1e-6 * abs(value)
            if abs(value - sum(each.get(key, 0) for each in sums)) > slack:
                return
        key = next(iter(total), "")
        shares = {round(each.get(key, 0) / part.observed, 9) for each, part in zip(sums, parts, strict=True)}
        if key == "" and whole.numeric and not rough and len(shares) > 1:
            telling += 1 if whole.levels else 3
        else:
            telling += len(shares) > 1 and not rough
    # One count may agree by chance, where a study was planned with sites of 100, 200 and 300.
    if telling and telling + len(others) >= 4:
        yield site


def _totals(part: ColumnSummary) -> dict[float | str, float]:
    """The sum of a quantity, under an empty key, or else the count of each label."""
    if part.numeric:
        return {"": part.mean * part.observed}
    return dict(zip(map(level_key, part.levels), part.counts, strict=True))


def _slack(part: ColumnSummary, key: float | str) -> float:
    cells = part.withheld + PER_SUM
    if key != "":
        return cells
    return part.observed * math.sqrt(part.variance) / 4 + cells * (abs(part.mean) + 3 * math.sqrt(part.variance) + 1)

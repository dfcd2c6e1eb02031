"""The coordinator's side: one schema from the sites' summaries."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

import numpy as np

from fedcm_lightning.data.columns import Column, Discrete, Image, Numeric
from fedcm_lightning.data.declared import Declared, Types, declared_type
from fedcm_lightning.data.histograms import are_codes, has_few_levels, has_shape, may_be_codes
from fedcm_lightning.data.labels import Level, as_level, in_order, level_key, listing
from fedcm_lightning.data.limits import MAX_LEVELS, enforce
from fedcm_lightning.data.schema import Schema
from fedcm_lightning.data.summary import ColumnSummary, SiteSummary
from fedcm_lightning.errors import DataError, closest

Parts = Mapping[str, ColumnSummary]  # one column, at each site that has values for it

_SPIKE_SHARE = 0.01


def agree(summaries: Mapping[str, SiteSummary], columns: Sequence[str], types: Types = None, kinds: int = 0) -> Schema:
    """The type, levels and scaling of each of `columns`, from the sites' summaries alone. An image has `kinds`."""
    known = {name for summary in summaries.values() for name in summary.columns}
    agreed = []
    for name in columns:
        declared = declared_type(name, types)
        if name not in known:
            raise DataError(f'No site has a column "{name}"{closest(name, known)}.')
        if not (parts := observed_parts(summaries, name)):
            raise DataError(f'Column "{name}" is empty at every site. Leave it out, or check dataset.missing.')
        agreed.append(_image(name, parts.values(), kinds) if declared.image else _column(name, parts, declared))
    return Schema(agreed)


def observed_parts(summaries: Mapping[str, SiteSummary], name: str) -> Parts:
    """Column `name` at the sites that have values for it."""
    return {site: summary.columns[name] for site, summary in summaries.items() if summary.observed(name)}


def _image(name: str, parts: Collection[ColumnSummary], kinds: int) -> Image:
    return Image.of(name, kinds, any(part.colour for part in parts), max(part.side for part in parts))


def _column(name: str, parts: Parts, declared: Declared) -> Column:
    labelled = [site for site, part in parts.items() if not part.numeric or part.categorical]
    uncounted = [site for site, part in parts.items() if not part.levels]
    if declared.discrete or labelled:
        if uncounted:
            raise DataError(
                f'Column "{name}" holds quantities at {listing(uncounted)} but categories at '
                f"{listing(labelled) or 'another site'}. Recode the labels with dataset.recode, mark them as missing "
                "with dataset.missing, or give the column's type in dataset.types at every site."
            )
        return _discrete(name, parts, declared)
    if uncounted and declared.type is None and (codes := _code_range(parts)):
        return Discrete(name, "categorical", tuple(codes), tuple(map(float, codes)))
    kind = None if uncounted else _kind_of_levels(parts, declared)
    return _discrete(name, parts, Declared(kind)) if kind else _numeric(name, parts.values(), declared)


def counted_as_codes(parts: Parts) -> bool:
    """Whether a column is whole numbers everywhere, and many codes at the sites that sent counts."""
    if not all(part.whole for part in parts.values()) or not any(part.levels for part in parts.values()):
        return False
    histogram = _histogram(parts)
    return are_codes(*histogram) and not has_few_levels(*histogram)


def _code_range(parts: Parts) -> range | None:
    """All the codes, where a few small or skewed sites sent no counts but their moments fit the others' codes."""
    silent = [part for part in parts.values() if not part.levels]
    if 2 * sum(part.observed for part in silent) > sum(part.observed for part in parts.values()):
        return None
    if not counted_as_codes(parts):
        return None
    top = int(_histogram(parts)[0][-1])
    # No numbers between 0 and `top` can have a larger variance (Bhatia and Davis, 2000).
    fits = all(not part.negative and part.variance <= part.mean * (top - part.mean) for part in silent)
    return range(0 if any(part.zeros for part in parts.values()) else 1, top + 1) if fits else None


def _histogram(parts: Parts) -> tuple[np.ndarray, np.ndarray]:
    values, counts = np.array(sorted(_pooled_counts(parts).items()), dtype=np.float64).T
    return values, counts


def _kind_of_levels(parts: Parts, declared: Declared) -> str | None:
    """The discrete kind of a column of numbers; None where they are quantities."""
    values, counts = _histogram(parts)
    few = has_few_levels(values, counts)
    if declared.numeric:
        return "count" if few and declared.type == "count" else None
    if len(values) == 2 and few:
        return "binary"
    if few and may_be_codes(values, counts) and has_shape(values, counts):
        return "count" if counts[-1] < counts.max() / 20 else "categorical"
    return "categorical" if few or are_codes(values, counts) else None


def _pooled_counts(parts: Parts) -> dict[Level, int]:
    """Counts over all sites, each level under its commonest spelling."""
    # A site that holds both "Aa" and "aa" means them to differ.
    exact = any(len(set(map(level_key, part.levels))) < len(part.levels) for part in parts.values())
    spellings: dict[Level, Counter[Level]] = {}
    for part in parts.values():
        for level, count in zip(part.levels, part.counts, strict=True):
            spellings.setdefault(level if exact else level_key(level), Counter())[level] += count
    return {max(in_order(each), key=each.__getitem__): each.total() for each in spellings.values()}


def _discrete(name: str, parts: Parts, declared: Declared) -> Discrete:
    seen = in_order(_pooled_counts(parts))
    ordered = [part.levels for part in parts.values() if part.ordered]
    kind: Any = declared.type or ("binary" if len(seen) == 2 else "ordinal" if ordered else "categorical")
    if declared.levels:
        levels = _declared_levels(name, declared.levels, seen)
    elif ordered:
        levels = _merged_order(name, ordered, seen)
    elif kind == "ordinal" and any(isinstance(level_key(level), str) for level in seen):
        raise DataError(
            f'The order of "{name}" is unknown. List its labels in order in dataset.types: {listing(seen)}.'
        )
    else:
        levels = [0, 1] if kind == "binary" and seen in ([0], [1]) else seen
    enforce(len(levels), MAX_LEVELS, "levels", f'Column "{name}"', "Group them, or leave the column out.")
    if kind == "binary" and len(levels) != 2:
        raise DataError(f'Column "{name}" is declared binary, but its levels are {listing(levels)}. Recode them.')
    if any(isinstance(level, str) for level in levels):
        ranks = tuple(map(float, range(len(levels)))) if kind == "ordinal" else None
        return Discrete(name, kind, tuple(map(str, levels)), ranks)
    scores = tuple(map(float, levels))
    booleans = all(isinstance(level, bool) for level in levels)
    return Discrete(name, kind, tuple(levels if booleans else map(as_level, scores)), scores)


def _declared_levels(name: str, declared: Sequence[Level], seen: Sequence[Level]) -> list[Level]:
    keys = set(map(level_key, declared))
    if unlisted := [level for level in seen if level_key(level) not in keys]:
        raise DataError(f'Column "{name}" holds {listing(unlisted)}, which dataset.types doesn\'t list for it.')
    return list(declared)


def _merged_order(name: str, orders: Sequence[Sequence[Level]], seen: Sequence[Level]) -> list[Level]:
    """The one order that agrees with each site's ordered categorical."""
    spelling = {level_key(level): level for level in seen} | {level: level for level in seen}
    graph: dict[Level, set[Level]] = {level: set() for level in seen}
    for order in orders:
        for lower, higher in pairwise(spelling.get(level, spelling[level_key(level)]) for level in order):
            graph[higher].add(lower)
    try:
        merged = list(TopologicalSorter(graph).static_order())
    except CycleError:
        merged = []
    if not merged or any(lower not in graph[higher] for lower, higher in pairwise(merged)):
        raise DataError(f'The sites don\'t give "{name}" one order. List its labels in order in dataset.types.')
    return merged


def _numeric(name: str, parts: Collection[ColumnSummary], declared: Declared) -> Column:
    observed = sum(part.observed for part in parts)
    mean = math.fsum(part.observed / observed * part.mean for part in parts)
    if not any(part.variance for part in parts) and len(constant := {part.mean for part in parts}) == 1:
        value = constant.pop()
        return Discrete(name, "categorical", (as_level(value),), (value,))
    std = math.sqrt(math.fsum(part.observed / observed * (part.variance + (part.mean - mean) ** 2) for part in parts))
    if declared.type == "continuous":
        return Numeric(name, "continuous", mean, std, None, None, integer=False, zero_spike=False)
    low, high = declared.low, declared.high
    if low is None and declared.type != "bounded" and not any(part.negative for part in parts):
        low = 0.0
        if declared.type is None and not any(part.above_one for part in parts):
            high = 1.0
    zeros = sum(part.zeros for part in parts)
    bounds_whole = all(bound is None or bound.is_integer() for bound in (low, high))
    integer = declared.type != "positive" and bounds_whole and all(part.whole for part in parts)
    count = declared.type == "count" or (declared.type is None and integer and low == 0 and zeros > 0)
    spike = declared.type == "zero_inflated" or _is_spike(zeros, sum(part.beside_zero for part in parts), observed)
    return Numeric(name, "count" if count else "continuous", mean, std, low, high, integer, spike)


def _is_spike(zeros: int, beside_zero: int, observed: int) -> bool:
    return zeros >= _SPIKE_SHARE * observed and zeros > 2 * beside_zero + 3 * math.sqrt(beside_zero + 1)

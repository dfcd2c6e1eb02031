"""Whether the sites code an event alike, and measure the time to it in one unit."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from scipy import special

from fedcm_lightning.tables.columns import Extents, Parts
from fedcm_lightning.tables.labels import level_key, listing
from fedcm_lightning.tables.quantiles import SMALLEST_GROUP
from fedcm_lightning.tables.sentinels import is_code
from fedcm_lightning.tables.summary import ColumnSummary, pooled_counts
from fedcm_lightning.tables.tick_boxes import FEWEST_BLANKS

_ANSWERS: dict[float | str, int] = {"no": 0, "n": 0, 0.0: 0, "yes": 1, "y": 1, 1.0: 1}
_UNIT_RATIO = 3.3  # somewhat under the weeks in a month
_CHANCE = 2e-3  # of so many early events at a site that only has shorter follow-up
_SAME_LENGTH = 1.5  # sites whose follow-up differs by less than this factor are compared as one


def as_indicator(values: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """A site's distinct events, with yes and no as 1 and 0, unless the declaration has its own use for those words."""
    stated = {level_key(each) for each in (options.get("censored", 0), *options.get("causes", ()))}
    plain = stated.isdisjoint(("no", "n", "yes", "y")) and level_key(options.get("censored", 0)) == 0
    if plain and all(level_key(each) in _ANSWERS for each in values):
        return [_ANSWERS[level_key(each)] for each in values]
    return [*values]


def coding_ambiguities(event: str, parts: Parts, sites: Extents, alpha: float) -> Iterator[str]:
    causes = {site: {level for level, n in zip(p.levels, p.counts, strict=True) if n} for site, p in parts.items()}
    pooled, censored = pooled_counts(parts), sum(part.zeros for part in parts.values())
    totals = {level_key(level): count for level, count in pooled.items()}
    odd, ticked = [], []
    for site in (each for each in parts if each in sites):
        part, own = parts[site], {*map(level_key, causes[site])}
        counts = dict(zip(map(level_key, part.levels), part.counts, strict=True))
        others = {key: left for key, total in totals.items() if (left := total - counts.get(key, 0)) > 0}
        events, elsewhere = sum(part.counts), sum(others.values())
        # The chance that too few of its rows are censored for it to tell, if they were like the others'.
        untold, share = SMALLEST_GROUP - 1, censored / max(1, elsewhere + censored)
        uncensored = not part.zeros and special.bdtr(untold, events + untold, share) < alpha
        apart = own and others and own.isdisjoint(others)
        spelt = {isinstance(each, str) for each in own} != {isinstance(each, str) for each in others}
        unshared = not part.withheld and special.comb(events + elsewhere, events) * alpha > 1
        another = own - others.keys() or (part.withheld and censored > elsewhere)
        if not part.zeros and sites[site].blank >= (0.1 if censored else FEWEST_BLANKS) and len(own) == 1:
            ticked += [site] * bool(uncensored or not censored)
        elif (apart and (spelt or unshared)) or (uncensored and another):
            odd.append(site)
    if ticked:
        yield (
            f'has no censored row at {listing(ticked)}, where "{event}" or the time is often blank. If a blank event '
            f"means that none happened, set dataset.blanks={{{event}:0}}."
        )
    if odd:
        site = min(odd, key=sites.__getitem__)
        alike = [each for each in odd if causes[each] == causes[site]]
        theirs = {level for each in parts if each not in alike for level in causes[each]}
        yield (
            f'is coded differently at {listing(alike)}: the values of "{event}" that count as events are '
            f"{listing(sorted(causes[site], key=str))} there, and {listing(sorted(theirs, key=str))} elsewhere. Align "
            f"them with dataset.per_site={{{site}:{{recode:{{{event}:{{OLD:NEW}}}}}}}}."
        )
    codes = [each for each in totals if isinstance(each, float) and (each < 0 or is_code(each)) and totals[each]]
    if codes and len(codes) < len(totals):
        coded = [site for site in sites if not {*map(level_key, causes.get(site, ()))}.isdisjoint(codes)]
        yield (
            f'has {listing(codes)} in "{event}" at {listing(coded or sites)}, which would be a cause of its own. If '
            "that stands for a missing cell, list it in dataset.missing_in."
        )


def coding_flags(event: str, parts: Parts, alpha: float) -> Iterator[str]:
    """Sites whose events and censored rows have each other's shares."""
    counts = np.array([[part.zeros, sum(part.counts)] for part in parts.values()], float)
    for site, own in zip(parts, counts, strict=True):
        if own.all() and (others := counts.sum(0) - own).all():
            here, elsewhere = own[1] / own.sum(), others[1] / others.sum()
            size = 1 / (1 / own.sum() + 1 / others.sum())
            unlikely = 2 * math.exp(-2 * size * (here - elsewhere) ** 2) < alpha  # Hoeffding's bound
            if unlikely and abs(here - elsewhere) > 0.4 and abs(here + elsewhere - 1) < 0.05 + size**-0.5:
                yield (
                    f'has an event in {here:.0%} of the rows at "{site}" and in {elsewhere:.0%} elsewhere. If '
                    f'"{event}" is reversed there, use recode in dataset.per_site.'
                )


class _FollowUp:
    """Of some sites together, from the groups of their event times."""

    def __init__(self, parts: Mapping[str, ColumnSummary]) -> None:
        self.sites, self.end = [*parts], max(part.mean for part in parts.values())
        groups = sorted(each for part in parts.values() for each in zip(part.means, part.sizes, strict=True))
        self.times, sizes = np.array(groups, float).T
        self.passed, self.rows = sizes.cumsum(), sum(part.observed + part.withheld for part in parts.values())
        later = sizes * (self.times > 0)  # a heap at zero has no unit
        middle = int(later.cumsum().searchsorted(later.sum() / 2))
        self.median, self.by_median = self.times[middle], self.passed[middle] - sizes[middle] / 2
        self.log_odds = special.logit(np.clip(self.passed[-1] / self.rows, 1e-9, 0.98))

    def events_by(self, time: float) -> float:
        """At most, since a group counts whole at its mean."""
        return float(np.interp(time, np.r_[0, self.times], np.r_[0, self.passed]))


def unit_ambiguities(time: str, parts: Parts, sites: Extents) -> Iterator[str]:
    told = [site for site, part in parts.items() if site in sites and part.mean and any(part.means)]
    told.sort(key=lambda site: parts[site].mean)
    cuts = np.flatnonzero(np.diff(np.log([parts[site].mean for site in told])) > math.log(_SAME_LENGTH)) + 1
    runs = np.split(np.array(told, object), cuts) if len(cuts) else []
    for short, long in combinations([_FollowUp({site: parts[site] for site in run}) for run in runs], 2):
        if _is_rescaled(short, long):
            odd, usual = sorted((short, long), key=lambda each: each.rows)
            yield (
                f"has times that are about {(long.end / short.end * long.median / short.median) ** 0.5:.2g} times as "
                f"{'short' if odd is short else 'long'} at {listing(odd.sites)} as at {listing(usual.sites)}, for "
                f'events and for follow-up alike. If "{time}" has another unit there, convert it with '
                f"dataset.per_site={{{odd.sites[0]}:{{multiply:{{{time}:FACTOR}}}}}}. A month has 30.44 days."
            )
            return


def _is_rescaled(short: _FollowUp, long: _FollowUp) -> bool:
    """Another unit shrinks all times, and leaves the share of the rows that have an event.

    A higher hazard raises the odds of an event by at least the factor by which it shrinks the times. Shorter follow-up
    leaves the risk by any time within it.
    """
    ratio = math.sqrt(long.end / short.end * long.median / short.median)
    least = _UNIT_RATIO if special.expit(long.log_odds) < 0.8 else 5.5  # without censoring, the odds tell nothing
    if min(long.end / short.end, long.median / short.median) < least / 1.3 or ratio < least:
        return False
    if abs(short.log_odds - long.log_odds) > math.log(ratio) / 2:
        return False

    def is_early(events: float, time: float) -> bool:
        theirs, share = long.events_by(time), short.rows / (short.rows + long.rows)
        return events / short.rows > 1.6 * theirs / long.rows and special.betainc(events, theirs + 1, share) < _CHANCE

    return is_early(short.by_median, short.median) or is_early(short.passed[-1], short.end)

"""The small-count rule: nothing that is read rests on fewer than `fewest` people.

A sum that passes at its site may be read there. Under secure aggregation, the sums that don't pass form a pool, which
joins the total if it passes as a whole. So the total less any sites' own sums still rests on enough people. The sites
first add how many people the pool has, and send its values only once those have been found enough.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fedcm_lightning.gate.statistic import Counts, Sum, Sums

# What follows an entry's name among the terms of a total: the pool's groups of people, and a pool of counts.
_GROUPS, _COUNTS, _PEOPLE = "|pool groups", "|pool counts", "|pool people"


def alone(entry: Sum, fewest: int) -> Tensor:
    """As each site may release it by itself."""
    passes, value = _passes(_groups(entry, fewest), fewest), entry.value.double()
    if isinstance(entry, Counts):
        return _where(passes, value, _rounded(value, entry.people, fewest))
    return _where(passes, value)


def terms(entries: Mapping[str, Sum], fewest: int) -> Sums:
    """What each site first adds to a total: the sums that pass, and the people behind those that don't."""
    found: Sums = {}
    for name, entry in entries.items():
        groups, value = _groups(entry, fewest), entry.value.double()
        passes = _passes(groups, fewest)
        found |= {name: _where(passes, value), name + _GROUPS: _where(~passes, groups)}
        if isinstance(entry, Counts):
            found |= {name + _COUNTS: _where(~passes, value), name + _PEOPLE: _where(~passes, entry.people.double())}
    return found


def opened(total: Sums, fewest: int) -> tuple[Sums, Sums]:
    """From the total of the `terms`: what may be read of it, and the entries whose pools pass, if there are any."""
    sums, cleared = {}, {}
    for name in (each.removesuffix(_GROUPS) for each in total if each.endswith(_GROUPS)):
        sums[name], passes = total[name], _passes(total[name + _GROUPS], fewest)
        if (counts := total.get(name + _COUNTS)) is not None:
            rounded = _rounded(counts[None], total[name + _PEOPLE][None], fewest)[0]
            sums[name] = sums[name] + (counts if passes else rounded)
        elif passes.any():
            cleared[name] = passes
    return sums, cleared


def pool(entries: Mapping[str, Sum], cleared: Mapping[str, Tensor], fewest: int) -> Sums:
    """What each site adds to the pools that were `cleared`."""
    found = {}
    for name, passes in cleared.items():
        groups = _groups(entries[name], fewest)
        found[name] = _where(passes & ~_passes(groups, fewest) & (groups[..., 0] > 0), entries[name].value.double())
    return found


def common(tallies: Iterable[Mapping[Any, int]], fewest: int) -> tuple[dict[Any, int], int]:
    """The labels that enough people have in all, and the people who have others, or None; 1 stands for a few.

    The counts are rounded, and a few others join the commonest, so that subtracting them gives no rare label's.
    """
    totals = Counter[Any]()
    for tally in tallies:
        totals.update(tally)
    named = {label: each for label, each in totals.items() if label is not None and each >= fewest}
    others = totals.total() - sum(named.values())
    if named and others < fewest:
        named[max(named, key=named.__getitem__)] += others
    return {label: _nearest(each, fewest) for label, each in named.items()}, others and max(1, _nearest(others, fewest))


def _nearest(count: int, fewest: int) -> int:
    return (count + fewest // 2) // fewest * fewest * (count >= fewest)


def _groups(entry: Sum, fewest: int) -> Tensor:
    """Along a last axis: the people behind each entry, then those in each of its parts."""
    if isinstance(entry, Counts):
        people = entry.people.double().reshape(len(entry.value), -1).sum(1, keepdim=True)
        return 0 * people if entry.parts is None else torch.cat([people, entry.parts.double()], 1)
    people = (entry.people.double() * fewest / (fewest + entry.equations * (fewest > 1))).unsqueeze(-1)
    if entry.parts is None:
        return people
    return torch.cat([people, entry.parts.double().expand(*people.shape[:-1], -1)], -1)


def _passes(groups: Tensor, fewest: int) -> Tensor:
    enough = groups >= fewest - 1e-6
    return enough[..., 0] & (enough | (groups < 1e-6)).all(-1)


def _rounded(counts: Tensor, people: Tensor, fewest: int) -> Tensor:
    """To multiples of what so many people add to them on average. They lead with the site axis."""
    if fewest == 1:
        return counts
    total, behind = (each.double().reshape(len(counts), -1).sum(1) for each in (counts, people))
    step = (fewest * total / behind.clamp(min=1)).clamp(min=1e-30).view(-1, *[1] * (counts.dim() - 1))
    return (counts / step).round() * step * (2 * people > fewest)


def _where(mask: Tensor, value: Tensor, otherwise: Tensor | float = 0.0) -> Tensor:
    return torch.where(mask.view(*mask.shape, *[1] * (value.dim() - mask.dim())), value, otherwise)

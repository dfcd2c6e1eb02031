"""The grid on which the sites agree to count a time to an event, from the groups of times in their summaries."""

import math
from itertools import pairwise

import numpy as np

from fedcm_lightning.tables.columns import Parts
from fedcm_lightning.tables.quantiles import SMALLEST_GROUP, pooled_ranks

MOST_INTERVALS, DECLARED_INTERVALS, EVENTS_PER_INTERVAL = 20, 8, 12
STEPS = 32  # to an interval
NEAR_ZERO = 0.01  # of the follow-up: a clock on which people have entered by then starts at 0
# Zero, calendar years and all numbers of two digits. A time that rests on few people is rounded to one of these.
TIMES = np.unique(
    [0.0, *range(1800, 2200), *(float(f"{digits}e{power}") for power in range(-4, 10) for digits in range(10, 100))]
)


def edges_of(parts: Parts, until: float | None) -> tuple[float, ...]:
    """Intervals with about equally many events, and none much longer than a tenth of the follow-up.

    They start where the first people are at risk. A heap of events at 0 has an interval of its own, with no length.
    """
    end, start = max(part.mean for part in parts.values()), max(part.earliest for part in parts.values())
    end = min(end or math.inf, until) if until else end
    start = start if NEAR_ZERO * end < start < end else 0.0
    groups = sorted((mean, size) for part in parts.values() for mean, size in zip(part.means, part.sizes, strict=True))
    if not groups:
        return tuple(np.linspace(start, end, DECLARED_INTERVALS + 1).tolist())
    first = (start,) * (1 + (groups[0][0] == 0))
    if (whole := _are_whole(parts)) and (end := math.ceil(end)) - (start := math.floor(start)) <= MOST_INTERVALS:
        return (*first[1:], *map(float, range(int(start), int(end) + 1)))
    times, sizes = np.array([each for each in groups if each[0] > 0] or groups).T
    intervals = int(np.clip(sizes.sum() // EVENTS_PER_INTERVAL, 3, MOST_INTERVALS))
    progress = 0.65 * sizes.cumsum() / sizes.sum() + 0.35 * (times - start) / max(end - start, 1e-300)
    inner = times[np.searchsorted(progress, np.arange(1, intervals) / intervals).clip(max=len(times) - 1)]
    inner = np.unique(np.rint(inner) if whole else inner)
    return (*first, *inner[(inner > first[0]) & (inner < end)].tolist(), float(end))


def marks_of(parts: Parts, edges: tuple[float, ...]) -> tuple[float, ...]:
    """The times at which an answer may cut an interval: around each heap, and with several events between any two.

    A cut that could slide freely would pass one person's event at a time.
    """
    points, ranks = pooled_ranks((part.means, part.sizes) for part in parts.values())
    if not len(points):
        return ()
    below = np.r_[0, ranks, 1] * sum(sum(part.sizes) for part in parts.values())
    points, found = np.r_[min(edges[0], points[0]), points, max(edges[-1], points[-1])], []
    heaps = np.array([each for part in parts.values() for each in part.heaps])
    for start, end in (each for each in pairwise(edges) if each[0] < each[1]):
        step, (low, high) = (end - start) / STEPS, np.interp([start, end], points, below)
        counts = np.linspace(low, high, min(STEPS, int((high - low) // SMALLEST_GROUP)) + 1)[1:-1]
        own = heaps[(heaps > start) & (heaps <= end)]
        steps = np.r_[np.rint((np.interp(counts, below, points) - start) / step), np.ceil((own - start) / step) - 1]
        times = start + step * steps
        times = np.r_[np.floor(times + 1e-9) if _are_whole(parts) else times, own]
        found += np.unique(times[(times > start) & (times < end)]).tolist()
    return tuple(found)


def _are_whole(parts: Parts) -> bool:
    return all(part.whole for part in parts.values())

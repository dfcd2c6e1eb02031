"""The intervals in which a question about a time to an event is answered."""

from dataclasses import dataclass

import numpy as np

from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.tables.visits import Columns, periods

FEWEST_INTERVALS = 16  # where the events allow as many


@dataclass(frozen=True)
class Grid:
    """The model's intervals up to the last time that is asked about, cut at the marks around each such time."""

    cuts: dict[str, tuple[int, ...]]  # by period: the last step of each interval
    edges: tuple[float, ...]

    @classmethod
    def of(cls, columns: Columns, name: str, times: tuple[float, ...]) -> "Grid":
        cuts, own = {}, periods(columns, name)
        edges, horizon = [own[0].edges[0]], max(times)
        spare = FEWEST_INTERVALS - sum(edge < horizon for each in own for edge in each.edges[:-1])
        marks = np.array([mark for each in own for mark in each.marks if mark < horizon])
        extra = marks[np.linspace(0, len(marks), min(max(0, spare), len(marks)) + 2)[1:-1].astype(int)]
        for period in (each for each in own if each is own[0] or each.edges[0] < horizon):
            allowed = np.unique([*period.edges[1:], *period.marks])
            after, before = (allowed.searchsorted(times, side) - (side == "right") for side in ("left", "right"))
            beside = allowed[np.r_[after, before].clip(0, len(allowed) - 1)]
            ends = allowed[np.isin(allowed, [*period.edges, *beside, *extra]) & (allowed <= beside.max())]
            steps = period.steps_to(ends).clip(min=1)
            distinct = np.r_[steps[1:] > steps[:-1], True]
            cuts[period.name] = tuple(steps[distinct].astype(int).tolist())
            edges += ends[distinct].tolist()
        return cls(cuts, tuple(edges))


def cuts_of(columns: Columns, estimand: Estimand) -> dict[str, tuple[int, ...]]:
    """None where the outcome is no time to an event, or has a worth for each of the model's own intervals."""
    timed = estimand.times and not estimand.outcome.worth
    return Grid.of(columns, estimand.outcome.column, estimand.times).cuts if timed else {}

"""Forest plots: effects with their intervals, one above another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.report.content import number, span
from fedcm_lightning.report.style import BLUE, GREY, INK, ORANGE, WIDTH, short

REACH = 2.0  # an interval leaves the plot this many times the estimates' range beyond them
SHIFT = 0.3  # of a line, for the estimate that borrows


class Line(NamedTuple):
    """`effect` is None at a site whose own rows can't tell. `borrowed` is drawn in grey below it."""

    label: str
    effect: Effect | None
    borrowed: Effect | None = None
    overall: bool = False


def forest(lines: Sequence[Line], axis: str, ratio: bool = False) -> Figure:
    """The first line is the one that the others are compared with. A ratio's axis is logarithmic."""
    height = (0.36 if any(each.borrowed for each in lines) else 0.26) * len(lines) + 0.7
    figure, null = Figure((WIDTH, height)), float(ratio)
    axes = figure.add_axes((0.24, 0.5 / height, 0.53, 1 - 0.55 / height), ylim=(len(lines) - 0.35, -0.6))
    if ratio:
        axes.set_xscale("log")
    axes.set_xlim(*(limits := _limits(lines, ratio)))
    axes.axvline(null, color=GREY, linewidth=0.8)
    if lines[0].effect and lines[0].effect.estimate is not None:
        axes.axvline(lines[0].effect.estimate, color=GREY, linewidth=0.8, linestyle=":")
    for place, line in enumerate(lines):
        if line.borrowed:
            _mark(axes, place + SHIFT, line.borrowed, limits, GREY, "o", 3.5)
        if line.effect:
            _mark(axes, place, line.effect, limits, *((INK, "D") if line.overall else (BLUE, "s")), 5.5)
        weight, transform = "bold" if line.overall else "normal", axes.get_yaxis_transform()
        axes.text(-0.02, place, short(line.label, 34), transform=transform, ha="right", va="center", weight=weight)
        axes.text(1.03, place, _spelt(line.effect), transform=transform, va="center", weight=weight)
    axes.xaxis.set_major_formatter(_plain)
    if ratio:
        ratio_ticks(axes)
    axes.set(yticks=[], xlabel=short(axis, 100))
    axes.spines["left"].set_visible(False)
    return figure


def ratio_ticks(axes: Axes) -> None:
    low, high = axes.get_xlim()
    decades = math.log10(high / low)
    subs = (1,) if decades > 2.5 else (1, 2, 5) if decades > 1.2 else (1, 1.5, 2, 3, 5, 7)
    axes.xaxis.set_major_locator(LogLocator(subs=subs) if decades > 0.6 else MaxNLocator(6, steps=[1, 2, 5]))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(_plain)


def _plain(value: float, _: float) -> str:
    return number(round(value, 12))


def _mark(
    axes: Axes, place: float, effect: Effect, limits: tuple[float, float], colour: str, marker: str, size: float
) -> None:
    if effect.interval:
        ends = [min(limits[1], max(limits[0], each)) for each in effect.interval]
        axes.plot(ends, (place, place), color=colour, linewidth=size / 4)
        for end, whole, arrow in zip(ends, effect.interval, "<>", strict=True):
            if end != whole:
                axes.plot(end, place, arrow, color=colour, markersize=4, clip_on=False)
    if effect.bounds:
        axes.plot(effect.bounds, (place, place), color=ORANGE, linewidth=7, solid_capstyle="butt")
    if effect.estimate is not None:
        axes.plot(effect.estimate, place, marker, color=colour, markersize=size)


def _limits(lines: Sequence[Line], ratio: bool) -> tuple[float, float]:
    def placed(values: Sequence[float | None]) -> list[float]:
        known = (each for each in values if each is not None)
        return [math.log(min(1e6, max(1e-6, each))) if ratio else each for each in known]

    effects = [each for line in lines for each in (line.effect, line.borrowed) if each]
    points = [0.0, *placed([value for each in effects for value in (each.estimate, *(each.bounds or ()))])]
    points += placed(effects[0].interval or ()) if effects else []
    ends = points + placed([end for each in effects for end in each.interval or ()])
    reach = REACH * (max(points) - min(points))
    low, high = max(min(ends), min(points) - reach), min(max(ends), max(points) + reach)
    margin = 0.04 * (high - low) or 1.0
    return (math.exp(low - margin), math.exp(high + margin)) if ratio else (low - margin, high + margin)


def _spelt(effect: Effect | None) -> str:
    if effect is None or (effect.estimate is None and not effect.bounds):
        return "its own rows can't tell"
    if effect.estimate is None:
        return f"between {span(effect.bounds, ' and ', 3)}"
    return number(effect.estimate, 3) + (f" ({span(effect.interval, digits=3)})" if effect.interval else "")

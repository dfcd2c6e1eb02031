"""Survival curves, balance, overlap and sensitivity as figures."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.special import stdtrit

from fedcm_lightning.estimands.results import SCALES, Effect, Sensitivity, Z
from fedcm_lightning.report.content import number
from fedcm_lightning.report.forest import ratio_ticks
from fedcm_lightning.report.review import Curves
from fedcm_lightning.report.style import BLUE, GREY, INK, ORANGE, WIDTH, short

ARMS = (ORANGE, BLUE)
BALANCED = 0.1  # the customary limit of a standardised difference


def plot_survival(curves: Curves, arms: Sequence[str]) -> Figure:
    figure, axes = _plot(4.3, below=0.85 + 0.2 * len(curves.at_risk))
    shown = curves.risks if curves.competing else 1 - curves.risks
    for label, colour, each in zip(arms, ARMS, shown, strict=True):
        axes.fill_between(curves.times, each[:, 1], each[:, 2], color=colour, alpha=0.16, linewidth=0)
        axes.plot(curves.times, each[:, 0], color=colour, linewidth=1.8, label=short(label, 60))
    if curves.asked < curves.times[-1]:
        axes.axvline(curves.asked, color=GREY, linewidth=0.8, linestyle=":")
    unit = 0.2 / (axes.get_position().height * 4.3)
    axes.set_xticks(curves.ticks, [*map(number, curves.ticks)])
    place = axes.get_xaxis_transform()
    axes.text(-0.05, -3.4 * unit, "at risk", transform=axes.transAxes, ha="right", weight="bold")
    for line, (label, counts) in enumerate(curves.at_risk.items()):
        colour, height = ARMS[line] if len(curves.at_risk) > 1 else INK, -(4.4 + line) * unit
        axes.text(-0.05, height, short(label, 28), transform=axes.transAxes, ha="right", color=colour)
        for count, time in zip(counts, curves.ticks, strict=True):
            axes.text(time, height, f"{count:,}", transform=place, ha="center", color=colour)
    kind = "cumulative incidence of" if curves.competing else "share without"
    axes.set(
        xlim=(curves.times[0], curves.times[-1]),
        xlabel=short(curves.unit, 60),
        ylabel=short(f"{kind} {curves.event}", 50),
    )
    axes.set_ylim(*((0, None) if curves.competing else (None, 1)))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=None))
    axes.legend(loc="upper left" if curves.competing else "upper right")
    return figure


def plot_balance(table: pd.DataFrame) -> Figure:
    """A Love plot."""
    figure, axes = _plot(0.24 * len(table) + 1.0, above=0.35)
    places = np.arange(len(table))
    axes.axvspan(-BALANCED, BALANCED, color=GREY, alpha=0.13, linewidth=0)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.hlines(places, table.before, table.after, color=GREY, linewidth=0.6)
    axes.plot(table.before, places, "o", color=ORANGE, markerfacecolor="white", label="before weighting")
    axes.plot(table.after, places, "o", color=BLUE, label="after weighting")
    axes.set_yticks(places, [short(each, 34) for each in table.covariate])
    axes.set(ylim=(len(table) - 0.4, -0.6), xlabel="standardised difference between the arms")
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    return figure


def plot_overlap(counts: np.ndarray, arms: Sequence[str]) -> Figure:
    """The second arm stands above the axis, and the first hangs below it."""
    figure, axes = _plot(2.7, above=0.35)
    edges = np.linspace(0, 1, counts.shape[1] + 1)
    for label, colour, side, each in reversed([*zip(arms, ARMS, (-1, 1), counts, strict=True)]):
        axes.stairs(side * each, edges, fill=True, color=colour, alpha=0.75, label=short(label, 45))
    axes.axhline(0, color="white", linewidth=0.8)
    axes.yaxis.set_major_formatter(lambda value, _: f"{abs(value):,.0f}")
    axes.set(xlim=(0, 1), xlabel=short(f"chance of {arms[1]}, given the covariates", 100), ylabel="rows")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    return figure


def plot_sensitivity(found: Sensitivity) -> Figure:
    """The bias goes with the root of `outcome * treatment / (1 - treatment)`, and equal shares give each curve."""
    figure, axes = _plot(3.2)
    strongest = found.treatment_share or 0.0, found.outcome_share or 0.0
    most = min(1.0, max(0.02, 2.5 * found.robustness, 1.3 * max(strongest)))
    shares = np.linspace(most / 400, most, 400)
    for equal, style, label in (
        (found.robustness, "-", "the estimate reaches zero"),
        (found.robustness_of_interval, "--", "the interval reaches zero"),
    ):
        needed = equal**2 / (1 - equal) * (1 - shares) / shares
        axes.fill_between(shares, needed, most, needed < most, color=ORANGE, alpha=0.1, linewidth=0)
        axes.plot(shares, needed, style, color=ORANGE, label=label)
    if found.strongest:
        axes.plot(*strongest, "D", color=BLUE, clip_on=False, label=f"as strong as {short(found.strongest)}")
    axes.set(xlim=(0, most), xlabel="share of what is left of the treatment that the confounder explains")
    axes.set(ylim=(0, most), ylabel="the same of the outcome")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=None))
    axes.legend(loc="upper right")
    return figure


def plot_controls(effect: Effect) -> Figure:
    """Each estimate against its standard error. Below a line, an estimate would be significant."""
    figure, axes = _plot(3.6, above=0.35)
    points = [(each.linked[1], each.standard_error) for each in (*effect.controls.values(), effect) if each.linked]
    values, errors = np.array(points, float).T
    heights = np.linspace(0, 1.3 * np.nanmax(errors), 50)
    shown = np.exp if effect.scale.endswith("ratio") else np.asarray
    for side in (-1, 1):
        label = "p = 0.05" if side > 0 else None
        axes.plot(shown(side * Z * heights), heights, "--", color=GREY, linewidth=0.9, label=label)
        if null := effect._null:
            edge = null.mean + side * np.hypot(Z * heights, stdtrit(null.size - 1, 0.975) * null.spread)
            axes.plot(shown(edge), heights, color=ORANGE, label=label and f"calibrated {label}")
    axes.plot(shown(values[:-1]), errors[:-1], "o", color=BLUE, alpha=0.7, label="negative controls")
    axes.plot(shown(values[-1]), errors[-1], "D", color=INK, label="the outcome")
    axes.set(ylim=(0, heights[-1]), xlabel=SCALES.get(effect.scale, effect.scale), ylabel="standard error")
    if effect.scale.endswith("ratio"):
        axes.set_xscale("log")
        ratio_ticks(axes)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0)
    return figure


def _plot(height: float, below: float = 0.5, above: float = 0.12) -> tuple[Figure, Axes]:
    figure = Figure((WIDTH, height))
    return figure, figure.add_axes((0.24, below / height, 0.68, 1 - (below + above) / height))

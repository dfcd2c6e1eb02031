"""A sweep's tables as plots."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedcm_lightning.report.style import BLUE, GREY, INK, WIDTH, short, styled
from fedcm_lightning.sweeps.summary import REPEATS, SweepSummary

MOST_BARS = 8  # in a group; a search's many trials get a scatter plot for each setting instead
MOST_RANGES = 120
ACROSS = 3


def save_plot(summary: SweepSummary, path: Path) -> None:
    with styled():
        figure, bounds = Figure((0.75 * WIDTH, 3.6), layout="constrained"), summary.bounds()
        axis = summary.figure.axis if summary.figure.axis in summary.settings else None
        others = [key for key in summary.settings if key != axis]
        if len(bounds) and "bounds" in summary.figure.metric:
            _ranges(figure, bounds[:MOST_RANGES], summary.settings)
        elif _labels(summary.finished, others).nunique() <= MOST_BARS:
            _bars(figure, summary, axis, others)
        else:
            _scatters(figure, summary)
        figure.suptitle(summary.figure.title, x=0.01, ha="left")
        figure.savefig(path, dpi=130)


def _labels(jobs: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    spelt = (", ".join(f"{key}={short(job[key])}" for key in keys) or "all jobs" for _, job in jobs.iterrows())
    return pd.Series(spelt, jobs.index).str.replace("federation.share=[]", "no federation", regex=False)


def _bars(figure: Figure, summary: SweepSummary, axis: str | None, others: Sequence[str]) -> None:
    """A bar is the mean of the dots on it. Lines across each group mark the paper's figure and the floor."""
    axes, jobs, spec = figure.subplots(), summary.finished, summary.figure
    groups, series = jobs[axis] if axis else pd.Series("", jobs.index), _labels(jobs, others)
    ticks, width = list(groups.unique()), 0.8 / series.nunique()
    for index, (label, own) in enumerate(jobs.groupby(series, sort=False)):
        places = groups[own.index].map(ticks.index) - 0.4 + (index + 0.5) * width
        means = own[spec.metric].groupby(places).mean()
        axes.bar(means.index, means, 0.92 * width, label=label, color=matplotlib.colormaps["tab20"](index))
        axes.plot(places, own[spec.metric], ".", color=INK, markersize=3)
    _marks(axes, pd.Series(ticks).map(spec.paper), "the paper", "dashed")
    if spec.floor in jobs:
        floors = jobs[spec.floor].where(jobs["federated"]).groupby(groups).mean()
        _marks(axes, floors[ticks], "counting, shared columns pooled", "solid")
    axes.set_xticks(range(len(ticks)), map(short, ticks))
    axes.set(xlabel=axis or "", ylabel=spec.label)
    figure.legend(loc="outside lower center", ncols=2 if len(others) < 3 else 1)


def _marks(axes: Axes, heights: pd.Series, label: str, style: str) -> None:
    if heights.notna().any():
        places = np.flatnonzero(heights.notna())
        axes.hlines(heights.dropna(), places - 0.45, places + 0.45, INK, linestyle=style, label=label, linewidth=1.2)


def _scatters(figure: Figure, summary: SweepSummary) -> None:
    jobs, down = summary.finished, -(-len(summary.settings) // ACROSS)
    figure.set_figheight(0.4 + 2.4 * down)
    for index, key in enumerate(summary.settings):
        axes = figure.add_subplot(down, min(ACROSS, len(summary.settings)), index + 1)
        numbers = pd.to_numeric(jobs[key], errors="coerce")
        numeric = numbers.notna().all()
        axes.plot(numbers if numeric else jobs[key].map(short), jobs[summary.figure.metric], "o", color=BLUE)
        axes.set(xlabel=key, ylabel="" if index % ACROSS else summary.figure.label)
        if numeric and 0 < 10 * numbers.min() < numbers.max():
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")  # the default writes powers as mathematics
            axes.xaxis.set_minor_formatter("")


def _ranges(figure: Figure, bounds: pd.DataFrame, settings: Sequence[str]) -> None:
    """One group of lines for each job, and in it one line for each site."""
    keys = [*(key for key in REPEATS if key in bounds), *settings]
    axes, jobs = figure.subplots(), bounds.drop_duplicates("job").sort_values(keys[:1], kind="stable")
    figure.set_figheight(1.2 + 0.3 * len(jobs))
    for place, name in enumerate(jobs["job"]):
        own = bounds[bounds["job"] == name]
        heights = place + np.linspace(-0.4, 0.4, len(own) + 2)[1:-1]
        axes.hlines(heights, own["low"], own["high"], BLUE, label="" if place else "a site's bounds")
    if "truth/effect" in jobs:
        axes.plot(jobs["truth/effect"], range(len(jobs)), "|", color=INK, markersize=14, label="the true effect")
    axes.set_yticks(range(len(jobs)), _labels(jobs, keys))
    axes.invert_yaxis()
    axes.set_xlabel("effect")
    axes.grid(axis="x", color=GREY, alpha=0.2)
    figure.legend(loc="outside lower center", ncols=2)

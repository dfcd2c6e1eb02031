"""Training curves, distributions and effects as figures."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from fedcm_lightning.data import ColumnType, Discrete, Numeric
from fedcm_lightning.queries.answers import Effect
from fedcm_lightning.queries.comparison import Comparison
from fedcm_lightning.report.style import BLUE, GREY, INK, ORANGE, PALE, WIDTH, panels, short
from fedcm_lightning.training.metrics import level_counts
from fedcm_lightning.training.stages import Record

BINS, MOST_BARS = 20, 32


def training_curves(history: Sequence[Record]) -> Figure:
    """One panel for each loss of each stage."""
    losses: dict[str, list[float]] = {}
    for record in history:
        for key in (key for key in record if key.endswith("_loss")):
            losses.setdefault(f"{record['stage']}: {key.removesuffix('_loss')}", []).append(record[key])
    figure, grid = panels(len(losses), across=3)
    for axes, (title, values) in zip(grid, losses.items(), strict=True):
        axes.plot(range(1, len(values) + 1), values, color=BLUE, marker="." if len(values) < 10 else "")
        axes.set_title(title)
        axes.locator_params("x", integer=True)
    return figure


def distributions(columns: Sequence[ColumnType], comparisons: Mapping[str, Comparison], rows: Tensor) -> Figure:
    """Each site's shares of each bin, mixed by the sites' `rows`."""
    figure, grid = panels(len(columns), across=4 if len(columns) > 6 else 3)
    for axes, column in zip(grid, columns, strict=True):
        if isinstance(column, Discrete):
            _levels(axes, column, comparisons[column.name], rows)
        elif isinstance(column, Numeric):
            _numbers(axes, column, comparisons[column.name], rows)
        axes.set_title(short(column.name))
    return figure


def _shares(real: Tensor, generated: Tensor, bins: int, rows: Tensor) -> list[np.ndarray]:
    weights = rows * ~real.isnan().all(-1)
    counts = (level_counts(each, bins) for each in (real, generated))
    return [(weights / weights.sum() @ (each / each.sum(-1, keepdim=True).clamp(min=1))).numpy() for each in counts]


def _levels(axes: Axes, column: Discrete, comparison: Comparison, rows: Tensor) -> None:
    real, generated = _shares(comparison.real, comparison.generated, len(column.levels), rows)
    shown = np.sort(np.argsort(-real, kind="stable")[:MOST_BARS])
    edges = np.arange(len(shown) + 1) - 0.5
    _outline(axes, real[shown], generated[shown], edges)
    axes.vlines(edges[1:-1], 0, np.minimum(real[shown][:-1], real[shown][1:]), "white")
    labels = [str(column.levels[index]) for index in shown]
    stride = -(-len(shown) // (7 if max(map(len, labels)) < 4 else 4))
    ticks = range(0, len(shown), stride)
    axes.set_xticks(ticks, [short(labels[index], 24 // len(ticks)) for index in ticks])


def _numbers(axes: Axes, column: Numeric, comparison: Comparison, rows: Tensor) -> None:
    """The generated values set the edges, so that no real extreme shows."""
    low, high = np.quantile(comparison.generated.numpy(), [0.005, 0.995]) * column.std + column.mean
    width = max(high - low, 1e-3 * column.std) / BINS
    if column.integer:
        low, width = np.round(low) - 0.5, np.ceil(width)
    edges = low + width * np.arange(max(1, round((high - low) / width)) + 1 + column.integer)
    inner = torch.from_numpy((edges[1:-1] - column.mean) / column.std).float()
    real, generated = (
        torch.where(each.isnan(), each, torch.bucketize(each, inner))
        for each in (comparison.real, comparison.generated)
    )
    real_shares, generated_shares = _shares(real, generated, len(edges) - 1, rows)
    _outline(axes, real_shares, generated_shares, edges)


def _outline(axes: Axes, real: np.ndarray, generated: np.ndarray, edges: np.ndarray) -> None:
    axes.stairs(real, edges, fill=True, color=PALE)
    axes.stairs(generated, edges, color=ORANGE, linewidth=1.4, zorder=3)


def forest(effects: Sequence[tuple[str, Effect]]) -> Figure:
    """One line for each labelled effect, the first in bold."""
    height = 0.28 * len(effects) + 0.55
    figure = Figure((WIDTH, height))
    axes = figure.add_axes((0.24, 0.35 / height, 0.73, 1 - 0.4 / height), ylim=(len(effects) - 0.4, -0.6))
    axes.axvline(0, color=GREY, linewidth=0.8, linestyle=":")
    for line, (_, effect) in enumerate(effects):
        colour = BLUE if line else INK
        if effect.interval:
            axes.plot(effect.interval, (line, line), color=colour, linewidth=1.4)
        if effect.bounds:
            axes.plot(effect.bounds, (line, line), color=ORANGE, linewidth=7, solid_capstyle="butt", marker="|")
        if effect.estimate is not None:
            axes.plot(effect.estimate, line, "o" if line else "D", color=colour, markersize=6)
    axes.set_yticks(range(len(effects)), [short(label, 32) for label, _ in effects])
    axes.get_yticklabels()[0].set_fontweight("bold")
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    return figure

"""Training curves and distributions as figures."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from fedcm_lightning.report.fit import bin_edges
from fedcm_lightning.report.style import BLUE, ORANGE, PALE, panels, short
from fedcm_lightning.tables import ColumnType, Numeric
from fedcm_lightning.training.trained import Record

MOST_BARS = 32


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


def distributions(columns: Sequence[ColumnType], shares: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    figure, grid = panels(len(columns), across=4 if len(columns) > 6 else 3)
    for axes, column in zip(grid, columns, strict=True):
        if isinstance(column, Numeric):
            _outline(axes, *shares[column.name], bin_edges(column))
            if column.kind == "date":  # matplotlib, too, counts days from 1970
                axes.xaxis.set_major_locator(ticks := AutoDateLocator(minticks=2, maxticks=5))
                axes.xaxis.set_major_formatter(ConciseDateFormatter(ticks))
        else:
            _levels(axes, column, *shares[column.name])
        axes.set_title(short(column.name))
    return figure


def _levels(axes: Axes, column: ColumnType, real: np.ndarray, generated: np.ndarray) -> None:
    shown = np.sort(np.argsort(-real, kind="stable")[:MOST_BARS])
    edges = np.arange(len(shown) + 1) - 0.5
    _outline(axes, real[shown], generated[shown], edges)
    axes.vlines(edges[1:-1], 0, np.minimum(real[shown][:-1], real[shown][1:]), "white")
    labels = [str(column.levels[index]) for index in shown]
    stride = -(-len(shown) // (7 if max(map(len, labels)) < 4 else 4))
    ticks = range(0, len(shown), stride)
    axes.set_xticks(ticks, [short(labels[index], 24 // len(ticks)) for index in ticks])


def _outline(axes: Axes, real: np.ndarray, generated: np.ndarray, edges: np.ndarray) -> None:
    axes.stairs(real, edges, fill=True, color=PALE)
    axes.stairs(generated, edges, color=ORANGE, linewidth=1.4, zorder=3)

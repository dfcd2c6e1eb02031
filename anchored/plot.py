"""The picture of a result."""

from collections.abc import Hashable, Mapping, Sequence

import networkx as nx
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_INK, _ACCENT = "#33475b", "#c8501e"
_STYLES = {
    "->": {"arrowstyle": "-|>", "color": _INK},
    "--": {"arrowstyle": "-", "color": _ACCENT},
    "<->": {"arrowstyle": "<|-|>", "color": _INK, "linestyle": "--", "connectionstyle": "arc3,rad=0.2"},
}

Edges = Mapping[str, Sequence[tuple[Hashable, Hashable]]]  # by their arrow in edge text


def figure_of(cpdag: nx.DiGraph, edges: Edges, grid: pd.DataFrame, error_variance: float) -> Figure:
    """The graph on the left; the edge count and the score along the grid on the right."""
    side = max(5.0, 1.5 * len(cpdag) ** 0.5)
    figure = Figure(figsize=(side + 4, side), layout="constrained")
    axes = figure.subplot_mosaic([["graph", "edges"], ["graph", "score"]], width_ratios=[side, 4])
    _draw_graph(axes["graph"], cpdag, edges)
    for column, label in (("edges", "edges"), ("score", "score (lower is better)")):
        axes[column].plot(grid["error_variance"], grid[column], marker=".", color=_INK)
        axes[column].axvline(error_variance, color=_ACCENT, label=f"chosen: {error_variance:.3g}")
        axes[column].set(xlabel="error variance", ylabel=label)
    axes["edges"].yaxis.set_major_locator(MaxNLocator(integer=True))
    axes["edges"].legend()
    return figure


def _draw_graph(axes: Axes, cpdag: nx.DiGraph, edges: Edges) -> None:
    """Nodes on a circle, where no straight edge crosses a third node, with neighbours near each other."""
    circle = nx.circular_layout(list(nx.dfs_preorder_nodes(cpdag.to_undirected())))
    places = {node: (x, y) for node, (x, y) in circle.items()}
    box = {"boxstyle": "round", "facecolor": "white", "edgecolor": _INK}
    labels = {
        node: axes.text(*place, str(node), ha="center", va="center", size=9, bbox=box, parse_math=False, usetex=False)
        for node, place in places.items()
    }
    for arrow, pairs in edges.items():
        for a, b in pairs:
            ends = {"patchA": labels[a].get_bbox_patch(), "patchB": labels[b].get_bbox_patch()}
            axes.annotate("", places[b], places[a], arrowprops=_STYLES[arrow] | ends)
    axes.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2))
    axes.set_title("orange: direction unknown; dashed: hidden confounder", size=9)
    axes.set_axis_off()

"""The picture of a result."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import networkx as nx
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

if TYPE_CHECKING:
    from anchored.result import Result

_INK, _ACCENT = "#33475b", "#c8501e"


def figure_of(result: "Result") -> Figure:
    """The graph on the left; the edge count and the score along the grid on the right."""
    side = max(5.0, 1.5 * len(result.cpdag) ** 0.5)
    figure = Figure(figsize=(side + 4, side), layout="constrained")
    axes = figure.subplot_mosaic([["graph", "edges"], ["graph", "score"]], width_ratios=[side, 4])
    _draw_graph(axes["graph"], result)
    for column, label in (("edges", "edges"), ("score", "score (lower is better)")):
        axes[column].plot(result.grid["error_variance"], result.grid[column], marker=".", color=_INK)
        axes[column].axvline(result.error_variance, color=_ACCENT, label=f"chosen: {result.error_variance:.3g}")
        axes[column].set(xlabel="error variance", ylabel=label)
    axes["edges"].yaxis.set_major_locator(MaxNLocator(integer=True))
    axes["edges"].legend()
    return figure


def _places(result: "Result") -> dict[Hashable, tuple[float, float]]:
    """Nodes on a circle, where no straight edge crosses a third node, with neighbours near each other."""
    skeleton = result.cpdag.to_undirected()
    places = nx.circular_layout(list(nx.dfs_preorder_nodes(skeleton)))
    return {node: (x, y) for node, (x, y) in places.items()}


def _draw_graph(axes: Axes, result: "Result") -> None:
    places = _places(result)
    box = {"boxstyle": "round", "facecolor": "white", "edgecolor": _INK}
    labels = {
        node: axes.text(*place, str(node), ha="center", va="center", size=9, bbox=box, parse_math=False, usetex=False)
        for node, place in places.items()
    }
    styles = (
        (result.directed, {"arrowstyle": "-|>", "color": _INK}),
        (result.undirected, {"arrowstyle": "-", "color": _ACCENT}),
        (
            result.confounded,
            {"arrowstyle": "<|-|>", "color": _INK, "linestyle": "--", "connectionstyle": "arc3,rad=0.2"},
        ),
    )
    for edges, style in styles:
        for a, b in edges:
            ends = {"patchA": labels[a].get_bbox_patch(), "patchB": labels[b].get_bbox_patch()}
            axes.annotate("", places[b], places[a], arrowprops=style | ends)
    axes.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2))
    axes.set_title("orange: direction unknown; dashed: hidden confounder", size=9)
    axes.set_axis_off()

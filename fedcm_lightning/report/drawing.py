"""The causal graph as a figure: nodes and arrows while it is small, and then a matrix."""

from collections.abc import Collection, Mapping

from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from fedcm_lightning.graph import ADMG, PartialGraph
from fedcm_lightning.report.content import Picture
from fedcm_lightning.report.style import BLUE, GREY, INK, ORANGE, WIDTH, short

MOST_ARROWS, MOST_LAYERS, MOST_PER_LAYER = 40, 9, 10
MOST_IN_MATRIX = 80

Point = tuple[float, float]


def draw_graph(partial: PartialGraph, shared: Collection[str]) -> Picture:
    """`shared` holds nodes."""
    layers, known = _layers(partial.extension()), partial.known
    edges = len(known.directed_edges) + len(known.bidirected_edges) + len(partial.undirected_edges)
    if edges <= MOST_ARROWS and len(layers) <= MOST_LAYERS and max(map(len, layers)) <= MOST_PER_LAYER:
        caption = (
            "Filled nodes have shared mechanisms, and hollow ones local. A dashed arc is a hidden common cause. "
            "A line without an arrow is a cause of unknown direction."
        )
        return Picture("graph", _diagram(partial, layers, shared), caption)
    caption = (
        "A black square: the row causes the column. An orange diamond: a hidden common cause. A grey dot: a cause of "
        "unknown direction. On the diagonal, filled nodes have shared mechanisms, and hollow ones local."
    )
    if len(known.nodes) > MOST_IN_MATRIX:
        caption += f" The first {MOST_IN_MATRIX} nodes are shown; graph.txt has all."
    return Picture("graph", _matrix(partial, shared), caption)


def _layers(graph: ADMG) -> list[list[str]]:
    """Nodes by the longest path that leads to them, each layer in the order of its parents."""
    depth: dict[str, int] = {}
    for node in graph.nodes:
        depth[node] = 1 + max((depth[parent] for parent in graph.parents(node)), default=-1)
    height: dict[str, float] = {}

    def pull(node: str) -> float:
        return sum(height[parent] for parent in graph.parents(node)) / max(1, len(graph.parents(node)))

    layers = []
    for level in range(max(depth.values()) + 1):
        layers.append(sorted((node for node in depth if depth[node] == level), key=pull))
        height |= {node: index - (len(layers[-1]) - 1) / 2 for index, node in enumerate(layers[-1])}
    return layers


def _diagram(partial: PartialGraph, layers: list[list[str]], shared: Collection[str]) -> Figure:
    """One unit is one inch."""
    step, graph = min(2.2, WIDTH / len(layers)), partial.known
    at = {
        node: ((level - (len(layers) - 1) / 2) * step, 0.85 * ((len(layer) - 1) / 2 - index))
        for level, layer in enumerate(layers)
        for index, node in enumerate(layer)
    }
    height = 0.85 * max(map(len, layers)) + 1.3
    figure = Figure((WIDTH, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-WIDTH / 2, WIDTH / 2), ylim=(-height / 2, height / 2))
    axes.set_axis_off()
    for edges, ends in ((graph.directed_edges, "-|>"), (partial.undirected_edges, "-")):
        for a, b in edges:
            axes.add_artist(_edge(at[a], at[b], ends, 0.7 * _blocked(at, a, b), INK))
    for a, b in graph.bidirected_edges:
        axes.add_artist(_edge(at[a], at[b], "<|-|>", -0.7, ORANGE, dashed=True))
    across, up = zip(*at.values(), strict=True)
    axes.scatter(across, up, 300, _fills(at, shared), edgecolors=BLUE, linewidths=1.8, zorder=3)
    backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
    for node, (x, y) in at.items():
        size = len(graph.columns(node))
        label = short(node, int(12 * step)) + (f"\n{size} columns" if size > 1 else "")
        axes.text(x, y - 0.2, label, ha="center", va="top", size=10, bbox=backing)
    return figure


def _blocked(at: Mapping[str, Point], a: str, b: str) -> bool:
    """Whether the straight line between two nodes touches a third or its label."""
    start, end = complex(*at[a]), complex(*at[b])
    relative = ((complex(*point) - start) / (end - start) for node, point in at.items() if node not in (a, b))
    return any(0 < each.real < 1 and abs(each.imag * (end - start)) < 0.35 for each in relative)


def _edge(a: Point, b: Point, ends: str, bulge: float, colour: str, dashed: bool = False) -> FancyArrowPatch:
    bend = -max(-0.5, min(0.5, 2 * bulge / abs(complex(*a) - complex(*b))))
    return FancyArrowPatch(
        a,
        b,
        arrowstyle=ends,
        connectionstyle=f"arc3,rad={bend}",
        color=colour,
        linestyle="--" if dashed else "-",
        mutation_scale=13,
        shrinkA=11,
        shrinkB=11,
    )


def _fills(nodes: Collection[str], shared: Collection[str]) -> list[str]:
    return [BLUE if node in shared else "white" for node in nodes]


def _matrix(partial: PartialGraph, shared: Collection[str]) -> Figure:
    graph = partial.known
    at = {node: index for index, node in enumerate(graph.nodes[:MOST_IN_MATRIX])}
    size, labels = len(at), [short(node, 20) for node in at]
    figure = Figure((WIDTH, WIDTH))
    axes = figure.add_axes((0.15, 0.01, 0.84, 0.84), xlim=(-1, size), ylim=(size, -1))
    axes.set_axis_off()
    axes.hlines(range(size), -0.6, size - 0.4, "#e4e7eb", linewidth=0.6, zorder=0)
    axes.vlines(range(size), -0.6, size - 0.4, "#e4e7eb", linewidth=0.6, zorder=0)
    font, area = min(9.0, 500 / size), min(110.0, (340 / size) ** 2)
    for index, label in enumerate(labels):
        axes.text(-0.8, index, label, ha="right", va="center", size=font)
        axes.text(index, -0.8, label, ha="center", va="bottom", size=font, rotation=90)
    hidden = [(b, a) for a, b in graph.bidirected_edges]  # below the diagonal, which causes leave free
    marks = ((graph.directed_edges, "s", INK), (hidden, "D", ORANGE), (partial.undirected_edges, "o", GREY))
    for edges, marker, colour in marks:
        cells = [(at[b], at[a]) for a, b in edges if a in at and b in at]
        axes.scatter([x for x, _ in cells], [y for _, y in cells], area, colour, marker=marker, linewidths=0)
    axes.scatter(range(size), range(size), area, _fills(at, shared), edgecolors=BLUE)
    return figure

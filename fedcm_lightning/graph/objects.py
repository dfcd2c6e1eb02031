"""Graphs that other libraries hold, and lists of edges. They are known by their attributes, so none is imported."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import networkx as nx
import numpy as np

from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph.drawings import Attributes, Drawing, unquote
from fedcm_lightning.graph.edge_text import parse_edge_text, spell
from fedcm_lightning.graph.sketch import Sketch

_ARROWS = ("->", "<-", "<->", "--")
_DIRECTIONS = {"bidirected": "both", "undirected": "none"}
_EDGE_FORMS = 'Write each edge as (cause, effect), or with its arrow, as in ("A", "<->", "B").'


def object_sketch(source: Any) -> Sketch:
    """The sketch of a graph of networkx, pgmpy, y0 or anchored, or of a list of edges. A node's name is `str(node)`.

    >>> object_sketch([(0, 1), (1, "<->", 2)]).bidirected
    {('1', '2')}
    """
    if isinstance(source, nx.Graph):
        return _networkx(source, hidden=getattr(source, "latents", ()))
    if isinstance(getattr(source, "undirected", None), nx.Graph):  # y0, where "undirected" means bidirected
        return _networkx(source.directed, confounded=source.undirected.edges)
    if isinstance(getattr(source, "err_graph", None), nx.Graph):  # pgmpy's structural equation models
        return _networkx(source.graph, confounded=source.err_graph.edges, hidden=source.latents)
    if callable(getattr(source, "to_text", None)):  # anchored's result, and our own graphs
        return parse_edge_text(source.to_text())
    # A mapping may list parents or children, and a table may be a matrix to be read either way.
    is_table = hasattr(source, "columns") or (
        isinstance(source, Mapping) and not isinstance(source, nx.reportviews.OutEdgeView)
    )
    if is_table or isinstance(source, bytes) or not isinstance(source, Iterable):
        raise GraphError(
            'Give the graph as text such as "A -> B", a path, a list of (cause, effect) pairs, or a graph of networkx, '
            f"pgmpy, y0 or anchored, not a {type(source).__name__}."
        )
    sketch = parse_edge_text("\n".join(_statement(edge, number) for number, edge in enumerate(source, start=1)))
    if not (sketch.directed or sketch.bidirected or sketch.undirected):
        raise GraphError(f"The list holds no edge. {_EDGE_FORMS}")
    return sketch


def _statement(edge: Any, number: int) -> str:
    """One item of a list of edges, as edge text."""
    match edge.tolist() if isinstance(edge, np.ndarray) else edge:
        case str():
            return edge
        case [a, str(arrow), b] if arrow in _ARROWS:
            return f"{spell(str(a))} {arrow} {spell(str(b))}"
        case [a, b] | [a, b, Real()] if not any(isinstance(end, list | set) for end in (a, b)):  # a weight, or a key
            return f"{spell(str(a))} -> {spell(str(b))}"
        case [a, b, Mapping() as attributes]:
            drawn = Drawing(directed=True).arrow(str(a), str(b), _edge_attributes(a, b, attributes))
            return f"{spell(str(a))} {drawn} {spell(str(b))}" if drawn else ""
    raise GraphError(f"Item {number} of the list, {edge!r}, is no edge. {_EDGE_FORMS}")


def _networkx(
    graph: nx.Graph, confounded: Iterable[Sequence[Hashable]] = (), hidden: Iterable[Hashable] = ()
) -> Sketch:
    drawing = Drawing(graph.is_directed())
    open_edges = set(map(frozenset, getattr(graph, "undirected_edges", ())))  # pgmpy's PDAG holds them as both arcs
    for node, attributes in graph.nodes(data=True):
        drawing.nodes[node] = _words(attributes) | ({"latent": "true"} if attributes.get("hidden") else {})
    for node in hidden:
        drawing.nodes.setdefault(node, {})["latent"] = "true"
    for a, b, *key, attributes in graph.edges(data=True, **({"keys": True} if graph.is_multigraph() else {})):
        kinds = [*key, "undirected"] if frozenset((a, b)) in open_edges else key
        drawing.edges.append((a, b, _edge_attributes(a, b, attributes, kinds)))
    drawing.edges += [(a, b, {"dir": "both"}) for a, b in confounded]
    sketch = drawing.sketch({node: str(node) for node in drawing.nodes})
    if mutual := sorted(edge for edge in sketch.directed if edge[::-1] in sketch.directed):
        a, b = mutual[0]
        raise GraphError(
            f'The graph has a cycle: {a} -> {b}, {b} -> {a}. Give these edges the attribute dir="both" if they mean a '
            'hidden common cause, or dir="none" for an unknown direction. From anchored, pass the whole result.'
        )
    return sketch


def _edge_attributes(a: Hashable, b: Hashable, attributes: Mapping[Any, Any], kinds: Sequence[Any] = ()) -> Attributes:
    """An edge's attributes in DOT's words, whether its kind is a key, a `type` or a flag."""
    marks = attributes.get("marks", attributes)
    if isinstance(marks, Mapping) and all(str(marks.get(end)) in ("-", ">", "o") for end in (a, b)):
        raise GraphError("The edges of a MAG or a PAG are not direct causes. Give the graph as a DAG, PDAG or ADMG.")
    words = _words(attributes)
    said = [*kinds, *(words.get(key) for key in ("type", "edge_type", "kind")), *filter(attributes.get, _DIRECTIONS)]
    direction = next((direction for kind, direction in _DIRECTIONS.items() if kind in said), None)
    return words | {"dir": direction} if direction else words


def _words(attributes: Mapping[Any, Any]) -> Attributes:
    """networkx keeps the quotes of what it read from DOT."""
    return {str(key): unquote(str(value)) for key, value in attributes.items()}

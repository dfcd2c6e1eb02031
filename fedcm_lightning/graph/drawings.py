"""DOT and GML, where an edge's meaning lies in the arrowheads that it is drawn with."""

import html
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, product
from typing import Any

import networkx as nx

from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph.projection import project
from fedcm_lightning.graph.sketch import Sketch

Attributes = dict[str, str]

# pydot's parser is slow, and its time multiplies with each level of braces.
MAX_DOT_CHARACTERS = 100_000
MAX_DOT_DEPTH = 4

_DOT_STRING = r'"(?:[^"\\]|\\.)*+"?'
_DOT_HTML = r"<(?!-)(?:[^<>]|<[^<>]*+>)*+>"
_DOT_TEXT = re.compile(rf"{_DOT_STRING}|{_DOT_HTML}|(?://|#)[^\n]*|/\*.*?(?:\*/|$)", re.DOTALL)
_DOT_NODE = re.compile(rf"{_DOT_STRING}|{_DOT_HTML}|[^:]*", re.DOTALL)  # what comes before a port
_NO_COLOUR = re.compile(r"invis|none|transparent|#[0-9a-f]{6}00", re.IGNORECASE)
_ARROWS = {(False, True): "->", (True, False): "<-", (True, True): "<->", (False, False): "--"}


@dataclass
class Scope:
    """A DOT graph or subgraph: the names that lead to it, the defaults that it sets itself, and its nodes."""

    path: tuple[str, ...] = ()
    defaults: dict[str, Attributes] = field(default_factory=lambda: {"graph": {}, "node": {}, "edge": {}})
    members: list[str] = field(default_factory=list)


class Drawing:
    """Nodes and edges by identifier, with their attributes."""

    def __init__(self, directed: bool, strict: bool = False) -> None:
        self.directed, self.strict = directed, strict
        self.nodes: dict[Hashable, Attributes] = {}
        self.edges: list[tuple[Hashable, Hashable, Attributes]] = []
        self.subgraphs: dict[tuple[str, ...], Scope] = {}  # DOT opens one again by its name
        self._drawn: dict[Hashable, Attributes] = {}

    def draw(self, a: str, b: str, defaults: Attributes, attributes: Attributes) -> None:
        """Add a DOT edge. Naming it again in a strict graph, or by the same key, changes it instead."""
        key = None if self.strict else attributes.get("key", len(self.edges))
        identity = ((a, b) if self.directed else frozenset((a, b)), key)
        if identity not in self._drawn:
            self.edges.append((a, b, self._drawn.setdefault(identity, dict(defaults))))
        self._drawn[identity].update(attributes)

    def sketch(self, names: Mapping[Hashable, str]) -> Sketch:
        """What the drawing shows. Invisible nodes and edges only place the others."""
        sketch = Sketch()
        shown = {key: name for key, name in names.items() if not _is_invisible(self.nodes[key])}
        for name in shown.values():
            if name in sketch.nodes:
                raise GraphError(f'Two nodes are both called "{name}". Give each the name of its own column.')
            sketch.add_node(name)
        for a, b, attributes in self.edges:
            if arrow := self.arrow(names[a], names[b], attributes):
                if unseen := [names[end] for end in (a, b) if end not in shown]:
                    raise GraphError(
                        f'A visible edge ends at the invisible node "{unseen[0]}". If that is an unobserved variable, '
                        "mark it with latent=true instead; otherwise draw the edge between the variables themselves."
                    )
                sketch.add_edge(names[a], arrow, names[b])
        return project(sketch, {name for key, name in shown.items() if _is_hidden(self.nodes[key])})

    def arrow(self, a: str, b: str, attributes: Attributes) -> str | None:
        """The arrow of edge text that an edge is drawn as; None if it can't be seen."""
        if _is_invisible(attributes) or _NO_COLOUR.fullmatch(attributes.get("color", "")):
            return None
        if cluster := attributes.get("lhead") or attributes.get("ltail"):
            raise GraphError(
                f'The edge between "{a}" and "{b}" is drawn to the whole of "{cluster}". Draw one for each variable '
                "that it stands for, as in A -> {B C}."
            )
        direction = (attributes.get("dir") or ("forward" if self.directed else "none")).lower()
        tail = attributes.get("arrowtail", "normal") if direction in ("back", "both") else "none"
        head = attributes.get("arrowhead", "normal") if direction in ("forward", "both") else "none"
        arrow = _ARROWS[tail != "none", head != "none"]
        is_dashed_line = arrow == "--" and not _styles(attributes).isdisjoint({"dashed", "dotted"})
        if direction not in ("forward", "back", "both", "none") or "odot" in (tail, head) or is_dashed_line:
            raise GraphError(
                f'The edge between "{a}" and "{b}" is drawn ambiguously. Draw a cause as a plain arrow, a hidden '
                "common cause with dir=both, and an unknown direction as a solid line with dir=none."
            )
        return arrow


def parse_dot(text: str) -> Sketch:
    """Read DOT. A node's name is its identifier or, where that is just a number, its label."""
    # Building pydot's grammar takes a moment, which only DOT files should pay.
    from pydot.dot_parser import ParseException, graphparser

    bare = _DOT_TEXT.sub(lambda match: "\n" * match.group().count("\n"), text)
    depth = max(accumulate(1 if brace == "{" else -1 for brace in re.findall("[{}]", bare)), default=0)
    if len(text) > MAX_DOT_CHARACTERS or depth > MAX_DOT_DEPTH:
        raise GraphError(
            f"DOT is limited to {MAX_DOT_CHARACTERS:,} characters and {MAX_DOT_DEPTH} levels of braces. "
            "Write this graph as edge text, one A -> B a line."
        )
    try:
        graph, *others = graphparser.parse_string(text, parse_all=True)
    except ParseException as error:
        raise GraphError(
            f"Line {error.lineno} is not valid DOT ({error.line.strip()[:60]}). A name with spaces or hyphens goes in "
            "double quotes, and a hidden common cause is A -> B [dir=both]."
        ) from None
    if others:
        raise GraphError("The DOT text holds several graphs. Keep one.")
    drawing = Drawing(directed=graph.get_type() == "digraph", strict=graph.get_strict())
    if wrong := re.search("<->?|--" if drawing.directed else "<->?|->", bare):  # pydot misreads these silently
        line = bare.count("\n", 0, wrong.start()) + 1
        raise GraphError(
            f'Line {line}: a DOT {graph.get_type()} has no "{wrong.group()}" edges. In a digraph, write A -> B, '
            "and add [dir=none] for an unknown direction or [dir=both] for a hidden common cause."
        )
    _add_dot_statements(drawing, graph.obj_dict, Scope(), Scope().defaults)
    return drawing.sketch({key: _dot_name(str(key), each) for key, each in drawing.nodes.items()})


def parse_gml(text: str) -> Sketch:
    """Read GML. A node's name is its label, its name or its id, whichever comes first."""
    try:
        graph = nx.parse_gml(text.encode("ascii", "xmlcharrefreplace").decode(), label=None)
    except (nx.NetworkXError, AttributeError, TypeError, IndexError) as error:  # networkx trusts the nesting
        raise GraphError(f"The GML can't be read: {error}") from None
    drawing = Drawing(graph.is_directed())
    drawing.nodes = {str(key): _plain(attributes) for key, attributes in graph.nodes(data=True)}
    drawing.edges = [(str(a), str(b), _plain(each) | _yed_arrows(each)) for a, b, each in graph.edges(data=True)]
    return drawing.sketch({key: each.get("label") or each.get("name", str(key)) for key, each in drawing.nodes.items()})


def _add_dot_statements(
    drawing: Drawing, graph: Mapping[str, Any], scope: Scope, inherited: Mapping[str, Attributes]
) -> list[str]:
    """Add the statements of a pydot graph in their written order, on which defaults depend. Return their nodes."""
    defaults, members = {kind: inherited[kind] | own for kind, own in scope.defaults.items()}, scope.members

    def nodes_of(end: str | Mapping[str, Any]) -> list[str]:
        if not isinstance(end, str):
            inner = Scope((*scope.path, unquote(end["name"]) or f"{{{len(drawing.subgraphs)}}}"))
            return _add_dot_statements(drawing, end, drawing.subgraphs.setdefault(inner.path, inner), defaults)
        key = unquote(_DOT_NODE.findall(end)[0])
        drawing.nodes.setdefault(key, dict(defaults["node"]))
        return [key]

    statements = [each for kind in ("nodes", "edges", "subgraphs") for same in graph[kind].values() for each in same]
    for statement in sorted(statements, key=lambda each: each["sequence"]):
        attributes = {unquote(key): unquote(value or "true") for key, value in statement["attributes"].items()}
        if statement["type"] == "edge":
            tails, heads = map(nodes_of, statement["points"])
            for a, b in product(tails, heads):
                drawing.draw(a, b, defaults["edge"], attributes)
            members += tails + heads
        elif statement["type"] != "node":
            members += nodes_of(statement)
        elif (kind := statement["name"].lower()) in defaults:
            defaults[kind] |= attributes
            scope.defaults[kind] |= attributes
        else:
            members += nodes_of(statement["name"])
            drawing.nodes[members[-1]].update(attributes)
    return list(dict.fromkeys(members))


def _dot_name(key: str, node: Attributes) -> str:
    return node.get("label", key).replace("\\N", key) if key.isdigit() else key


def unquote(text: str) -> str:
    """The text of a DOT identifier, which is the same bare, in quotes and in angle brackets."""
    if re.fullmatch(_DOT_HTML, text):
        return html.unescape(re.sub("<[^<>]*>", "", text[1:-1])).strip()
    return text[1:-1].replace('\\"', '"') if text.startswith('"') else text


def _plain(attributes: Mapping[str, Any]) -> Attributes:
    return {key: str(value) for key, value in attributes.items()}


def _yed_arrows(edge: Mapping[str, Any]) -> Attributes:
    """The arrowheads that the yEd editor saved, in DOT's words."""
    drawn = edge.get("graphics")
    if not isinstance(drawn, dict) or drawn.keys().isdisjoint({"sourceArrow", "targetArrow"}):
        return {}
    return {"dir": "both", "arrowtail": drawn.get("sourceArrow", "none"), "arrowhead": drawn.get("targetArrow", "none")}


def _styles(attributes: Attributes) -> set[str]:
    return set(re.findall(r"\w+", attributes.get("style", "").lower()))


def _is_invisible(attributes: Attributes) -> bool:
    return not _styles(attributes).isdisjoint({"invis", "invisible"})


def _is_hidden(node: Attributes) -> bool:
    said = {key: value.lower() not in ("no", "false", "0") for key, value in node.items()}
    return said.get("latent", False) or said.get("unobserved", False) or not said.get("observed", True)

"""The model code of dagitty: `dag { U [latent]; U -> {X Y}; X -> Y }`."""

import re
from itertools import product

from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph.projection import project
from fedcm_lightning.graph.sketch import Sketch

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(
    rf"""(?P<skip>[\s;,]+|(?:\#|//)[^\n]*)
    |(?P<name>{_QUOTED}|(?:[+-]?[\d.]+[eE][+-]|\+)[\d.]+|-?[\w.][\w.\u0300-\u036f]*)
    |(?P<arrow><->|->|<-|--)
    |(?P<mark>[][{{}}=])
    |(?P<stray>.)""",
    re.VERBOSE,
)
_HIDDEN = {"latent", "unobserved", "l", "u"}
_SELECTED = {"selected", "s"}


def parse_dagitty(text: str) -> Sketch:
    """Read a `dag` or a `pdag`, and project out its latent variables. An error names the line."""
    parser = _Parser(text)
    try:
        parser.read_graph()
    except GraphError as error:
        raise GraphError(f"Line {parser.line} of the dagitty code: {error}") from None
    return project(parser.sketch, parser.hidden)


class _Parser:
    def __init__(self, text: str) -> None:
        self.sketch, self.hidden = Sketch(), set[str]()
        self._text = text
        self._tokens = (match for match in _TOKEN.finditer(text) if match.lastgroup != "skip")
        self._next = next(self._tokens, None)
        self._position = 0

    @property
    def line(self) -> int:
        return self._text.count("\n", 0, self._position) + 1

    def read_graph(self) -> None:
        kind = self._take("name").lower()
        if kind not in ("dag", "pdag"):
            raise GraphError(f'The edges of a "{kind}" are not direct causes. Give the graph as a dag or a pdag.')
        if self._at("name"):
            self._take("name")
        self._block()
        if self._next:
            self._take("the end")

    def _block(self) -> list[str]:
        """Read the statements between two braces, and return their nodes."""
        self._take("{")
        nodes = []
        while not self._at("}"):
            nodes += self._statement()
        self._take("}")
        return list(dict.fromkeys(nodes))

    def _statement(self) -> list[str]:
        left = self._operand()
        if self._at("="):  # a setting of the drawing, such as bb="0,0,1,1"
            self._take("=")
            self._take("name")
            return []
        nodes = list(left)
        for node in left:
            self.sketch.add_node(node)
        self._mark(left, self._attributes())
        while self._at("arrow"):
            arrow, right = self._take("arrow"), self._operand()
            for a, b in product(left, right):
                self.sketch.add_edge(a, arrow, b)
            if self._attributes() & {"latent", "unobserved", "selected"}:
                raise GraphError("A variable's status follows an edge. Put it on a line of its own: U [latent]")
            nodes, left = nodes + right, right
        return nodes

    def _operand(self) -> list[str]:
        return self._block() if self._at("{") else [self._take("name")]

    def _attributes(self) -> set[str]:
        """The keys of a list in square brackets, if one follows, except those set to false."""
        keys: set[str] = set()
        if self._at("["):
            self._take("[")
            while not self._at("]"):
                key, value = self._take("name").lower(), ""
                if self._at("="):
                    self._take("=")
                    value = self._take("name").lower()
                if value not in ("false", "no", "0"):
                    keys.add(key)
            self._take("]")
        return keys

    def _mark(self, nodes: list[str], attributes: set[str]) -> None:
        if attributes & _SELECTED:
            raise GraphError(
                "Selection bias can't be modelled. Remove [selected] only if the rows were not chosen by this variable."
            )
        if attributes & _HIDDEN:
            self.hidden.update(nodes)

    def _at(self, kind: str) -> bool:
        return self._next is not None and kind in (self._next.lastgroup, self._next["mark"])

    def _take(self, kind: str) -> str:
        token = self._next
        if token is None:
            raise GraphError("The code ends too early. Close every bracket and brace.")
        self._position = token.start()
        text = token.group()
        is_glued = text.startswith(("-", "+")) and self._text[self._position - 1].isalnum()  # a hyphen inside a name
        if not self._at(kind) or (kind == "name" and is_glued):
            raise GraphError(
                f"{text!r} is unexpected here. Edges are ->, <-, <-> and --; a name with spaces or hyphens goes in "
                "double quotes."
            )
        self._next = next(self._tokens, None)
        return re.sub(r'\\(["\\])', r"\1", text[1:-1]) if text.startswith('"') else text

"""Edge text: `A -> B`, `A <-> B`, `A -- B` and `baseline = age, sex`, one statement a line."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph.sketch import Sketch

# Word processors turn hyphens into these dashes, and straight quotes into curly ones.
_DASH = r"[-\u2010-\u2015\u2212]"
_TOKEN = re.compile(
    rf"""(?P<quoted>"(?:[^"\\]|\\.)*+"?|\u201c[^\u201c\u201d]*\u201d)
    |(?P<both>(?:<{_DASH}+>|\u2190{_DASH}*[>\u2192]|[\u2194\u27f7\u21d4])\ufe0f?)
    |(?P<right>(?<!{_DASH}){_DASH}+>|[\u2192\u27f6\u21d2\u2794\u279c\u279d\u279e\u27a1]\ufe0f?)
    |(?P<left><{_DASH}+|[\u2190\u27f5\u21d0\u2b05]\ufe0f?)
    |(?P<line>-{{2,}})
    |(?P<comment>(?<![^\s;"])\#.*)
    |(?P<mark>[=,;])""",
    re.VERBOSE,
)
_ARROWS = {"both": "<->", "right": "->", "left": "<-", "line": "--"}
_AMBIGUOUS = re.compile(
    rf"""[<>"\#{{}}|~\u201c-\u201e\u2190-\u21ff\x00-\x1f\u200b\ufeff]
    |(?:^|\s){_DASH}(?:\s|$)|{_DASH}$|:$|(?:^|\s)/[/*]|^'.*'$|^\.\.\.$|^\u2026$|^[*\u2022]\s|^\d+[.)]\s""",
    re.VERBOSE,
)
_CIRCLE_MARK = re.compile(r"\so-[>o]\s|\s<-o\s")
_BARE = re.compile(r"\w+(?:[ .-]\w+)*")
_QUOTE_HINT = 'A name that holds such marks goes in double quotes: "age > 65".'


@dataclass(frozen=True)
class _Token:
    kind: str  # "name", "arrow", or the mark itself
    text: str


def parse_edge_text(text: str) -> Sketch:
    """Read edge text. An error names the line."""
    sketch = Sketch()
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            for statement in _statements(line):
                _add_statement(sketch, statement)
        except GraphError as error:
            raise GraphError(f"Line {number} ({_excerpt(line)}): {error}") from None
    return sketch


def write_edge_text(sketch: Sketch, order: tuple[str, ...]) -> str:
    """Edge text that reads back as `sketch`, with its statements in the given order of nodes."""
    rank = {node: index for index, node in enumerate(order)}
    lines = [f"{spell(node)} = {', '.join(map(spell, sketch.groups[node]))}" for node in order if node in sketch.groups]
    mentioned = set(sketch.groups)
    for arrow, edges in (("->", sketch.directed), ("<->", sketch.bidirected), ("--", sketch.undirected)):
        for a, b in sorted(edges, key=lambda edge: (rank[edge[0]], rank[edge[1]])):
            lines.append(f"{spell(a)} {arrow} {spell(b)}")
            mentioned |= {a, b}
    lines += [spell(node) for node in order if node not in mentioned]
    return "".join(f"{line}\n" for line in lines)


def spell(name: str) -> str:
    """A name as edge text, in quotes unless it is plain words."""
    if not (name.isprintable() and unicodedata.is_normalized("NFC", name)):
        return json.dumps(name)  # escapes survive the tidying that all graph text gets
    is_bare = _BARE.fullmatch(name) and not _CIRCLE_MARK.search(f" {name} ")
    return name if is_bare else json.dumps(name, ensure_ascii=False)


def _excerpt(line: str, width: int = 60) -> str:
    line = line.strip()
    return line if len(line) <= width else f"{line[:width]}..."


def _statements(line: str) -> list[list[_Token]]:
    statements: list[list[_Token]] = [[]]
    for token in _tokens(line):
        if token.kind == ";":
            statements.append([])
        else:
            statements[-1].append(token)
    return [statement for statement in statements if statement]


def _tokens(line: str) -> Iterator[_Token]:
    position = 0
    for match in _TOKEN.finditer(line):
        yield from _bare_name(line[position : match.start()])
        position = match.end()
        if match.lastgroup == "quoted":
            yield _Token("name", _unquote(match.group()))
        elif match.lastgroup == "mark":
            yield _Token(match.group(), match.group())
        elif match.lastgroup in _ARROWS:
            if _CIRCLE_MARK.search(line, max(match.start() - 2, 0), match.end() + 2):
                raise GraphError("An edge with a circle mark leaves the graph open. Choose ->, <- or <->.")
            yield _Token("arrow", _ARROWS[match.lastgroup])
    yield from _bare_name(line[position:])


def _bare_name(text: str) -> Iterator[_Token]:
    name = text.strip()
    if mark := _AMBIGUOUS.search(name) or _CIRCLE_MARK.search(name):
        raise GraphError(
            f"{mark.group().strip() or mark.group()!r} is ambiguous here. Write an edge as A -> B, A <-> B or A -- B, "
            f"and a space before a # comment. {_QUOTE_HINT}"
        )
    if name:
        yield _Token("name", " ".join(name.split()))


def _unquote(text: str) -> str:
    if not text.startswith('"'):
        return text[1:-1]
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError:
        raise GraphError(r"A name in double quotes is a JSON string: close it, and write a backslash as \\.") from None


def _add_statement(sketch: Sketch, tokens: list[_Token]) -> None:
    names, links = [token.text for token in tokens[::2]], tokens[1::2]
    kinds = [link.kind for link in links]
    alternates = len(tokens) % 2 == 1 and all(token.kind == "name" for token in tokens[::2])
    if alternates and set(kinds) <= {"arrow"}:
        sketch.add_node(names[0])
        for left, link, right in zip(names, links, names[1:], strict=False):
            sketch.add_edge(left, link.text, right)
    elif alternates and kinds[0] == "=" and set(kinds[1:]) <= {","}:
        sketch.add_group(names[0], names[1:])
    else:
        raise GraphError(
            "Expected one name on each side of every arrow (A -> B), or a node and its columns "
            f"(baseline = age, sex). Give each edge its own line. {_QUOTE_HINT}"
        )

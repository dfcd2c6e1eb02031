"""Choose the reader for a graph's text, file or object."""

import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph.dagitty import parse_dagitty
from fedcm_lightning.graph.drawings import parse_dot, parse_gml
from fedcm_lightning.graph.edge_text import parse_edge_text
from fedcm_lightning.graph.objects import object_sketch
from fedcm_lightning.graph.sketch import Sketch

Graph = TypeVar("Graph")

MAX_CHARACTERS = 2_000_000

_COMMENTS = r"(?:\s|(?:\#|//)[^\n]*|/\*.*?\*/)*+"
_BODY = rf'{_COMMENTS}(?:[\w.]+|"[^"]*")?{_COMMENTS}\{{'
_OPENINGS = {
    rf"(?:dag|pdag|mag|pag)\b{_BODY}": parse_dagitty,
    rf"(?:strict\s+)?(?:di)?graph\b{_BODY}": parse_dot,
    r'(?:\w+\s+(?:"[^"]*"|[\d.]+)\s+)*+graph\s*\[\s*\w+[\s\[]+\S': parse_gml,
}
_SUFFIXES = {".dagitty": parse_dagitty, ".dot": parse_dot, ".gv": parse_dot, ".gml": parse_gml}
_FILE_NAME = re.compile(r"(?!.*--\s)[\w\s.:/\\~()-]+\.(?:txt|dag|dagitty|dot|gv|gml)", re.IGNORECASE)


def parse_sketch(text: str, suffix: str = "") -> Sketch:
    """Read a graph in the format that its opening words show, or else its file's suffix, or else as edge text."""
    if not isinstance(text, str):
        raise GraphError(f'A graph is text such as "A -> B", or a file of it, not a {type(text).__name__}.')
    if len(text) > MAX_CHARACTERS:
        raise GraphError(f"The graph is longer than the limit of {MAX_CHARACTERS:,} characters. Is this a data file?")
    text = re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", text).removeprefix("\ufeff").replace("\u00a0", " "))
    shown = (reader for opening, reader in _OPENINGS.items() if re.match(f"(?is){_COMMENTS}{opening}", text))
    try:
        sketch = next(shown, _SUFFIXES.get(suffix.lower(), parse_edge_text))(text) if text.strip() else Sketch()
    except RecursionError:
        raise GraphError("The graph's brackets are nested too deeply. List its edges one a line.") from None
    return _with_nodes(sketch)


def read_source(source: Any, build: Callable[[Sketch], Graph]) -> Graph:
    """Read a graph's text, file or object, and check it with `build`."""
    if isinstance(source, os.PathLike) or names_a_file(source):
        return read_file(Path(source), build)
    return build(parse_sketch(source) if isinstance(source, str) else _with_nodes(object_sketch(source)))


def read_file(path: str | Path, build: Callable[[Sketch], Graph]) -> Graph:
    """Read a graph file and check it with `build`. An error names the file."""
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            return build(parse_sketch(file.read(MAX_CHARACTERS + 1), Path(path).suffix))
    except OSError as error:
        raise GraphError(f"Can't read the graph file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise GraphError(f"{path} is not UTF-8 text. Save it as plain text with the encoding UTF-8.") from None
    except GraphError as error:
        raise GraphError(f"{path}: {error}") from None


def names_a_file(text: str) -> bool:
    """Whether a string ends like a graph file's name and holds no edge."""
    return isinstance(text, str) and bool(_FILE_NAME.fullmatch(text))


def _with_nodes(sketch: Sketch) -> Sketch:
    if not sketch.nodes:
        raise GraphError("The graph has no observed variable. Write one edge a line, such as: treatment -> outcome")
    return sketch

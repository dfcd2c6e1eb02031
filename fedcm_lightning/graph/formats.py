"""Choose the reader for a graph's text or file."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph.edge_text import parse_edge_text
from fedcm_lightning.graph.sketch import Sketch

Graph = TypeVar("Graph")


def parse_sketch(text: str) -> Sketch:
    """Read a graph's text."""
    sketch = parse_edge_text(text.removeprefix("\ufeff"))
    if not sketch.nodes:
        raise GraphError("The graph is empty. Write one edge a line, such as: treatment -> outcome")
    return sketch


def read_file(path: str | Path, build: Callable[[Sketch], Graph]) -> Graph:
    """Read a graph file and check it with `build`. An error names the file."""
    try:
        return build(parse_sketch(Path(path).read_text(encoding="utf-8")))
    except (OSError, UnicodeDecodeError, GraphError) as error:
        raise GraphError(f"{path}: {error}") from None

from typing import Any


def overlap_warnings(trained: Any, graph: Any, asked: Any) -> list[str]:
    return []

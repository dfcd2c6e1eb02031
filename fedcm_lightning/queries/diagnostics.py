from typing import Any


def diagnose(trained: Any) -> list[str]:
    return []

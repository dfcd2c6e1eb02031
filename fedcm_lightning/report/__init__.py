from typing import Any


def publish(trained: Any, notes: Any, effects: Any, path: Any, loggers: Any = ()) -> None:
    pass

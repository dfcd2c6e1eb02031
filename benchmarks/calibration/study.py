"""A study with a known answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

import fedcm_lightning as fedcm

Random = np.random.Generator
Ask = Callable[[fedcm.Run], fedcm.Effect]

LARGE = 400_000  # rows from which a truth without a closed form is averaged


@dataclass(frozen=True)
class Study:
    sites: dict[str, pd.DataFrame]
    graph: str
    questions: dict[str, tuple[Ask, float]]  # each with its true answer
    overrides: list[str] = field(default_factory=list)
    fault: str | None = None  # where an assumption fails, words that a warning about it has

    def fit(self, seed: int = 0, *overrides: str) -> fedcm.Run:
        settings = ["trainer.progress_bar=false", *self.overrides, *overrides]
        return fedcm.fit(self.sites, self.graph, seed=seed, overrides=settings)


def asking(truth: float, treatment: Any = "t", values: Any = (0, 1), **options: Any) -> tuple[Ask, float]:
    return lambda run: run.effect(treatment, "y", values, **options), float(truth)


def dealt(table: pd.DataFrame, site: int | np.ndarray = 3) -> dict[str, pd.DataFrame]:
    """To so many sites in turn, or to each row's own."""
    which = np.arange(len(table)) % site if isinstance(site, int) else site
    return {f"site {name}": rows for name, rows in table.groupby(which)}


def back_door(
    x: np.ndarray, t: np.ndarray, y: np.ndarray, truth: float, site: int | np.ndarray = 3, **more: Any
) -> Study:
    table = pd.DataFrame(x).add_prefix("x")
    graph = f"base = {', '.join(table)}\nbase -> t -> y\nbase -> y"
    return Study(dealt(table.assign(t=t, y=y), site), graph, {"": asking(truth)}, **more)

"""A fit and one effect, measured through the public interface alone, so that any release can run them."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import fedcm_lightning as fedcm
from benchmarks.harness import WARM_UP, peak_memory, timed


@dataclass(frozen=True)
class Workload:
    table: pd.DataFrame
    graph: str
    sites: int | None  # to deal the rows over, or None if the column "site" says where each is
    treatment: str
    outcome: str
    values: Any = None
    overrides: Sequence[str] = ()

    def fit(self, *overrides: str) -> "fedcm.Run":
        split = f"dataset.sites={self.sites}" if self.sites else "dataset.site_column=site"
        settings = [split, "trainer.progress_bar=false", *self.overrides, *overrides]
        return fedcm.fit(self.table, self.graph, overrides=settings)

    def answer(self, *overrides: str) -> float | None:
        return self.fit(*overrides).effect(self.treatment, self.outcome, self.values).estimate


class Cost(NamedTuple):
    seconds: float  # of CPU time
    megabytes: float  # that the work adds to its process at the peak
    estimate: float | None


def cost(workload: Workload) -> Cost:
    """A tiny fit comes first, so that no import is counted."""
    tiny = pd.DataFrame({"T": [0, 1] * 30, "Y": [row**0.5 for row in range(60)]})
    Workload(tiny, "T -> Y", 2, "T", "Y").answer(*WARM_UP)
    (estimate, seconds), megabytes = peak_memory(lambda: timed(workload.answer))
    return Cost(seconds, megabytes, estimate)


def save(workload: Workload, folder: Path) -> None:
    workload.fit().save(folder)


def megabytes_sent(workload: Workload) -> float:
    """By one site, in all the rounds of training."""
    with tempfile.TemporaryDirectory() as folder:
        workload.fit(f"output_dir={folder}", "report=false")
        return float(pd.read_csv(f"{folder}/metrics.csv").filter(like="bytes_sent").sum().sum() / 1e6)

"""What intervals and critics cost, in time and bytes, as ratios within one run."""

import tempfile
import time
from collections.abc import Sequence

import pandas as pd

from benchmarks.harness import WARM_UP, Bench, main, show
from benchmarks.overhead import studies


def measure(bench: Bench, table: pd.DataFrame, graph: str, sites: int, overrides: Sequence[str]) -> tuple[float, float]:
    """CPU seconds, and the megabytes that one site sends in all rounds."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        bench.fit(table, graph, sites, [f"output_dir={folder}", "report=false", *overrides])
        seconds = time.process_time() - started
        return seconds, pd.read_csv(f"{folder}/metrics.csv").filter(like="bytes_sent").sum().sum() / 1e6


def cost(bench: Bench) -> None:
    for name, case in studies().items():
        measure(bench, *case, WARM_UP)
        default, no_intervals, no_critics = (
            measure(bench, *case, each) for each in ([], ["intervals.replicas=0"], ["objective=likelihood"])
        )
        show(
            name,
            megabytes=default[1],
            bytes_over_no_intervals=default[1] / no_intervals[1],
            time_over_no_intervals=default[0] / no_intervals[0],
            time_over_no_critics=default[0] / no_critics[0],
        )


if __name__ == "__main__":
    main(__doc__, {"cost": cost})

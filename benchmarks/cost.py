"""What intervals and critics cost, in time and bytes, as ratios within one run."""

import tempfile
import time
from collections.abc import Sequence

import pandas as pd

from benchmarks.accuracy import FRONT_DOOR
from benchmarks.harness import Bench, adjusted, main, show
from benchmarks.trust import COVARIATES, confounded_rows
from fedcm_lightning.data.synthetic import front_door_example


def measure(bench: Bench, table: pd.DataFrame, graph: str, sites: int, overrides: Sequence[str]) -> tuple[float, float]:
    """CPU seconds, and the megabytes that one site sends in all rounds."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        bench.fit(table, graph, sites, [f"output_dir={folder}", "report=false", *overrides])
        seconds = time.process_time() - started
        return seconds, pd.read_csv(f"{folder}/metrics.csv").filter(like="bytes_sent").sum().sum() / 1e6


def cost(bench: Bench) -> None:
    cases = {
        "embedded example": (front_door_example().sample(5000), FRONT_DOOR, 5),
        "back door, 4 covariates": (confounded_rows(0, extra_for_sex=0), adjusted(COVARIATES, "t", "y"), 3),
    }
    for name, case in cases.items():
        measure(bench, *case, ["federation.rounds=1", "federation.tuning_rounds=1", "latents.steps=1"])  # warms up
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

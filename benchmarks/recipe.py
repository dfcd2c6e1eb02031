"""The time to reach the paper's accuracy, beside the paper's recipe run plainly."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd
import torch

from benchmarks.accuracy import FRONT_DOOR
from benchmarks.harness import Bench, conditional, counted, main, show, timed, tvd
from benchmarks.plain_recipe import PlainFederation
from fedcm_lightning.data.synthetic import DiscreteSCM
from fedcm_lightning.graph import ADMG

LEVELS, SITES, ROWS, DRAWS = 20, 5, 1000, 50_000
PAPER = np.array([0.08, 0.118])  # figures 3 and 5: P(X | Z), and the joint
LEARNING_RATES, MOST_SECONDS = (0.001, 0.0003), 180
SCHEDULE = {"federation.tuning_rounds": 40, "federation.rounds": 40, "latents.steps": 400, "critics.steps": 50}
SHARES = (1 / 20, 1 / 10, 1 / 5, 1 / 2, 1)


def distances(model: DiscreteSCM, samples: Iterable[pd.DataFrame]) -> np.ndarray:
    """The sites' mean of the paper's two measures."""
    truth = model.marginal([*"ZXY"])
    joints = (counted(table[[*"ZXY"]].astype(int), truth.shape) for table in samples)
    return np.mean([(tvd(*(conditional(p.sum(2)) for p in (each, truth)), 1), tvd(each, truth)) for each in joints], 0)


def plainly(model: DiscreteSCM, tables: list[pd.DataFrame], lr: float, limit: float) -> tuple[float, np.ndarray]:
    """The seconds up to the first round that is as good as the paper, or up to `limit`; and the best distances."""
    torch.manual_seed(0)
    federation, seconds, best = PlainFederation(tables, LEVELS, lr), 0.0, np.ones(2)
    while seconds < limit and (best > PAPER).any():
        seconds += timed(federation.run_round)[1]
        found = distances(model, (site.table(DRAWS) for site in federation.sites))
        best = min(best, found, key=lambda each: (each / PAPER).max())
    return seconds, best


def ours(bench: Bench, model: DiscreteSCM, tables: list[pd.DataFrame], share: float) -> tuple[float, np.ndarray]:
    """All of `fit`, with a `share` of each stage's rounds. Like the paper, it has no intervals."""
    overrides = ["intervals.replicas=0", *(f"{key}={round(share * full)}" for key, full in SCHEDULE.items())]
    run, seconds = timed(partial(bench.fit, tables, FRONT_DOOR, None, overrides, share=["X"]))
    return seconds, distances(model, (run.sample(DRAWS, site=site, seed=0) for site in run.sites))


def recipe(bench: Bench) -> None:
    for seed in bench.seeds(1):
        model = DiscreteSCM.random(ADMG.parse(FRONT_DOOR), {"X": LEVELS}, seed)
        tables = [model.sample(ROWS, SITES * seed + site) for site in range(SITES)]
        ours(bench, model, tables, SHARES[0])  # warms up
        tries = {share: ours(bench, model, tables, share) for share in SHARES}
        least = next((share for share in SHARES if (tries[share][1] <= PAPER).all()), 1)
        plain = MOST_SECONDS
        for lr in LEARNING_RATES:  # the faster one counts
            seconds, found = plainly(model, tables, lr, plain)
            plain = min(plain, seconds)
            show(f"model {seed}, plain recipe at {lr}", seconds=seconds, distances=found, paper=PAPER)
        for share in dict.fromkeys([least, 1]):
            seconds, found = tries[share]
            show(f"  {share:.0%} of our rounds", seconds=seconds, distances=found, times_faster=plain / seconds)


if __name__ == "__main__":
    main(__doc__, {"recipe": recipe})

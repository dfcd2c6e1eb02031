"""Federated estimates beside exact truth, and beside counting on the pooled rows."""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np
import pandas as pd

import fedcm_lightning as fedcm
from benchmarks.harness import Bench, adjusted, conditional, counted, main, show, tvd
from fedcm_lightning.data.synthetic import DiscreteSCM, LinearSCM
from fedcm_lightning.graph import ADMG

FRONT_DOOR = "Z -> X -> Y\nZ <-> Y"
CONFOUNDED = {
    "napkin": "W -> Z -> X -> Y\nW <-> X\nW <-> Y",
    "back door": "Z -> X -> Y\nZ -> Y",
    "two mediators": "X -> A -> B -> Y\nX <-> Y\nA -> Y",
    "two confounded components": "X -> A -> Y\nC -> A\nC -> X\nX <-> Y\nD -> Y\nC <-> D",
}
NHEFS_COVARIATES = ["sex", "race", "age", "education", "smokeintensity", "smokeyrs", "exercise", "active", "wt71"]
NHEFS = adjusted(NHEFS_COVARIATES, "qsmk", "wt82_71")
DRAWS = 100_000


def front_door_model(levels: int, seed: int) -> tuple[DiscreteSCM, pd.DataFrame]:
    model = DiscreteSCM.random(ADMG.parse(FRONT_DOOR), {"X": levels}, seed)
    return model, model.sample(5000, seed)


def generated_conditional(run: fedcm.Run, site: str, levels: int) -> np.ndarray:
    """P(X | Z), which is P(X | do(Z)), from samples."""
    return np.stack([counted(run.sample(DRAWS, {"Z": z}, site, seed=z)[["X"]], [levels]) for z in (0, 1)])


def mediator(bench: Bench) -> None:
    """The TVD of P(X | Z) at the worst site with X shared, and at the best site without federation."""
    for levels in (20, 128, 256):
        shared, alone, pooled = [], [], []
        for seed in bench.seeds(5):
            model, table = front_door_model(levels, seed)
            truth = conditional(model.marginal(["Z", "X"]))
            pooled.append(tvd(conditional(counted(table[["Z", "X"]], truth.shape)), truth, axis=1))
            for distances, share in ((shared, ["X"]), (alone, [])):
                run = bench.fit(table, FRONT_DOOR, 5, share=share, seed=seed)
                distances.append([tvd(generated_conditional(run, site, levels), truth, axis=1) for site in run.sites])
        worst = np.mean(shared, 0).max()
        show(
            f"{levels} levels",
            tvd=worst,
            pooled=np.mean(pooled),
            ratio=worst / np.mean(pooled),
            nofl=np.mean(alone, 0).min(),
        )


def joint(bench: Bench) -> None:
    ours, pooled = [], []
    for seed in bench.seeds(5):
        model, table = front_door_model(20, seed)
        truth, run = model.marginal(list(table)), bench.fit(table, FRONT_DOOR, 5, seed=seed)
        ours.append(
            [tvd(counted(run.sample(DRAWS, site=site, seed=0)[list(table)], truth.shape), truth) for site in run.sites]
        )
        pooled.append(tvd(counted(table, truth.shape), truth))
    worst = np.mean(ours, 0).max()
    show("joint, all shared", tvd=worst, pooled=np.mean(pooled), ratio=worst / np.mean(pooled))


def strongly_confounded(graph: ADMG, first_seed: int) -> Iterator[DiscreteSCM]:
    """Random models whose association is off by 0.15 or more, with no nearly empty cell around the treatment."""
    for seed in count(10_000 * first_seed):
        model = DiscreteSCM.random(graph, {}, seed)
        biased = abs(model.effect("X", "Y") - model.association("X", "Y")) >= 0.15
        around = sorted({*graph.ancestors("X"), *graph.children("X")} - {"Y"})
        if biased and model.marginal(around).min() > 0.002:
            yield model


def confounded(bench: Bench) -> None:
    for name, graph in CONFOUNDED.items():
        left = []
        for model in islice(strongly_confounded(ADMG.parse(graph), bench.first_seed), len(bench.seeds(3))):
            truth, estimate = (
                model.effect("X", "Y"),
                bench.fit(model.sample(40_000), graph, 5).effect("X", "Y").estimate,
            )
            left.append(abs(estimate - truth) / abs(model.association("X", "Y") - truth))
        show(name, share_of_bias_left=left)


def continuous(bench: Bench) -> None:
    left = []
    for seed in bench.seeds(4):
        model = LinearSCM.random(ADMG.parse(FRONT_DOOR), seed, binary=["Z"] if seed % 2 else [])
        table, truth = model.sample(8000, seed), model.effect("Z", "Y")
        estimate = bench.fit(table, FRONT_DOOR, 4, seed=seed).effect("Z", "Y", values=(0, 1)).estimate
        left.append(abs(estimate - truth) / abs(np.polyfit(table["Z"], table["Y"], 1)[0] - truth))
    show("continuous front door", share_of_bias_left=left)


def nhefs(bench: Bench) -> None:
    table = pd.read_csv(bench.data / "nhefs/NHEFS.csv")
    for seed in bench.seeds(3):
        effect = bench.fit(table, NHEFS, 5, seed=seed).effect("qsmk", "wt82_71")
        show(f"NHEFS, seed {seed}", estimate=effect.estimate, interval=effect.interval or ())


if __name__ == "__main__":
    main(__doc__, {each.__name__: each for each in (mediator, joint, confounded, continuous, nhefs)})

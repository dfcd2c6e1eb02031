"""Studies with a wide confounder, whose effect is 1."""

import numpy as np
import pandas as pd
from scipy.special import expit

import fedcm_lightning as fedcm

GRAPH, QUICK = "x -> t -> y\nx -> y", ["objective=likelihood", "trainer.progress_bar=false"]
UNDRAWN = "images.generator.rounds=0"


def confounded(cells, ill, seed=0):
    random, ill = np.random.default_rng([seed, 1]), (ill - ill.mean()) / ill.std()
    t = random.binomial(1, expit(ill))
    return pd.DataFrame({"x": cells, "t": t, "y": t + 1.5 * ill + random.normal(size=len(t))})


def embedded(random, factors, width):
    return np.tanh(factors @ random.normal(size=(factors.shape[1], width)) / 2) + 0.2 * random.normal(
        size=(len(factors), width)
    )


def fit(table, kind, graph=GRAPH, *more):
    return fedcm.fit(table, graph, overrides=[*QUICK, "dataset.sites=3", f"dataset.types={{x:{kind}}}", *more])


def assert_right(effect, width=0.35):
    assert effect.interval[0] < 1 < effect.interval[1] < effect.interval[0] + width and effect.crude.estimate > 1.6


def diagnoses(rows):
    random = np.random.default_rng(0)
    sets = [{*random.zipf(1.3, random.poisson(6)) % 3000} for _ in range(rows)]
    cells = [";".join(f"D{code}" for code in each) for each in sets]
    return confounded(cells, np.array([len(each & {2, 3, 5, 8, 13}) for each in sets], float))

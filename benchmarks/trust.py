"""Bounds beside the exact linear program, and how often intervals cover the truth."""

from itertools import count, islice

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.accuracy import FRONT_DOOR
from benchmarks.harness import Bench, adjusted, main, show
from benchmarks.linear_program import exact_bounds
from fedcm_lightning.data.synthetic import DiscreteSCM
from fedcm_lightning.graph import ADMG

BOW, INSTRUMENT = "X -> Y\nX <-> Y", "Z -> X -> Y\nX <-> Y"
APPENDIX_A5 = "Z -> W -> Y\nZ -> I -> Y\nZ <-> Y\nZ <-> W"
COVARIATES = ["sex", "a", "b", "c"]


def bounds(bench: Bench) -> None:
    for name, graph in (("bow", BOW), ("instrument", INSTRUMENT)):
        errors, distances = [], []
        models = ((seed, DiscreteSCM.random(ADMG.parse(graph), {}, seed)) for seed in count(bench.first_seed))
        # With few rows at one level of the instrument, sampling error alone moves the exact bounds by more than 0.03.
        usable = (each for each in models if name == "bow" or each[1].marginal(["Z"]).min() > 0.1)
        for seed, model in islice(usable, len(bench.seeds(6))):
            settings = [{"Z": 0}, {"Z": 1}] if name == "instrument" else [{}]
            exact = exact_bounds(np.stack([model.marginal(["X", "Y"], do) for do in settings]))
            effect = bench.fit(model.sample(30_000, seed), graph, 3, seed=seed).effect("X", "Y")
            errors.append(np.abs(np.subtract(effect.bounds, exact)).max())
            distances.append(max(effect.bounds_fit))
        show(name, worse_end_error=errors, worst_fit=max(distances))


def appendix(bench: Bench) -> None:
    margins, widths = [], []
    for seed in bench.seeds(10):
        model = DiscreteSCM.random(ADMG.parse(APPENDIX_A5), {}, seed)
        effect = bench.fit(model.sample(3000, seed), APPENDIX_A5, 3, share=["I"], seed=seed).effect("Z", "Y")
        truth = model.effect("Z", "Y")
        margins += [min(truth - site.bounds[0], site.bounds[1] - truth) for site in effect.sites.values()]
        widths.append(effect.bounds[1] - effect.bounds[0])
    held = sum(margin >= 0 for margin in margins)
    show("appendix A.5", held=held, of=len(margins), least_margins=sorted(margins)[:3], mean_width=np.mean(widths))


def confounded_rows(seed: int, extra_for_sex: float) -> pd.DataFrame:
    """900 rows with random linear confounding. The effect is 1, plus `extra_for_sex` where sex is 1."""
    random = np.random.default_rng(seed)
    x = np.column_stack([random.integers(0, 2, 900), random.normal(size=(900, 3))])
    signs = random.choice([-1, 1], 4)
    t = random.binomial(1, expit((x - x.mean(0)) @ (signs * random.uniform(0.3, 0.9, 4))))
    y = x @ (signs * random.uniform(0.5, 1.5, 4)) + t * (1 + extra_for_sex * x[:, 0]) + random.normal(size=900)
    return pd.DataFrame(x, columns=COVARIATES).assign(t=t, y=y)


def regression(table: pd.DataFrame, terms: list[pd.Series]) -> tuple[np.ndarray, np.ndarray]:
    """Least squares of y on `terms` and the covariates: the terms' coefficients and their standard errors."""
    x = np.column_stack([*terms, table[COVARIATES], np.ones(len(table))])
    coefficients, (squares,), *_ = np.linalg.lstsq(x, table["y"])
    errors = np.sqrt(np.diag(np.linalg.inv(x.T @ x)) * squares / (len(x) - x.shape[1]))
    return coefficients[: len(terms)], errors[: len(terms)]


def coverage(bench: Bench) -> None:
    covered, widths, regression_covered = [], [], []
    for seed in bench.seeds(100):
        table = confounded_rows(seed, extra_for_sex=0)
        low, high = bench.fit(table, adjusted(COVARIATES, "t", "y"), 3, seed=seed).effect("t", "y").interval
        (slope,), (error,) = regression(table, [table["t"]])
        covered.append(low <= 1 <= high)
        regression_covered.append(abs(slope - 1) <= 1.96 * error)
        widths.append((high - low) / (2 * 1.96 * error))
    show(
        "intervals",
        covered=sum(covered),
        of=len(covered),
        regression_covered=sum(regression_covered),
        width_ratio=np.mean(widths),
    )


def subgroups(bench: Bench) -> None:
    ours, theirs, covered = [], [], []
    for seed in bench.seeds(30):
        table = confounded_rows(seed, extra_for_sex=1)
        run = bench.fit(table, adjusted(COVARIATES, "t", "y"), 3, seed=seed)
        effects = [run.effect("t", "y", given={"sex": sex}) for sex in (0, 1)]
        ours.append([abs(each.estimate - truth) for truth, each in enumerate(effects, 1)])
        covered += [each.interval[0] <= truth <= each.interval[1] for truth, each in enumerate(effects, 1)]
        theirs.append(np.abs(regression(table, [table["t"] * (table["sex"] == sex) for sex in (0, 1)])[0] - (1, 2)))
    show(
        "subgroups",
        error=np.mean(ours, 0),
        ratio=np.mean(ours, 0) / np.mean(theirs, 0),
        covered=sum(covered),
        of=len(covered),
    )


def latent_coverage(bench: Bench) -> None:
    """Intervals that pass through a hidden confounder."""
    covered = []
    for seed in bench.seeds(20):
        model = DiscreteSCM.random(ADMG.parse(FRONT_DOOR), {"X": 3}, seed, concentration=2.0)
        low, high = bench.fit(model.sample(3000, seed), FRONT_DOOR, 3, seed=seed).effect("Z", "Y").interval
        covered.append(low <= model.effect("Z", "Y") <= high)
    show("front door intervals", covered=sum(covered), of=len(covered))


if __name__ == "__main__":
    main(__doc__, {each.__name__: each for each in (bounds, appendix, coverage, subgroups, latent_coverage)})

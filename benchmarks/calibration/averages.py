"""Kinds of study that ask for an average effect."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.calibration.study import LARGE, Random, Study, asking, back_door, dealt


def _plain(random: Random, rows: int = 2000, columns: int = 3) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The effect is 2."""
    x = random.normal(size=(rows, columns))
    t = random.binomial(1, expit(0.8 * x[:, 0] - 0.4 * x[:, 1]))
    return x, t, 2 * t + 2 * x[:, 0] + x[:, 1] + random.normal(size=rows)


def linear(random: Random) -> Study:
    return back_door(*_plain(random), 2)


def sixty_rows(random: Random) -> Study:
    return back_door(*_plain(random, 60), 2, 2)


def many_covariates(random: Random) -> Study:
    return back_door(*_plain(random, 1000, 60), 2)


def prescribing_habits(random: Random) -> Study:
    """Sites with more deaths prescribe more, and the drug does nothing."""
    site = np.arange(8000) % 4
    t, y = (random.binomial(1, np.array(each)[site]) for each in ([0.2, 0.3, 0.6, 0.75], [0.02, 0.03, 0.05, 0.06]))
    return Study(dealt(pd.DataFrame({"t": t, "y": y}), site), "t -> y", {"": asking(0)})


def site_confounding(random: Random, sites: int = 5, rows: int = 2000) -> Study:
    site, x = np.arange(rows) % sites, random.normal(size=(rows, 2))
    level = random.normal(size=sites)[site]
    t = random.binomial(1, expit(0.8 * level + 0.5 * x[:, 0]))
    return back_door(x, t, t + level + x[:, 0] + random.normal(size=rows), 1, site)


def many_small_sites(random: Random) -> Study:
    return site_confounding(random, 60, 1200)


def differing_populations(random: Random) -> Study:
    site = np.repeat(np.arange(4), [1200, 500, 200, 100])
    x = random.normal(size=(2000, 3)) * random.uniform(0.6, 1.4, (4, 3))[site] + random.normal(0, 0.7, (4, 3))[site]
    t = random.binomial(1, expit(0.6 * x[:, 0]))
    return back_door(x, t, t + np.abs(x[:, 0]) + x[:, 1] + random.normal(size=2000), 1, site)


def wiggly(random: Random, rows: int = 4000) -> Study:
    x = random.uniform(-2, 2, (rows, 8))
    bends = np.cos(3 * x[:, 0]) - (x[:, 1] < -0.4) + np.sin(x[:, 2] * x[:, 3])
    t = random.binomial(1, expit(bends + 0.4))
    return back_door(x, t, t + 2 * bends + random.normal(size=rows), 1)


def wiggly_and_small(random: Random) -> Study:
    """So few rows that only a part of the interaction can be learned."""
    return wiggly(random, 800)


def interactions(random: Random) -> Study:
    x = random.normal(size=(3000, 6))
    joint = x[:, 0] * x[:, 1] + 1.5 * (x[:, 2] > 0) * (x[:, 3] > 0.3)
    t = random.binomial(1, expit(1.5 * np.tanh(joint / 2) - 0.3))
    return back_door(x, t, t * (1 + x[:, 4] / 2) + joint + random.normal(size=3000), 1)


def kang_and_schafer(random: Random) -> Study:
    """Kang and Schafer's (2007) four distorted covariates, with a treatment in the place of their missingness."""
    a, b, c, d = z = random.normal(size=(4, 1000))
    x = np.c_[np.exp(a / 2), b / (1 + np.exp(a)) + 10, (a * c / 25 + 0.6) ** 3, (b + d + 20) ** 2]
    t = random.binomial(1, expit([-1, 0.5, -0.25, -0.1] @ z))
    return back_door(x, t, 210 + 10 * t + [27.4, 13.7, 13.7, 13.7] @ z + random.normal(size=1000), 10)


def log_normal_confounder(random: Random) -> Study:
    x, t, y = _plain(random)
    return back_door(np.exp(x * [2, 1, 0.5]), t, y, 2)


def costs(random: Random) -> Study:
    """A log-normal outcome."""
    x, t, _ = _plain(random)
    y = np.exp(0.3 * t + 0.4 * x[:, 0] + 0.7 * random.normal(size=len(t)))
    return back_door(x, t, y, np.expm1(0.3) * np.exp((0.4**2 + 0.7**2) / 2))


def one_typo(random: Random) -> Study:
    x, t, y = _plain(random)
    x = 50 + 10 * x
    x[0, 0] = 9999
    return back_door(x, t, y, 2, fault="wild values")


def rare_outcome(random: Random) -> Study:
    x, t, _ = _plain(random, 4000)
    z = random.normal(size=LARGE)
    truth = (expit(-4 + 0.7 * z) - expit(-4.5 + 0.7 * z)).mean()
    return back_door(x, t, random.binomial(1, expit(-4.5 + 0.5 * t + 0.7 * x[:, 0])), truth)


def weak_overlap(random: Random) -> Study:
    x = random.normal(size=(2000, 2))
    t = random.binomial(1, expit(3 * x[:, 0]))
    y = t * (1 + x[:, 0] / 2) + np.tanh(x[:, 0]) + x[:, 1] + random.normal(size=2000)
    return back_door(x, t, y, 1, fault="overlap")


def missing_covariate(random: Random) -> Study:
    """The confounder is missing more often where the outcome is high."""
    x, t, y = _plain(random)
    x[random.random(len(y)) < expit(y / 2 - 2), 0] = np.nan
    return back_door(x, t, y, 2)


def lost_together(random: Random) -> Study:
    t = random.binomial(1, 0.5, 3000)
    m = random.binomial(1, 0.3 + 0.5 * t)
    table = pd.DataFrame({"t": t, "m": m, "y": random.binomial(1, 0.2 + 0.7 * m)}, dtype=float)
    table.loc[random.random(3000) < 0.4, ["m", "y"]] = np.nan
    return Study(dealt(table), "t -> m -> y", {"": asking(0.35)})


def dropout(random: Random) -> Study:
    """Over three visits, those without the event leave at random."""
    t = random.binomial(1, 0.5, 4000)
    first, last = random.geometric(0.25 - 0.1 * t), random.geometric(0.25, 4000) - 1
    visits = {name: np.where(np.minimum(first, k) <= last, first <= k, np.nan) for k, name in enumerate("aby", 1)}
    graph = "t -> a -> b -> y\nt -> b\nt -> y"
    return Study(dealt(pd.DataFrame({"t": t, **visits})), graph, {"": asking(0.75**3 - 0.85**3)})


def front_door(random: Random) -> Study:
    hidden = random.binomial(1, 0.5, 3000)
    t = random.binomial(1, 0.25 + 0.5 * hidden)
    m = random.binomial(1, 0.2 + 0.6 * t)
    table = pd.DataFrame({"t": t, "m": m, "y": random.binomial(1, 0.1 + 0.3 * m + 0.5 * hidden)})
    return Study(dealt(table), "t -> m -> y\nt <-> y", {"": asking(0.18)})


def numeric_front_door(random: Random) -> Study:
    hidden, a, b, c = random.normal(size=(4, 2000))
    m = 0.7 * (t := hidden + a) + b
    table = pd.DataFrame({"t": t, "m": m, "y": m - 1.5 * hidden + c})
    return Study(dealt(table), "t -> m -> y\nt <-> y", {"": asking(0.7)})


def dose(random: Random) -> Study:
    x = random.normal(size=(2000, 2))
    t = 0.6 * x[:, 0] + random.normal(size=2000)
    return back_door(x, t, 2 * np.tanh(t) + x[:, 0] ** 2 / 2 + x[:, 0] + random.normal(size=2000), 2 * np.tanh(1))


def two_treatments(random: Random) -> Study:
    x = random.normal(size=2000)
    t, s = random.binomial(1, expit([x, -x / 2]))
    table = pd.DataFrame({"x": x, "t": t, "s": s, "y": t + s - 1.5 * t * s + x + random.normal(size=2000)})
    question = asking(0.5, ["t", "s"], [(0, 0), (1, 1)])
    return Study(dealt(table), "x -> t -> y\nx -> s -> y\nx -> y", {"": question})


def villages(random: Random) -> Study:
    """Whole villages are treated, and their people are alike."""
    village, x = np.arange(2400) // 30, random.normal(size=2400)
    t, level = random.binomial(1, 0.5, 80)[village], random.normal(0, 0.6, 80)[village]
    table = pd.DataFrame({"village": village, "x": x, "t": t, "y": t + level + x + random.normal(size=2400)})
    return Study(dealt(table, village % 3), "t -> y\nx -> y", {"": asking(1)}, ["dataset.cluster=village"])


def survey(random: Random) -> Study:
    """Those who gain most are sampled three times as often."""
    x, t, y = _plain(random, 3000)
    gains = random.random(3000) < 0.5
    study, weights = back_door(x, t, y + 2 * t * gains, 3), pd.Series(np.where(gains, 1.0, 3.0))
    kept = weights[random.random(3000) < 1 / weights]
    sites = {name: rows.assign(w=kept).dropna() for name, rows in study.sites.items()}
    return replace(study, sites=sites, overrides=["dataset.weights=w"])


KINDS = [
    *(linear, sixty_rows, many_covariates, prescribing_habits, site_confounding, many_small_sites),
    *(differing_populations, wiggly, interactions, kang_and_schafer, log_normal_confounder, costs, one_typo),
    *(rare_outcome, weak_overlap, missing_covariate, lost_together, dropout, front_door, numeric_front_door, dose),
    *(two_treatments, villages, survey, wiggly_and_small),
]

"""Kinds of study that ask on another scale, for other people, or about a part of an effect."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import fedcm_lightning as fedcm
from benchmarks.calibration.study import LARGE, Random, Study, asking, back_door, dealt


def scales(random: Random) -> Study:
    x, z = random.normal(size=(2000, 2)), random.normal(size=LARGE)
    t = random.binomial(1, expit(x[:, 0]))
    before, after = expit(z - 1).mean(), expit(z - 0.2).mean()
    questions = {
        "ratio": asking(after / before, scale="ratio"),
        "odds ratio": asking(np.exp(logit(after) - logit(before)), scale="odds_ratio"),
    }
    return replace(back_door(x, t, random.binomial(1, expit(x[:, 0] - 1 + 0.8 * t)), 0), questions=questions)


def people(random: Random) -> Study:
    """The effect is 1 + x0."""
    x, z = random.normal(size=(2000, 2)), random.normal(size=LARGE)
    t, others = random.binomial(1, expit(x[:, 0])), pd.DataFrame(random.normal(0.5, 0.7, (300, 2))).add_prefix("x")

    def one_person(run: fedcm.Run) -> fedcm.Effect:
        estimate, *interval = run.individual_effects("t", "y", others[:1]).iloc[0]
        return fedcm.Effect("", estimate, tuple(interval), True)

    questions = {
        "treated": asking(1 + np.average(z, weights=expit(z)), given={"t": 1}),
        "range": asking(1 + z[z >= 0.5].mean(), given={"x0": {"min": 0.5}}),
        "population": asking(1 + others["x0"].mean(), population=others),
        "one person": (one_person, 1 + others["x0"][0]),
    }
    y = t * (1 + x[:, 0]) + np.sin(x[:, 0]) + x[:, 1] + random.normal(size=2000)
    return replace(back_door(x, t, y, 1), questions=questions)


def each_site(random: Random) -> Study:
    """The sites' people differ, and so do their risks and the effects on them."""
    site, z = np.repeat(np.arange(3), [1500, 700, 300]), random.normal(size=LARGE)
    means, levels = random.normal(0, 0.5, (2, 3))
    x = random.normal(size=(len(site), 2)) + means[site, None]
    t = random.binomial(1, expit(0.6 * x[:, 0] + levels[site]))
    y = random.binomial(1, expit(x[:, 0] - 1.5 + levels[site] + 0.7 * t))
    truths = (expit(z + each - 0.8).mean() - expit(z + each - 1.5).mean() for each in means + levels)
    questions = {str(index): asking(truth, site=f"site {index}") for index, truth in enumerate(truths)}
    return replace(back_door(x, t, y, 0, site), questions=questions)


def mediated(random: Random) -> Study:
    x, a, b = random.normal(size=(3, 2000))
    t = random.binomial(1, expit(x / 2))
    m = 0.5 + t + x / 2 + a
    table = pd.DataFrame({"x": x, "t": t, "m": m, "y": 0.5 * t + m + 0.4 * t * m + x + b})
    questions = {
        "direct": (lambda run: run.mediation("t", "y", "m").direct, 0.7),
        "indirect": (lambda run: run.mediation("t", "y", "m").indirect, 1.4),
    }
    return Study(dealt(table), "x -> t -> m -> y\nx -> m\nx -> y\nt -> y", questions)


def compliers(random: Random) -> Study:
    """They gain 1, and those who always take the treatment 3."""
    offer, kind = random.binomial(1, 0.5, 2000), random.choice(3, 2000, p=[0.3, 0.5, 0.2])
    t = (kind + offer >= 2) * 1
    table = pd.DataFrame({"z": offer, "t": t, "y": t * (2 * kind - 1) + kind + random.normal(size=2000)})
    return Study(dealt(table), "z -> t -> y\nt <-> y", {"": asking(1, instrument="z")})


KINDS = [scales, people, each_site, mediated, compliers]

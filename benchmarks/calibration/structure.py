"""Kinds of study whose confounding hides in products of covariates, in the sites or in a label of many levels."""

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.calibration.study import Random, Study, asking, back_door, dealt
from benchmarks.calibration.survival import TYPE


def syndrome(random: Random) -> Study:
    """Nobody is at risk unless four signs meet."""
    x = random.uniform(-1, 1, (4000, 10))
    ill = (x[:, 0] > -0.3) & (x[:, 2] < 0.45) & (x[:, 5] > -0.1) & (x[:, 7] < 0.2)
    t = random.binomial(1, np.where(ill, 0.75, 0.3))
    return back_door(x, t, 0.5 * t + 2.5 * ill + x[:, 1] + random.normal(size=4000), 0.5)


def local_weighing(random: Random, as_a_column: bool = False) -> Study:
    """Each of 15 hospitals gives a score a weight of its own."""
    hospital, x = random.integers(15, size=2700), random.normal(size=(2700, 4))
    weighed = random.uniform(-0.6, 1.4, 15)[hospital] * x[:, 2]
    t = random.binomial(1, expit(weighed - 0.3))
    y = weighed - t + 0.5 * x[:, 0] + random.normal(size=2700)
    if not as_a_column:
        return back_door(x, t, y, -1, hospital, fault="isn't the same at every site")
    table = pd.DataFrame(x).add_prefix("x").assign(ward=[f"ward {each}" for each in hospital], t=t, y=y)
    return Study(dealt(table), "base = x0, x1, x2, x3, ward\nbase -> t -> y\nbase -> y", {"": asking(-1)})


def weighing_by_ward(random: Random) -> Study:
    return local_weighing(random, as_a_column=True)


def many_doctors(random: Random) -> Study:
    """300 doctors with 15 patients each, whose habits go with their patients' health."""
    doctor, habit = random.integers(300, size=4500), random.normal(size=300)
    t = random.binomial(1, expit(0.9 * habit[doctor]))
    y = 0.5 * t - 1.2 * habit[doctor] + random.normal(size=4500)
    table = pd.DataFrame({"x": [f"doctor {each}" for each in doctor], "t": t, "y": y})
    return Study(dealt(table), "x -> t -> y\nx -> y", {"": asking(0.5)})


def joint_hazard(random: Random) -> Study:
    """Two findings raise the hazard only where they agree. The treatment does nothing."""
    x = random.normal(size=(3500, 5))
    risk = 0.8 * np.sign(x[:, 1]) * np.sign(x[:, 3]) + 0.3 * x[:, 0]
    t, death = random.binomial(1, expit(risk)), random.exponential(5 * np.exp(-risk))
    end = random.uniform(1, 9, 3500)
    table = pd.DataFrame(x).add_prefix("x").assign(t=t, years=np.minimum(death, end), event=(death < end) * 1)
    graph = "base = x0, x1, x2, x3, x4\nbase -> t -> y\nbase -> y"
    return Study(dealt(table), graph, {"": asking(0, at=3)}, TYPE)


def threshold_of_a_mediator(random: Random) -> Study:
    """In a trial, the outcome is a cut in the thin tail of a skewed mediator, which the treatment leaves alone."""
    t, weeks = random.binomial(1, 0.5, 900), 41 - random.gamma(0.7, 3, 900)
    table = pd.DataFrame({"t": t, "weeks": weeks, "y": (weeks < 37) * 1})
    return Study(dealt(table), "t -> weeks -> y\nt -> y", {"": asking(0)})


KINDS = [syndrome, local_weighing, weighing_by_ward, many_doctors, joint_hazard, threshold_of_a_mediator]

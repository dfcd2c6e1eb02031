"""Kinds of study with a time to an event."""

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.calibration.study import LARGE, Random, Study, asking, dealt

TYPE = ["dataset.types={y:{type:survival,time:years,event:event}}"]
GRAPH = "x -> t -> y\nx -> y"


def _followed(columns: dict[str, np.ndarray], censoring: np.ndarray, *causes: np.ndarray) -> pd.DataFrame:
    times = np.stack([np.minimum(censoring, 6), *causes])
    return pd.DataFrame({**columns, "years": times.min(0), "event": times.argmin(0)})


def _rate(x: np.ndarray, t: np.ndarray | int) -> np.ndarray:
    return 0.2 * np.exp(0.7 * x - 0.5 * t)


def _patients(random: Random, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their covariate and treatment, and many more draws of the covariate."""
    x = random.normal(size=rows)
    return x, random.binomial(1, expit(0.8 * x)), random.normal(size=LARGE)


def confounded_survival(random: Random, rows: int = 2000, informative: float = 0.0) -> Study:
    x, t, z = _patients(random, rows)
    censoring = random.exponential(8 * np.exp(-informative * (x + t / 2)))
    table = _followed({"x": x, "t": t}, censoring, random.exponential(1 / _rate(x, t)))
    risks = np.stack([-np.expm1(-3 * _rate(z, arm)) for arm in (0, 1)])
    times = risks / np.stack([_rate(z, arm) for arm in (0, 1)])
    questions = {
        "risk": asking(np.diff(risks.mean(1))[0], at=3),
        "restricted mean": asking(np.diff(times.mean(1))[0], at=3, scale="rmst"),
    }
    return Study(dealt(table), GRAPH, questions, TYPE)


def informative_censoring(random: Random, rows: int = 2000) -> Study:
    return confounded_survival(random, rows, 0.8)


def competing_cause(random: Random, rows: int = 2000) -> Study:
    x, t, z = _patients(random, rows)
    causes = random.exponential(1 / _rate(x, t)), random.exponential(1 / (0.1 + 0.15 * t))
    totals = [_rate(z, arm) + 0.1 + 0.15 * arm for arm in (0, 1)]
    before, after = ((_rate(z, arm) / total * -np.expm1(-3 * total)).mean() for arm, total in enumerate(totals))
    table = _followed({"x": x, "t": t}, random.exponential(8, rows), *causes)
    return Study(dealt(table), GRAPH, {"": asking(after - before, at=3, cause=1)}, TYPE)


def crossing_hazards(random: Random, rows: int = 2000) -> Study:
    x, t, z = _patients(random, rows)
    time = 3 * (random.exponential(np.exp(-x / 2))) ** (1 / np.where(t, 0.7, 1.6))

    def difference(at: float) -> float:
        before, after = (np.exp(-np.exp(z / 2) * (at / 3) ** shape).mean() for shape in (1.6, 0.7))
        return before - after

    questions = {"early": asking(difference(1), at=1), "late": asking(difference(5), at=5)}
    return Study(dealt(_followed({"x": x, "t": t}, random.exponential(10, rows), time)), GRAPH, questions, TYPE)


def two_visits(random: Random, rows: int = 2000) -> Study:
    """The first dose lowers the second reading, which leads to the second dose."""

    def course(size: int, first: int | None = None, second: object = None) -> tuple[dict[str, np.ndarray], np.ndarray]:
        l0 = random.normal(size=size)
        a0 = random.binomial(1, expit(0.7 * l0)) if first is None else np.full(size, first)
        l1 = 0.6 * l0 - 0.8 * a0 + 0.8 * random.normal(size=size)
        a1 = random.binomial(1, expit(l1 + 0.3)) if second is None else (l1 >= 0) if second == "rule" else second
        return {"l0": l0, "a0": a0, "l1": l1, "a1": a1}, 0.25 * np.exp(0.6 * l1 - 0.5 * a1 + 0.1 * a0)

    columns, rates = course(rows)
    never, always, rule = (-np.expm1(-3 * course(LARGE, *plan)[1]).mean() for plan in ((0, 0), (1, 1), (0, "rule")))
    once_high = {"if": {"l1": {"min": 0}}, "then": 1, "else": 0}
    questions = {
        "plan": asking(always - never, ["a0", "a1"], [(0, 0), (1, 1)], at=3),
        "rule": asking(rule - never, ["a0", "a1"], [(0, 0), (0, once_high)], at=3),
    }
    table = _followed(columns, random.exponential(8, rows), random.exponential(1 / rates))
    return Study(
        dealt(table),
        "l0 -> a0 -> l1 -> a1 -> y\nl0 -> l1 -> y\na0 -> y",
        questions,
        [*TYPE, "dataset.measured_at={a1:0}"],
    )


def external_controls(random: Random, rows: int = 2000) -> Study:
    site = np.arange(rows) % 3
    x, t = random.normal(0.4 * (site == 0)), (site == 0) * 1
    z = random.normal(0.4 * (np.arange(LARGE) % 3 == 0))
    table = _followed({"x": x, "t": t}, random.exponential(6 + 3 * site), random.exponential(1 / _rate(x, t)))
    truth = (np.exp(-3 * _rate(z, 0)) - np.exp(-3 * _rate(z, 1))).mean()
    return Study(dealt(table, site), GRAPH, {"": asking(truth, at=3)}, TYPE, "Each site fixes")


KINDS = [confounded_survival, informative_censoring, competing_cause, crossing_hazards, two_visits, external_controls]

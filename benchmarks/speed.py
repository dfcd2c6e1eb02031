"""The time, memory and bytes of a fit and one effect: beside a pooled peer, an earlier release, and a smaller study.

Each fit has a new process and one thread. `--baseline` names a checkout of the earlier release.
"""

import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import KFold
from threadpoolctl import threadpool_limits

from benchmarks import operations
from benchmarks.harness import ONE_THREAD, ROOT, Bench, adjusted, in_new_process, main, random_graph, show, timed
from benchmarks.overhead import compiled, overhead, studies
from benchmarks.workloads import Cost, Workload, cost, megabytes_sent, save
from fedcm_lightning.data.synthetic import DiscreteSCM, LinearSCM

BASE = {"rows": 1000, "sites": 3, "variables": 4}
NHEFS = ["sex", "race", "age", "education", "smokeintensity", "smokeyrs", "exercise", "active", "wt71"]


def with_settings(bench: Bench, workload: Workload) -> Workload:
    return replace(workload, overrides=[*workload.overrides, *bench.overrides])


def measure(bench: Bench, workload: Workload) -> Cost:
    return in_new_process(ROOT, cost, with_settings(bench, workload))


def beside_the_baseline(bench: Bench, name: str, workload: Workload, figure: Callable[[Path, Workload], float]) -> None:
    """`--set` applies to this checkout alone."""
    ours = figure(ROOT, with_settings(bench, workload))
    if bench.baseline is None:
        return show(name, now=ours)
    theirs = figure(bench.baseline, workload)
    show(name, now=ours, baseline=theirs, ratio=ours / theirs)


def seconds(checkout: Path, workload: Workload) -> float:
    return in_new_process(checkout, cost, workload).seconds


def boosted_aipw(x: np.ndarray, t: np.ndarray, y: np.ndarray) -> float:
    """Five-fold cross-fitting of scikit-learn's boosted trees, with their defaults, on the pooled rows."""
    scores = np.empty(len(y))
    for train, test in KFold(5, shuffle=True, random_state=0).split(x):
        chance = HistGradientBoostingClassifier(random_state=0).fit(x[train], t[train]).predict_proba(x[test])[:, 1]
        arms = (train[t[train] == arm] for arm in (0, 1))
        low, high = (HistGradientBoostingRegressor(random_state=0).fit(x[own], y[own]).predict(x[test]) for own in arms)
        chance = chance.clip(0.02, 0.98)
        scores[test] = high - low + np.where(t[test], (y[test] - high) / chance, (low - y[test]) / (1 - chance))
    return float(scores.mean())


def acic(bench: Bench) -> None:
    x = pd.read_csv(bench.data / "acic2016/x.csv")
    for instance in (1, 2):
        made = pd.read_csv(bench.data / f"acic2016/zymu_{instance}.csv")
        z, y, truth = made["z"], made["y1"].where(made["z"] == 1, made["y0"]), (made["mu1"] - made["mu0"]).mean()
        ours = measure(bench, Workload(x.assign(z=z, y=y), adjusted(list(x), "z", "y"), 5, "z", "y"))
        with threadpool_limits(1):
            theirs, spent = timed(
                partial(boosted_aipw, *(np.array(each) for each in (pd.get_dummies(x, dtype=float), z, y)))
            )
        show(
            f"ACIC {instance} over 5 sites",
            seconds=ours.seconds,
            boosted_aipw_seconds=spent,
            ratio=ours.seconds / spent,
            errors=[ours.estimate - truth, theirs - truth],
        )


def ihdp(bench: Bench) -> None:
    table, covariates = pd.read_csv(bench.data / "ihdp/ihdp_npci_1.csv"), [f"x{number}" for number in range(1, 26)]
    graph = adjusted(covariates, "treatment", "y_factual")
    workload = Workload(table.sample(600, random_state=0), graph, 12, "treatment", "y_factual")
    beside_the_baseline(bench, "IHDP over 12 sites, seconds", workload, seconds)


def nhefs(bench: Bench) -> None:
    table = pd.read_csv(bench.data / "nhefs/NHEFS.csv")[[*NHEFS, "qsmk", "wt82_71"]]
    workload = Workload(table, adjusted(NHEFS, "qsmk", "wt82_71"), 3, "qsmk", "wt82_71")
    beside_the_baseline(bench, "NHEFS over 3 sites, seconds", workload, seconds)


def back_door(rows: int, covariates: int, levels: int = 0) -> Workload:
    """Three of the covariates confound, and so does a code with this many `levels`. The effect is 2."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, covariates))).add_prefix("x")
    risk = table.iloc[:, :3].sum(axis=1) / 2
    if levels:
        code = random.integers(levels, size=rows)
        table["code"], risk = [f"D{each}" for each in code], risk + random.normal(0, 0.5, levels)[code]
    t = random.binomial(1, expit(risk))
    made = table.assign(t=t, y=2 * t + 2 * risk + random.normal(size=rows))
    return Workload(made, adjusted(list(table), "t", "y"), 3, "t", "y")


def missing(bench: Bench) -> None:
    workload = back_door(6000, 4)
    table, gaps = workload.table, np.random.default_rng(1).random((6000, 2)) < 0.2
    table[["x0", "x1"]] = table[["x0", "x1"]].mask(gaps)
    beside_the_baseline(bench, "6,000 rows, two confounders a fifth missing, seconds", workload, seconds)


def compare(bench: Bench, name: str, large: Workload, small: Workload) -> None:
    more, fewer = measure(bench, large), measure(bench, small)
    show(
        name,
        seconds=[more.seconds, fewer.seconds],
        ratio=more.seconds / fewer.seconds,
        megabytes=[more.megabytes, fewer.megabytes],
        memory_ratio=more.megabytes / fewer.megabytes,
        errors=[more.estimate - 2, fewer.estimate - 2],
    )


def wide(bench: Bench) -> None:
    compare(bench, "200 covariates against 20, in 6,000 rows", back_door(6000, 200), back_door(6000, 20))


def levels(bench: Bench) -> None:
    compare(bench, "1,000 levels against 10, in 50,000 rows", back_door(50_000, 3, 1000), back_door(50_000, 3, 10))


def uneven(bench: Bench) -> None:
    for rows, sites in ((100_000, 21), (1_000_000, 101)):
        study, places = back_door(rows, 4), np.arange(rows)
        lopsided = np.where(places < rows // 100, 1 + places % (sites - 1), 0)
        twins = (replace(study, table=study.table.assign(site=each), sites=None) for each in (lopsided, places % sites))
        compare(bench, f"{rows:,} rows over {sites} sites, 99% at one against an even share", *twins)


def random_study(kind: str, rows: int, sites: int, variables: int) -> Workload:
    graph = random_graph(variables, seed=0)
    if kind == "discrete":
        model = DiscreteSCM.random(graph, dict.fromkeys(graph.nodes, 3) | {"v0": 2, "v1": 2})
    else:
        model = LinearSCM.random(graph, binary=graph.nodes[::3])
    return Workload(model.sample(rows * sites), graph.to_text(), sites, "v0", "v1", (0, 1))


def scaling(bench: Bench) -> None:
    for kind in ("discrete", "mixed"):
        base = measure(bench, random_study(kind, **BASE))
        show(f"{kind}, {BASE}", seconds=base.seconds, megabytes=base.megabytes)
        for axis, size in BASE.items():
            more = measure(bench, random_study(kind, **BASE | {axis: 10 * size}))
            show(
                f"{kind}, ten times the {axis}",
                time=more.seconds / base.seconds,
                memory=more.megabytes / base.megabytes,
            )


def small_studies() -> dict[str, Workload]:
    questions = (("Z", "Y"), ("t", "y"))
    return {name: Workload(*study, *asked) for (name, study), asked in zip(studies().items(), questions, strict=True)}


def sent(bench: Bench) -> None:
    def megabytes(checkout: Path, workload: Workload) -> float:
        return in_new_process(checkout, megabytes_sent, workload)

    for name, workload in small_studies().items():
        beside_the_baseline(bench, f"{name}, megabytes that a site sends", workload, megabytes)


def evaluate(bench: Bench) -> None:
    """The whole process, imports included, on a run that the same release trained; the median of the repeats."""

    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def command_seconds(checkout: Path, workload: Workload) -> float:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(checkout, save, workload, Path(folder))
            question, marks = [f"treatment={workload.treatment}", f"outcome={workload.outcome}"], [spent()]
            for _ in bench.seeds(5):
                command = [sys.executable, checkout.resolve() / "evaluate.py", f"run={folder}", *question]
                subprocess.run(command, env=ONE_THREAD, capture_output=True, check=True)
                marks.append(spent())
        return float(np.median(np.diff(marks)))

    for name, workload in small_studies().items():
        beside_the_baseline(bench, f"{name}, seconds of fedcm-evaluate", workload, command_seconds)


def steps(bench: Bench) -> None:
    """Operations in a step and reads by the host in a round, stage by stage."""
    for name in operations.STUDIES:
        few, many = (in_new_process(ROOT, operations.count, name, sites, bench.overrides) for sites in (2, 100))
        before = in_new_process(bench.baseline, operations.count, name, 2) if bench.baseline else {}
        for stage in dict.fromkeys([*few, *before]):
            found = {"2 sites": few.get(stage), "100 sites": many.get(stage), "baseline at 2": before.get(stage)}
            show(f"{name}, {stage}, [operations, reads]", **{key: each for key, each in found.items() if each})


if __name__ == "__main__":
    cases = (acic, ihdp, nhefs, missing, wide, levels, uneven, scaling, sent, evaluate, steps, overhead, compiled)
    main(__doc__, {each.__name__: each for each in cases})

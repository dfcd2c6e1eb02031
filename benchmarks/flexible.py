"""Average and individual effects under nonlinear confounding, beside flexible peers that get the pooled rows.

ACIC 2016 takes every `zymu_*.csv` in its folder. causallib's source has ten.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
from doubleml import DoubleMLData, DoubleMLIRM
from dowhy import gcm
from econml.dml import CausalForestDML
from econml.metalearners import SLearner, TLearner, XLearner
from matplotlib.figure import Figure
from sklearn.ensemble import HistGradientBoostingClassifier as Classifier
from sklearn.ensemble import HistGradientBoostingRegressor as Regressor
from stochtree import BARTModel

from benchmarks.calibration import averages
from benchmarks.harness import Bench, adjusted, main, show, timed
from benchmarks.speed import boosted_aipw
from fedcm_lightning.report.style import BLUE, GREY, WIDTH, styled

Problem = tuple[pd.DataFrame, np.ndarray, np.ndarray, np.ndarray]  # covariates, treatment, outcome, true effects
TREES = {"random_state": 0}
RESULTS: dict[str, pd.DataFrame] = {}
PLOT = Path("docs/peers.svg")
PLOTTED = {
    "ACIC, average effect": ("ACIC", "average"),
    "ACIC, each row's effect": ("ACIC", "individual"),
    "IHDP, each row's effect": ("IHDP", "individual"),
    "ACIC, CPU seconds": ("ACIC", "seconds"),
}


def double_ml(x: np.ndarray, t: np.ndarray, y: np.ndarray) -> float:
    np.random.seed(0)  # noqa: NPY002 - it draws its folds from there
    return DoubleMLIRM(DoubleMLData.from_arrays(x, y, t), Regressor(**TREES), Classifier(**TREES)).fit().coef[0]


def bart(x: np.ndarray, t: np.ndarray, y: np.ndarray) -> np.ndarray:
    model = BARTModel()
    model.sample(np.c_[x, t], y, general_params={"random_seed": 0, "num_threads": 1})
    low, high = (model.predict(np.c_[x, np.full(len(x), arm)], type="mean", terms="y_hat") for arm in (0, 1))
    return high - low


def causal_forest(x: np.ndarray, t: np.ndarray, y: np.ndarray) -> np.ndarray:
    models = {"model_y": Regressor(**TREES), "model_t": Classifier(**TREES)}
    return CausalForestDML(**models, discrete_treatment=True, n_jobs=1, **TREES).fit(y, t, X=x).effect(x)


def dowhy_gcm(x: np.ndarray, t: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The mechanism that it chooses for the outcome."""
    table = pd.DataFrame(np.c_[x, t]).add_prefix("x")
    model = gcm.StructuralCausalModel(nx.DiGraph((name, "y") for name in table))
    gcm.util.general.set_random_seed(0)
    gcm.auto.assign_causal_mechanisms(model, table.assign(y=y))
    mechanism = model.causal_mechanism("y").prediction_model
    mechanism.fit(np.c_[x, t], y)
    low, high = (mechanism.predict(np.c_[x, np.full(len(x), arm)]).ravel() for arm in (0, 1))
    return high - low


AVERAGE = {"boosted AIPW": boosted_aipw, "DoubleML": double_ml, "BART": bart}
INDIVIDUAL = {
    "causal forest": causal_forest,
    "boosted S-learner": lambda x, t, y: SLearner(overall_model=Regressor(**TREES)).fit(y, t, X=x).effect(x),
    "boosted T-learner": lambda x, t, y: TLearner(models=Regressor(**TREES)).fit(y, t, X=x).effect(x),
    "boosted X-learner": lambda x, t, y: (
        XLearner(models=Regressor(**TREES), propensity_model=Classifier(**TREES)).fit(y, t, X=x).effect(x)
    ),
    "DoWhy-GCM": dowhy_gcm,
}


def scores(bench: Bench, problem: Problem, peers: dict[str, Callable]) -> Iterator[dict[str, object]]:
    x, t, y, truth = problem

    def ours() -> tuple[float, np.ndarray]:
        run = bench.fit(x.assign(t=t, y=y), adjusted(list(x), "t", "y"), 5, seed=bench.first_seed)
        return run.effect("t", "y").estimate, run.individual_effects("t", "y", x)["estimate"].to_numpy()

    def theirs(peer: Callable) -> tuple[float, np.ndarray]:
        found = peer(pd.get_dummies(x, dtype=float).to_numpy(float), t, y)
        return np.mean(found), found if np.ndim(found) else np.nan

    for name, work in {"fedcm": ours, **{name: partial(theirs, peer) for name, peer in peers.items()}}.items():
        (average, each), seconds = timed(work)
        individual = np.sqrt(np.mean((each - truth) ** 2))
        yield {"name": name, "average": abs(average - truth.mean()), "individual": individual, "seconds": seconds}


def compare(case: str, bench: Bench, problems: list[Problem], peers: dict[str, Callable]) -> None:
    """The absolute error of the average effect, and the root mean squared error of the rows' effects."""
    found = pd.DataFrame([each for problem in problems for each in scores(bench, problem, peers)])
    RESULTS[case] = found.groupby("name", sort=False).mean()
    for name, own in RESULTS[case].iterrows():
        show(f"{case}, mean of {len(problems)}, {name}", **own.dropna())


def acic(bench: Bench) -> None:
    x, problems = pd.read_csv(bench.data / "acic2016/x.csv"), []
    for made in map(pd.read_csv, sorted(bench.data.glob("acic2016/zymu_*.csv"))):
        problems.append((x, made.z.to_numpy(), np.where(made.z, made.y1, made.y0), (made.mu1 - made.mu0).to_numpy()))
    compare("ACIC", bench, problems, AVERAGE | INDIVIDUAL)


def ihdp(bench: Bench) -> None:
    tables = (pd.read_csv(bench.data / f"ihdp/ihdp_npci_{seed % 10 + 1}.csv") for seed in bench.seeds(10))
    problems = [
        (each.filter(regex=r"^x\d"), *map(np.array, (each.treatment, each.y_factual, each.mu1 - each.mu0)))
        for each in tables
    ]
    compare("IHDP", bench, problems, AVERAGE | INDIVIDUAL)


def simulated(bench: Bench) -> None:
    """Only the average effects are known."""
    for kind in (averages.wiggly, averages.interactions, averages.kang_and_schafer, averages.log_normal_confounder):
        found = []
        for seed in bench.seeds(5):
            study = kind(np.random.default_rng(seed))
            rows, (_, truth) = pd.concat(study.sites.values(), ignore_index=True), study.questions[""]
            problem = (rows.filter(like="x"), rows.t.to_numpy(), rows.y.to_numpy(), np.full(len(rows), truth))
            found += scores(bench, problem, AVERAGE)
        show(kind.__name__, **pd.DataFrame(found).groupby("name", sort=False)["average"].mean())


def plot(path: Path) -> None:
    with styled():
        figure = Figure((WIDTH, 2.7), layout="constrained")
        figure.suptitle("Errors and time, lower is better. fedcm's sites keep their rows; every peer gets them pooled.")
        for axes, (title, (case, column)) in zip(figure.subplots(1, 4, sharey=True), PLOTTED.items(), strict=True):
            values = RESULTS[case][column]
            colours = [BLUE if name == "fedcm" else GREY for name in values.index]
            bars = axes.barh(values.index, values.fillna(0), 0.6, color=colours)
            axes.bar_label(bars, ["" if np.isnan(each) else f"{each:#.3g}" for each in values], padding=3)
            axes.set(title=title, xticks=[], xlim=(0, 1.35 * values.max()), ylim=(len(values) - 0.5, -0.5))
            axes.spines["bottom"].set_visible(False)
            axes.tick_params(length=0)
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    gcm.config.disable_progress_bars()
    gcm.config.set_default_n_jobs(1)
    main(__doc__, {each.__name__: each for each in (acic, ihdp, simulated)})
    if len(RESULTS) == 2:
        plot(PLOT)

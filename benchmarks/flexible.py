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
from stochtree import BARTModel, BCFModel

from benchmarks.harness import Bench, adjusted, main, show, timed
from benchmarks.speed import boosted_aipw
from fedcm_lightning.report.style import BLUE, GREY, WIDTH, styled

Problem = tuple[pd.DataFrame, np.ndarray, np.ndarray, np.ndarray]  # covariates, treatment, outcome, true effects
TREES = {"random_state": 0}
CHAIN = {"num_gfr": 10, "num_burnin": 1000, "num_mcmc": 200, "general_params": {"random_seed": 0, "num_threads": 1}}
RESULTS: dict[str, pd.DataFrame] = {}
PLOT = Path("docs/peers.svg")
PLOTTED = {
    "ACIC, average effect": ("ACIC", "average"),
    "ACIC, each row's effect": ("ACIC", "individual"),
    "IHDP, each row's effect": ("IHDP", "individual"),
    "ACIC, CPU seconds": ("ACIC", "seconds"),
}


def double_ml(x: np.ndarray, t: np.ndarray, y: np.ndarray, new: np.ndarray) -> float:
    np.random.seed(0)  # noqa: NPY002 - it draws its folds from there
    return DoubleMLIRM(DoubleMLData.from_arrays(x, y, t), Regressor(**TREES), Classifier(**TREES)).fit().coef[0]


def bart(x: np.ndarray, t: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    (model := BARTModel()).sample(np.c_[x, t], y, **CHAIN)
    low, high = (model.predict(np.c_[new, np.full(len(new), arm)], type="mean", terms="y_hat") for arm in (0, 1))
    return high - low


def bcf(x: np.ndarray, t: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Hahn, Murray and Carvalho's (2020) Bayesian causal forest, which fits its own propensity."""
    (model := BCFModel()).sample(x, t.astype(float), y, **CHAIN)
    return model.predict(new, np.ones(len(new)), type="mean", terms="cate")


def causal_forest(x: np.ndarray, t: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    models = {"model_y": Regressor(**TREES), "model_t": Classifier(**TREES)}
    forest = CausalForestDML(**models, discrete_treatment=True, n_estimators=400, n_jobs=1, **TREES)
    return forest.tune(y, t, X=x).fit(y, t, X=x).effect(new)


def dowhy_gcm(x: np.ndarray, t: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The mechanism that it chooses for the outcome."""
    table = pd.DataFrame(np.c_[x, t]).add_prefix("x")
    model = gcm.StructuralCausalModel(nx.DiGraph((name, "y") for name in table))
    gcm.util.general.set_random_seed(0)
    gcm.auto.assign_causal_mechanisms(model, table.assign(y=y))
    mechanism = model.causal_mechanism("y").prediction_model
    mechanism.fit(np.c_[x, t], y)
    low, high = (mechanism.predict(np.c_[new, np.full(len(new), arm)]).ravel() for arm in (0, 1))
    return high - low


def learner(model: Callable) -> Callable:
    return lambda x, t, y, new: model().fit(y, t, X=x).effect(new)


AVERAGE = {"boosted AIPW": lambda x, t, y, new: boosted_aipw(x, t, y), "DoubleML": double_ml}
INDIVIDUAL = {
    "BART": bart,
    "BCF": bcf,
    "tuned causal forest": causal_forest,
    "boosted S-learner": learner(lambda: SLearner(overall_model=Regressor(**TREES))),
    "boosted T-learner": learner(lambda: TLearner(models=Regressor(**TREES))),
    "boosted X-learner": learner(lambda: XLearner(models=Regressor(**TREES), propensity_model=Classifier(**TREES))),
    "DoWhy-GCM": dowhy_gcm,
}


def scores(
    bench: Bench, problem: Problem, peers: dict[str, Callable], held_out: bool = False
) -> Iterator[dict[str, object]]:
    """With `held_out`, a fifth of the rows is kept from every fit, and only those are scored."""
    x, t, y, truth = problem
    scored = np.arange(len(x)) % 5 == 0 if held_out else np.ones(len(x), bool)
    fitted = ~scored if held_out else scored
    for _, values in x.loc[:, x.nunique() <= 20].items():  # a label that the fit never saw has no answer
        scored = scored & values.isin(values[fitted]).to_numpy()
    truth = truth[scored]

    def ours() -> tuple[float, pd.DataFrame]:
        run = bench.fit(x.assign(t=t, y=y)[fitted], adjusted(list(x), "t", "y"), 5, seed=bench.first_seed)
        return run.effect("t", "y").estimate, run.individual_effects("t", "y", x[scored])

    def theirs(peer: Callable) -> tuple[float, pd.DataFrame]:
        numbers = pd.get_dummies(x, dtype=float).to_numpy(float)
        found = peer(numbers[fitted], t[fitted], y[fitted], numbers[scored])
        return np.mean(found), pd.DataFrame({"estimate": np.ravel(found) if np.ndim(found) else np.nan * truth})

    for name, work in {"fedcm": ours, **{name: partial(theirs, peer) for name, peer in peers.items()}}.items():
        (average, rows), seconds = timed(work)
        found = {"individual": np.sqrt(np.mean((rows["estimate"].to_numpy() - truth) ** 2)), "seconds": seconds}
        found |= {"covered": np.mean((rows["low"] <= truth) & (truth <= rows["high"]))} if "low" in rows else {}
        yield {"name": name, "average": np.nan if held_out else abs(average - truth.mean())} | found


def compare(case: str, problems: Callable[[Bench], list[Problem]], held_out: bool, bench: Bench) -> None:
    """The absolute error of the average effect, and the root mean squared error of the rows' effects."""
    peers, drawn = INDIVIDUAL if held_out else AVERAGE | INDIVIDUAL, problems(bench)
    found = pd.DataFrame([each for problem in drawn for each in scores(bench, problem, peers, held_out)])
    RESULTS[case] = found.groupby("name", sort=False).mean()
    for name, own in RESULTS[case].iterrows():
        show(f"{case}, mean of {len(drawn)}, {name}", **own.dropna())


def acic(bench: Bench) -> list[Problem]:
    x, files = pd.read_csv(bench.data / "acic2016/x.csv"), sorted(bench.data.glob("acic2016/zymu_*.csv"))
    return [
        (x, made.z.to_numpy(), np.where(made.z, made.y1, made.y0), (made.mu1 - made.mu0).to_numpy())
        for made in map(pd.read_csv, files[: len(bench.seeds(10))])
    ]


def ihdp(bench: Bench) -> list[Problem]:
    tables = (pd.read_csv(bench.data / f"ihdp/ihdp_npci_{seed % 10 + 1}.csv") for seed in bench.seeds(10))
    return [
        (each.filter(regex=r"^x\d"), *map(np.array, (each.treatment, each.y_factual, each.mu1 - each.mu0)))
        for each in tables
    ]


def plot(path: Path) -> None:
    with styled():
        figure = Figure((WIDTH, 2.9), layout="constrained")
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
    cases = {
        f"{each.__name__}{'_held_out' * held}": partial(
            compare, f"{each.__name__.upper()}{' held out' * held}", each, held
        )
        for held in (False, True)
        for each in (acic, ihdp)
    }
    main(__doc__, cases)
    if RESULTS.keys() >= {"ACIC", "IHDP"}:
        plot(PLOT)

"""Federated fits beside DoWhy-GCM, EconML, ridge T-learners and pgmpy, which are all given the pooled rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import networkx as nx
import numpy as np
import pandas as pd
from dowhy import gcm
from econml.dr import LinearDRLearner
from pgmpy.parameter_estimator import DiscreteBayesianEstimator, DiscreteMLE
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from benchmarks import networks
from benchmarks.harness import Bench, adjusted, main, show, timed
from fedcm_lightning.data.synthetic import DiscreteSCM

OURS = "fedcm"
COVARIATES, TREATMENT, OUTCOME = [f"x{number}" for number in range(1, 26)], "treatment", "y_factual"
PENALTIES = np.logspace(-2, 3, 11)
BNLEARN = ("child", "insurance", "alarm")
TABLE_ESTIMATORS = {
    "pgmpy, maximum likelihood": DiscreteMLE,
    "pgmpy, BDeu prior": DiscreteBayesianEstimator,
    "pgmpy, K2 prior": partial(DiscreteBayesianEstimator, prior_type="K2"),
}


class Score(NamedTuple):
    error: float
    seconds: float


Scores = Mapping[str, Score]


def report(case: str, repeats: Iterable[Scores]) -> None:
    found = defaultdict(list)
    for scores in repeats:
        for name, score in scores.items():
            found[name].append(score)
    means = {name: Score(*np.mean(each, 0)) for name, each in found.items()}
    for name, score in means.items():
        show(f"{case}, {name}", **score._asdict())
    best = min(means.keys() - {OURS}, key=means.__getitem__)
    show(f"{case}, {OURS} over the best peer ({best})", error_ratio=means[OURS].error / means[best].error)


def t_learner(ridge: Ridge | RidgeCV, table: pd.DataFrame) -> float:
    arms = (arm for _, arm in table.groupby(TREATMENT))
    control, treated = (ridge.fit(arm[COVARIATES], arm[OUTCOME]).predict(table[COVARIATES]).mean() for arm in arms)
    return treated - control


def doubly_robust(table: pd.DataFrame, seed: int) -> float:
    """Five-fold cross-fitting of penalised nuisance models. Propensities are clipped, as overlap is poor."""
    slopes_by_arm = FunctionTransformer(lambda x: np.hstack([x, x[:, :-1] * x[:, -1:]]))  # the treatment comes last
    learner = LinearDRLearner(
        model_regression=make_pipeline(slopes_by_arm, RidgeCV(PENALTIES)),
        model_propensity=LogisticRegression(C=0.1, max_iter=1000),
        min_propensity=0.05,
        cv=5,
        random_state=seed,
    )
    return float(learner.fit(table[OUTCOME], table[TREATMENT], W=table[COVARIATES]).ate())


def dowhy_gcm(table: pd.DataFrame, seed: int) -> float:
    """Its own choice of mechanisms, averaged over the real covariates with the same noise in both arms."""
    edges = [(TREATMENT, OUTCOME), *((name, child) for name in COVARIATES for child in (TREATMENT, OUTCOME))]
    model = gcm.StructuralCausalModel(nx.DiGraph(edges))
    rows = table[list(model.graph)].assign(**{TREATMENT: table[TREATMENT].astype(int).astype(str)})
    gcm.util.general.set_random_seed(seed)
    gcm.auto.assign_causal_mechanisms(model, rows)
    gcm.fit(model, rows)
    means = []
    for arm in "01":
        gcm.util.general.set_random_seed(seed)
        samples = gcm.interventional_samples(model, {TREATMENT: lambda _, arm=arm: arm}, observed_data=rows)
        means.append(samples[OUTCOME].mean())
    return means[1] - means[0]


def ihdp_scores(bench: Bench, sites: int, rows: int, seed: int) -> Scores:
    """The truth is the mean of mu1 - mu0 over the rows that were drawn."""
    table = pd.read_csv(bench.data / f"ihdp/ihdp_npci_{seed % 10 + 1}.csv")
    table, graph = table.sample(sites * rows, random_state=seed + sites), adjusted(COVARIATES, TREATMENT, OUTCOME)
    estimators: dict[str, Callable[[], float]] = {
        OURS: lambda: bench.fit(table, graph, sites, seed=seed).effect(TREATMENT, OUTCOME).estimate,
        "ridge T-learner": partial(t_learner, Ridge(), table),
        "ridge T-learner, tuned": partial(t_learner, RidgeCV(PENALTIES), table),
        "EconML, doubly robust": partial(doubly_robust, table, seed),
        "DoWhy-GCM": partial(dowhy_gcm, table, seed),
    }
    truth, found = (table["mu1"] - table["mu0"]).mean(), {name: timed(each) for name, each in estimators.items()}
    return {name: Score(abs(estimate - truth), seconds) for name, (estimate, seconds) in found.items()}


def ihdp(bench: Bench, sites: int = 12, rows: int = 50) -> None:
    report(f"IHDP, {sites} sites of {rows}", (ihdp_scores(bench, sites, rows, seed) for seed in bench.seeds(10)))


def three_site_ihdp(bench: Bench) -> None:
    for rows in (200, 50):
        ihdp(bench, 3, rows)


def network_scores(bench: Bench, model: DiscreteSCM, seed: int) -> Scores:
    """5 sites of 1,000 rows. Ours is the error at the worst site."""
    rows, graph = networks.labelled_rows(model, 5000, seed), model.graph
    run, seconds = timed(partial(bench.fit, rows, graph.to_text(), 5, seed=seed))
    fits = {
        name: timed(partial(networks.pgmpy_network(graph).fit, rows, estimator(networks.labels(model))))
        for name, estimator in TABLE_ESTIMATORS.items()
    }
    theirs = [networks.pgmpy_tables(graph, network.get_cpds()) for network, _ in fits.values()]
    ours = [networks.generator_tables(run, site, model) for site in run.sites]
    errors = networks.interventional_errors(model, [*theirs, *ours], rows)
    peers = {name: Score(error, fit[1]) for (name, fit), error in zip(fits.items(), errors, strict=False)}
    return {OURS: Score(errors[len(theirs) :].max(), seconds), **peers}


def bnlearn(bench: Bench) -> None:
    for name in BNLEARN:
        model = networks.read_network(bench.data / f"bnlearn/{name}.bif")
        report(name, (network_scores(bench, model, seed) for seed in bench.seeds(3)))


def random_networks(bench: Bench) -> None:
    for concentration in (0.2, 1.0):
        scores = (network_scores(bench, networks.random_network(seed, concentration), seed) for seed in bench.seeds(3))
        report(f"random networks, Dirichlet({concentration})", scores)


if __name__ == "__main__":
    gcm.config.disable_progress_bars()
    gcm.config.set_default_n_jobs(1)
    main(__doc__, {each.__name__: each for each in (ihdp, three_site_ihdp, bnlearn, random_networks)})

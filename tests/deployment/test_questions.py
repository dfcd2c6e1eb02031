"""Every kind of question gets the simulation's answer from the sites' sums, encrypted or not."""

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.api import fitting as pipeline
from tests.deployment.conftest import Consortium

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "W -> T -> M -> Y\nW -> Y\nT -> Y\nW -> D\nT -> D\nT -> X -> B\nX <-> B"
SETTINGS = [
    *("dataset.types={D:{type:survival,time:days,event:died}}", "dataset.weights=weight"),
    *("federation.tuning_rounds=0", "intervals.folds=3"),
]
PEOPLE = pd.DataFrame({"W": [-1.0, 0.5, 1.0]})
QUESTIONS = {
    "ratio": lambda run: run.effect("T", "M", scale="odds_ratio"),
    "treated": lambda run: run.effect("T", "Y", given={"T": 1, "W": {"min": 0}}),
    "population": lambda run: run.effect("T", "M", population=PEOPLE),
    "instrument": lambda run: run.effect("X", "B", instrument="T"),
    "mediation": lambda run: run.mediation("T", "Y", via="M").indirect,
    "crude": lambda run: run.effect("T", "D", at=3).crude,
    "one site": lambda run: run.effect("T", "M", scale="ratio", site="south"),
    "hazard ratio": lambda run: run.effect("T", "D", scale="hazard_ratio"),
    "survival": lambda run: run.survival("T", "D", times=[2, 5]),
    "individuals": lambda run: run.individual_effects("T", "M", rows=PEOPLE),
    "modifiers": lambda run: run.effect_modifiers("T", "Y"),
    "counterfactual": lambda run: run.counterfactual(PEOPLE.assign(T=1, M=1, Y=2.0), do={"T": 0}),
}


def table(seed, rows=250):
    random = np.random.default_rng(seed)
    w, hidden = random.normal(size=(2, rows))
    t, chance = (w + random.logistic(size=rows) > 0) * 1, random.logistic(size=(3, rows))
    m, x = (t + chance[0] > 0.5) * 1, (3 * t + hidden + chance[1] > 1.5) * 1
    time = random.exponential(6 * np.exp(0.5 * t - 0.3 * w))
    plain = {"W": w, "T": t, "M": m, "Y": t + m + w + random.normal(size=rows), "X": x}
    followed = {"days": time.clip(max=8), "died": (time < 8) * 1, "weight": random.uniform(1, 2, rows)}
    return pd.DataFrame(plain | followed | {"B": (x + hidden + chance[2] > 0) * 1})


TABLES = {"north": table(0), "south": table(1)}


def numbers(answer):
    if isinstance(answer, pd.DataFrame):
        return answer.select_dtypes("number").to_numpy(float).ravel().tolist()
    return [answer.estimate, *answer.interval]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    sites = Consortium(tmp_path_factory.mktemp("sites"), TABLES, secure=True, answers=True).select_as_simulated()
    simulated, _, _ = pipeline.train(pipeline.prepare(sites.config(GRAPH, *SETTINGS), TABLES))
    sites.launch(GRAPH, *SETTINGS)
    return simulated, sites.finished()


@pytest.mark.parametrize("question", QUESTIONS)
def test_encrypted_sums_give_the_simulations_answer(runs, question):
    simulated, deployed = (numbers(QUESTIONS[question](each)) for each in runs)
    assert deployed and deployed == pytest.approx(simulated, abs=0.01)


def test_visits_gaps_and_a_late_clock_give_the_simulations_answer(tmp_path):
    """The clock starts at 50, X is given at 52, and W is measured mostly among those with M."""
    tables = {
        site: each.assign(entry=50, days=50 + each.days, W=each.W.where(each.M + (each.index % 3 == 0) > 0))
        for site, each in {"north": table(0, 400), "south": table(1, 400)}.items()
    }
    graph, types = (
        "W -> T -> X -> D\nW -> D\nT -> D",
        "dataset.types={D:{type:survival,time:days,event:died,entry:entry}}",
    )
    settings = [types, "dataset.measured_at={X:52}", "dataset.missingness=informative", *SETTINGS[2:]]
    sites = Consortium(tmp_path, tables, secure=True, answers=True).select_as_simulated()
    simulated, _, _ = pipeline.train(pipeline.prepare(sites.config(graph, *settings), tables))
    sites.launch(graph, *settings)
    expected, found = (each.effect(["T", "X"], "D", [(0, 0), (1, 1)], at=55) for each in (simulated, sites.finished()))
    assert numbers(found) == pytest.approx(numbers(expected), abs=0.01)
    assert numbers(found.crude) == pytest.approx(numbers(expected.crude), abs=1e-3)
    assert any("unseen values" in each for each in found.assumptions)

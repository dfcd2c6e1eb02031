"""Default settings against exact truth."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import fedcm_lightning as fedcm
from benchmarks.harness import counted, tvd
from benchmarks.linear_program import exact_bounds
from fedcm_lightning.data.synthetic import DiscreteSCM, LinearSCM, front_door_example
from fedcm_lightning.graph import ADMG

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")


def fit(table, graph, *overrides, **arguments):
    return fedcm.fit(table, graph, overrides=["dataset.sites=2", *overrides], **arguments)


@pytest.fixture(scope="module")
def front_door():
    model = front_door_example()
    table = model.sample(6000)
    return model, table, fit(table, model.graph.to_text(), share=["X"])


def test_the_front_door_effect_is_that_of_the_formula_and_far_from_the_association(front_door):
    model, table, run = front_door
    joint = counted(table[["Z", "X", "Y"]], (2, 20, 2))
    x_given_z = joint.sum(2) / joint.sum((1, 2))[:, None]
    y_given_do_x = joint.sum((1, 2)) @ (joint[..., 1] / joint.sum(2))
    effect = run.effect("Z", "Y")
    assert effect.estimate == pytest.approx(np.diff(x_given_z @ y_given_do_x)[0], abs=0.015)
    assert effect.interval[0] < model.effect("Z", "Y") < effect.interval[1] < effect.interval[0] + 0.12
    assert effect.identifiable and effect.bounds is None
    assert abs(effect.estimate - model.association("Z", "Y")) > 0.2


def test_samples_agree_with_the_expectation_and_with_the_truth(front_door):
    model, _, run = front_door
    drawn = [run.sample(100_000, do={"Z": z}, seed=z) for z in (0, 1)]
    assert drawn[1]["Y"].mean() - drawn[0]["Y"].mean() == pytest.approx(run.effect("Z", "Y").estimate, abs=0.007)
    assert (drawn[1]["Z"] == 1).all()
    assert tvd(counted(drawn[1][["X", "Y"]], (20, 2)), model.marginal(["X", "Y"], {"Z": 1})) < 0.06


def test_a_many_level_treatment_has_a_curve(front_door):
    model, _, run = front_door
    curve = run.dose_response("X", "Y")
    truth = np.array([model.marginal(["Y"], {"X": x})[1] for x in range(20)])
    assert curve["value"].tolist() == list(range(20))
    assert np.abs(curve["estimate"] - truth).mean() < 0.04
    assert ((curve["low"] <= truth) & (truth <= curve["high"])).sum() >= 16


def test_the_overall_effect_mixes_the_sites(front_door):
    effect = front_door[2].effect("Z", "Y")
    mean = np.mean([each.estimate for each in effect.sites.values()])
    assert effect.estimate == pytest.approx(mean, abs=np.diff(effect.interval)[0] / 50)  # each is shrunk by itself
    for site, each in effect.sites.items():
        assert front_door[2].effect("Z", "Y", site=site).estimate == pytest.approx(each.estimate)


def test_the_napkin_with_its_overlapping_latents_and_descending_parent():
    model = DiscreteSCM.random(ADMG.parse("W -> Z -> X -> Y\nW <-> X\nW <-> Y"), seed=241)
    estimate = fit(model.sample(40_000), model.graph.to_text()).effect("X", "Y").estimate
    assert abs(estimate - model.effect("X", "Y")) < 0.25 * abs(model.association("X", "Y") - model.effect("X", "Y"))


def test_the_ends_of_a_bidirected_chain_stay_independent():
    """Even where the rows say otherwise: here all three columns are nearly the same."""
    random = np.random.default_rng(0)
    table = pd.DataFrame((random.random((2000, 1)) < 0.5) ^ (random.random((2000, 3)) < 0.1), columns=[*"ABC"])
    drawn = fit(table, "A <-> B <-> C", "intervals.replicas=0").sample(100_000, site="site_1", seed=0).astype(int)
    assert stats.chi2_contingency(pd.crosstab(drawn["A"], drawn["C"])).pvalue > 0.001
    assert max(drawn["B"].corr(drawn["A"]), drawn["B"].corr(drawn["C"])) > 0.3


def test_a_continuous_front_door():
    model = LinearSCM.random(ADMG.parse("Z -> X -> Y\nZ <-> Y"), seed=0)
    table, truth = model.sample(4000), model.effect("Z", "Y")
    estimate = fit(table, model.graph.to_text(), "intervals.replicas=0").effect("Z", "Y", values=(0, 1)).estimate
    assert abs(estimate - truth) < 0.1 * abs(np.polyfit(table["Z"], table["Y"], 1)[0] - truth)


def test_the_papers_objective_learns_the_front_door():
    model, shorter = front_door_example(), ["federation.rounds=100", "critics.steps=400"]
    run = fit(model.sample(4000), model.graph.to_text(), "objective=wgan", *shorter, "intervals.replicas=0")
    assert run.effect("Z", "Y").estimate == pytest.approx(model.effect("Z", "Y"), abs=0.08)


@pytest.fixture(scope="module")
def clinic():
    """Y = 10 + drug * (1 + 2 * sex + age) + dose ** 2 + 2 * age + noise."""
    random = np.random.default_rng(0)
    sex, age = random.integers(0, 2, 4000), random.normal(size=4000)
    drug, dose = random.binomial(1, expit(age + sex - 0.5)), 0.5 * age + random.normal(size=4000)
    y = 10 + drug * (1 + 2 * sex + age) + dose**2 + 2 * age + 0.5 * random.normal(size=4000)
    ward = np.array(["home", "ward", "icu"])[np.where(random.random(4000) < 0.6, 2 * drug, 1)]
    table = pd.DataFrame({"sex": np.array(["f", "m"])[sex], "age": age, "drug": np.array(["no", "yes"])[drug]})
    graph = "baseline = sex, age\nbaseline -> drug -> y\nbaseline -> dose -> y\nbaseline -> y\ndrug -> ward"
    return fit(table.assign(dose=dose, y=y, ward=ward), graph)


@pytest.mark.parametrize(
    ("question", "truth"),
    [
        ({}, 2),
        ({"given": {"sex": "m"}}, 3),
        ({"given": {"sex": "f", "age": 1.0}}, 2),
        ({"values": ("yes", "no")}, -2),
        ({"treatment": "dose", "values": (0, 1.5)}, 2.25),
        ({"treatment": ["drug", "dose"], "values": (("no", 0), ("yes", 1))}, 3),
        ({"treatment": ["drug", "dose"], "values": {"drug": ("no", "yes"), "dose": (0, 1)}}, 3),
        ({"outcome": "ward", "level": "icu"}, 0.6),
    ],
)
def test_questions_in_the_users_own_labels(clinic, question, truth):
    assert clinic.effect(**{"treatment": "drug", "outcome": "y"} | question).estimate == pytest.approx(truth, rel=0.07)


def test_a_dose_response_curve(clinic):
    curve = clinic.dose_response("dose", "y")
    assert (curve["estimate"] - curve["value"] ** 2).to_numpy() == pytest.approx(11.3, abs=0.25)


def test_no_path_is_exactly_no_effect(clinic):
    effect = clinic.effect("ward", "y", values=("home", "icu"))
    assert (effect.estimate, effect.interval) == (0, (0, 0)) and "exactly zero" in effect.identification


def test_an_intervention_outside_the_data_warns(clinic):
    with pytest.warns(fedcm.FedcmWarning, match=r"do\(dose = 9\) lies outside the data"):
        assert (clinic.sample(5, do={"dose": 9})["dose"] == 9).all()
    with warnings.catch_warnings(action="error"):
        clinic.sample(5, do={"dose": 1})


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda run: run.effect("drugs", "y"), 'no variable "drugs" .closest: "drug"'),
        (lambda run: run.effect("dose", "y"), "which two values"),
        (lambda run: run.effect("drug", "y", values=("no",)), "values must be"),
        (lambda run: run.effect("drug", "ward"), "level="),
        (lambda run: run.effect("drug", "y", level=1), "categorical outcome"),
        (lambda run: run.effect("drug", "y", given={"age": 40}), "no support"),
        (lambda run: run.effect("drug", "y", site="west"), 'no site "west"'),
        (lambda run: run.effect("sex", "y"), "own node"),
        (lambda run: run.effect("baseline", "y"), "several columns"),
        (lambda run: run.sample(5, do={"drug": "maybe"}), 'no level "maybe"'),
        (lambda run: run.sample(-1), "whole number"),
    ],
)
def test_a_mistaken_question_says_why(clinic, ask, message):
    with pytest.raises(fedcm.FedcmError, match=message):
        ask(clinic)


def test_instrument_bounds_are_those_of_the_linear_program():
    model = DiscreteSCM.random(ADMG.parse("Z -> X -> Y\nX <-> Y"), seed=0)
    table = model.sample(30_000)
    run = fit(table, model.graph.to_text(), "intervals.replicas=3")
    effect = run.effect("X", "Y")
    observed = counted(table[["Z", "X", "Y"]], (2, 2, 2))
    assert effect.estimate is None and not effect.identifiable
    assert effect.bounds == pytest.approx(exact_bounds(observed / observed.sum((1, 2), keepdims=True)), abs=0.015)
    assert effect.interval[0] < effect.bounds[0] and effect.bounds[1] < effect.interval[1]
    assert max(effect.bounds_fit) < 0.01
    with pytest.warns(fedcm.FedcmWarning, match="not identifiable"):
        run.sample(5, do={"X": 1})
    with pytest.raises(fedcm.FedcmError, match="not identifiable"):
        run.dose_response("X", "Y")


def test_a_continuous_outcome_has_manskis_bounds_within_its_stated_range():
    random = np.random.default_rng(0)
    c = random.normal(size=3000)
    x = random.binomial(1, expit(c - 1))
    table = pd.DataFrame({"C": c, "X": x, "Y": (x + 0.5 * c + random.normal(size=3000)).clip(-4, 5)})
    settings = ["intervals.replicas=0", "objective=likelihood", "federation.tuning_rounds=10", "latents.steps=10"]
    run = fedcm.fit(table, "C -> X -> Y\nC -> Y\nX <-> Y", overrides=settings)
    with pytest.raises(fedcm.FedcmError, match="outcome_range"):
        run.effect("X", "Y")
    with pytest.raises(fedcm.FedcmError, match="outside outcome_range"):
        run.effect("X", "Y", outcome_range=(0, 1))
    seen, p = (table["Y"] * (2 * x - 1)).mean(), x.mean()
    manski = (seen - 4 * (1 - p) - 5 * p, seen + 5 * (1 - p) + 4 * p)
    assert run.effect("X", "Y", outcome_range=(-4, 5)).bounds == pytest.approx(manski, abs=0.03 * 9)


def test_an_undirected_edge_gives_the_effect_under_each_direction():
    table = LinearSCM.random(ADMG.parse("A -> B -> C"), seed=0).sample(2000)
    run = fit(table, "A -- B -- C", "intervals.replicas=2")
    with pytest.warns(fedcm.FedcmWarning, match="direction of B -- C"):
        effect = run.effect("B", "C", values=(0, 1))
    assert effect.estimate is None and not effect.identifiable
    assert effect.orientations["C -> B"].estimate == 0
    assert effect.orientations["B -> C"].estimate == pytest.approx(np.polyfit(table["B"], table["C"], 1)[0], abs=0.03)
    backwards = run.effect("B", "A", values=(0, 1)).orientations["B -> A"]
    assert backwards.estimate == pytest.approx(np.polyfit(table["B"], table["A"], 1)[0], abs=0.03)
    with pytest.warns(fedcm.FedcmWarning, match="leaves that undirected"):
        run.sample(5, do={"B": 0})


def test_a_question_repeats_its_values_as_they_were_typed(quick):
    table = pd.DataFrame(np.random.default_rng(0).normal(7, 30, (200, 2)), columns=["dose", "Y"])
    effect = fit(table, "dose -> Y", *quick).effect("dose", "Y", values=(0, 0.001))
    assert effect.query == "Effect on Y of dose = 0.001 against dose = 0"

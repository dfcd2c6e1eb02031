"""Plans in a long table, against the simulation's own counterfactuals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fedcm_lightning as fedcm
from benchmarks.calibration import long
from fedcm_lightning.errors import FedcmError, QueryError

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

COHORT = long.Cohort(4, causes=2)
STUDY = COHORT.study(np.random.default_rng(0), 4500, long.ALWAYS, "rule against never", "grace against never")
FEWER = ["federation.tuning_rounds=2", "federation.rounds=15"]


@pytest.fixture(scope="module")
def run():
    return STUDY.fit(0, *FEWER)


@pytest.mark.parametrize("name", STUDY.questions)
def test_a_plan_undoes_feedback_dropout_and_a_competing_event(run, name):
    ask, truth = STUDY.questions[name]
    effect = ask(run)
    assert effect.interval[0] < truth < effect.interval[1] < 0 and effect.standard_error < 0.02
    assert not effect.warnings


@pytest.mark.parametrize(
    ("cohort", "contrast"), [(long.Cohort(3, dose=True), "shifted against observed"), (long.Cohort(3, 0), long.ALWAYS)]
)
def test_a_shifted_dose_and_a_repeated_measure(cohort, contrast):
    study = cohort.study(np.random.default_rng(0), 2400, contrast)
    (ask, truth), run = study.questions[contrast], study.fit(0, *FEWER)
    assert (interval := ask(run).interval)[0] < truth < interval[1] < 0


@pytest.mark.parametrize("memory", [{"trait": 0.8}, {"builds_up": True}], ids=str)
def test_what_lasts_beyond_a_lag_is_found_and_can_be_stated(memory):
    study = long.Cohort(6, causes=0, **memory).study(np.random.default_rng(0), 1500, long.ALWAYS)
    ask, truth = study.questions[long.ALWAYS]
    stated, unaware = (ask(each.fit(0, *FEWER)) for each in (study, replace(study, graph=long.GRAPH)))
    assert stated.interval[0] < truth < stated.interval[1] and not stated.warnings
    assert not unaware.interval[0] < truth < unaware.interval[1]
    assert any(each.code == "missing_lag" and "[past] -> y" in each for each in unaware.warnings)


def test_a_trial_whose_effect_changes_over_time_gets_its_counts():
    random, rows, here = np.random.default_rng(0), [], np.ones(3000, bool)
    arm, level = random.integers(2, size=3000), np.zeros(3000)
    for visit in range(14):
        level = 0.6 * level + random.normal(size=3000)
        ended = 0.6 * level + (1.5 if visit == 1 else -0.5) * arm + random.logistic(size=3000) > 3.8
        rows.append(pd.DataFrame({"id": range(3000), "visit": visit, "A": arm, "L": level, "ended": ended})[here])
        here &= ~ended
    table = pd.concat(rows)
    run = fedcm.fit(table, "A -> L -> y\nA -> y\nL[-1] -> L", overrides=[*long.LONG, long.EVENT, *FEWER])
    for at in (2, 14):
        risks = table[table.visit < at].groupby("A").ended.sum() / np.bincount(arm)
        assert run.effect("A", "y", at=at).estimate == pytest.approx(risks[1] - risks[0], abs=0.005)


def test_a_plan_on_which_nobody_starts_is_warned_of():
    table = long.Cohort(3).draw(np.random.default_rng(0), 900)
    late = table.assign(A=table.A.where(table.visit > 0, 0))
    effect = fedcm.fit(late, long.GRAPH, overrides=[*long.LONG, long.EVENT, *FEWER]).effect("A", "y", at=3)
    assert any("first period = 1 has A = 1" in each for each in effect.warnings)


def test_a_reading_before_the_first_dose_is_no_outcome_of_it(run):
    with pytest.raises(QueryError, match="No path"):
        run.effect("A", "L", at=1)


def test_a_treatment_with_a_hidden_cause_is_refused():
    with pytest.raises(QueryError, match='"A" a hidden cause'):
        replace(STUDY, graph=long.GRAPH + "\nA[-1] <-> y").fit(0, "query.treatment=A", "query.outcome=y", "query.at=4")


def test_a_dose_moves_a_first_reading_that_is_unlike_the_later_ones():
    def draw(seed, people, plan=None):
        random, rows, a, level = np.random.default_rng(seed), [], 0, 0
        v, here = random.normal(size=people), np.ones(people, bool)
        for visit in range(3):
            a = 1 * (0.7 * level + 0.5 * v + random.logistic(size=people) > 0) if plan is None else plan
            level = (
                0.6 * level + 0.5 * random.normal(size=people) if visit else 1 + v + 1.3 * random.normal(size=people)
            ) - 0.5 * a
            ended = 0.8 * level + random.logistic(size=people) > 2.5
            rows.append(
                pd.DataFrame({"id": range(people), "visit": visit, "V": v, "A": a, "L": level, "ended": ended})[here]
            )
            here &= ~ended
        return pd.concat(rows)

    graph, settings = "V -> A -> L -> y\nV -> L\nL[-1] -> L\nL[-1] -> A", [*long.LONG, long.EVENT, *FEWER]
    effect = fedcm.fit(draw(0, 6000), graph, overrides=settings).effect("A", "y", at=3)
    truth = (draw(1, 200_000, 1).ended.sum() - draw(1, 200_000, 0).ended.sum()) / 200_000
    assert effect.interval[0] < truth < effect.interval[1] and effect.standard_error < 0.015


def test_a_saved_run_gives_the_same_curves(run, tmp_path):
    run.save(tmp_path)
    curves = run.survival("A", "y", [2], cause=2)
    pd.testing.assert_frame_equal(fedcm.load(tmp_path).survival("A", "y", [2], cause=2), curves)
    rows = COHORT.draw(np.random.default_rng(1), 100_000, long.PLANS["never"][1])
    assert curves.low[0] < ((rows.ended == 2) & (rows.visit < 2)).sum() / 100_000 < curves.high[0]


def test_the_cohort_counts_units_by_their_first_treatment(run):
    rows = pd.concat(STUDY.sites.values())
    units = rows.groupby("id").agg(A=("A", "first"), time=("visit", "size"), ended=("ended", "max"), L=("L", "first"))
    tables, arms = fedcm.manuscript(run, run.effect("A", "y", at=1, cause=1)).tables, units.groupby("A")
    truth = np.c_[arms.size(), arms.ended.agg(lambda each: (each == 1).sum()), arms.time.sum()]
    assert tables["cohort"][:2][["people", "events", "person-time"]].to_numpy().tolist() == truth.tolist()
    assert tables["balance"].set_index("covariate")["second"]["L"] == pytest.approx(arms.L.mean()[1], abs=1e-4)


@pytest.mark.parametrize(
    ("question", "reason"),
    [
        ({}, "Say by when"),
        ({"at": 5}, "from 1 to 4"),
        ({"at": 4, "given": {"L": {"min": 0}}}, "changes over time"),
        ({"at": 4, "values": (0, {"shift": 1})}, "Only a number"),
        ({"at": 4, "values": (0, {"value": 1, "grace": -1})}, "whole number"),
        ({"at": 4, "values": (1, 1)}, "the same"),
        ({"at": 4, "cause": 3}, "3"),
        ({"at": 4, "instrument": "V"}, "no instrument"),
    ],
)
def test_a_mistaken_question_says_why(run, question, reason):
    with pytest.raises(QueryError, match=reason):
        run.effect("A", "y", **question)


@pytest.mark.parametrize(
    ("graph", "overrides", "reason"),
    [
        (long.GRAPH + "\nV -- W", [*long.LONG, long.EVENT], "no undirected edge"),
        (long.GRAPH + "\nV -> L[-1]", [*long.LONG, long.EVENT], "can't have a cause"),
        ("L[-1] -> L", [], "takes a long table"),
    ],
)
def test_a_graph_that_does_not_fit_the_table_is_refused(graph, overrides, reason):
    with pytest.raises(FedcmError, match=reason):
        fedcm.fit(STUDY.sites, graph, overrides=overrides)

"""Scales, subgroups, populations, mediation, instruments and single rows, against closed forms."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedcm_lightning as fedcm

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = """
baseline = age, ward
baseline -> drug -> pressure -> y
baseline -> y
drug -> y
baseline -> status <- drug
baseline -> rash <- drug
"""


def patients(rows, seed):
    random = np.random.default_rng(seed)
    age, ward = random.normal(60, 10, rows).round(), random.choice(["icu", "ccu", "general"], rows)
    t = random.binomial(1, expit((age - 60) / 10))
    pressure = 2 * t + random.normal(size=rows)
    table = pd.DataFrame(
        {"age": age, "ward": ward, "drug": np.array(["unexposed", "exposed"])[t], "pressure": pressure}
    )
    return table.assign(
        y=t * direct(table) + 0.5 * pressure + (age - 60) / 5 + random.normal(size=rows),
        status=np.where(random.random(rows) < risk(table, t), "dead", "survived"),
        rash=random.binomial(1, 0.001 + 0.02 * t),
    )


def direct(rows):
    """The effect on y is this, and 1 more through the pressure."""
    return 1 + (rows.age - 60) / 10


def risk(rows, t):
    return expit(-1 + (rows.age - 60) / 15 + 0.5 * (rows.ward == "icu") - t)


TABLES = {"north": patients(3000, 0), "south": patients(2000, 1), "west": patients(1000, 2)}
POOLED = pd.concat(TABLES.values(), ignore_index=True)
DRUG = {"treatment": "drug", "values": ("unexposed", "exposed")}


@pytest.fixture(scope="module")
def run():
    return fedcm.fit(TABLES, GRAPH, overrides=["trainer.progress_bar=false"])


def assert_near(effect, truth, width):
    """Within three standard errors, of an interval that is no wider than `width`."""
    low, high = effect.interval
    assert abs(effect.estimate - truth) < 0.75 * (high - low) and low < effect.estimate < high < low + width


def test_each_scale_compares_the_same_two_risks(run):
    before, after = (risk(POOLED, t).mean() for t in (0, 1))
    truths = {"difference": after - before, "ratio": after / before}
    for scale, truth in (truths | {"odds_ratio": after / before * (1 - before) / (1 - after)}).items():
        with warnings.catch_warnings(action="error"):
            effect = run.effect(**DRUG, outcome="status", level="dead", scale=scale)
        assert_near(effect, truth, 0.2 if scale != "difference" else 0.06)
        assert effect.means == pytest.approx((before, after), abs=0.025)
        ratio = effect.means[0] / effect.means[1]
        assert effect.e_value == pytest.approx(ratio + (ratio * (ratio - 1)) ** 0.5)


def test_the_sentence_says_which_way_labels_run(run):
    effect = run.effect("drug", "status")
    assert effect.query == "Effect on P(status = survived) of drug = exposed against drug = unexposed"
    before, after = effect.means
    assert f"is {after:.4g} with drug = exposed, and {before:.4g} with drug = unexposed." in str(effect)
    assert effect.estimate > 0.1


def test_the_interval_of_a_rare_risk_stays_above_zero(run):
    curve = run.dose_response("drug", "rash", given={"ward": "icu"})
    assert (curve.low >= 0).all() and curve.estimate.min() < 0.005 and (curve.high > curve.estimate).all()


@pytest.mark.parametrize(
    ("question", "rows"),
    [
        ({"given": {"drug": "exposed"}}, POOLED[POOLED.drug == "exposed"]),
        ({"given": {"drug": "unexposed"}}, POOLED[POOLED.drug == "unexposed"]),
        ({"given": {"age": {"min": 65}, "ward": ["icu", "ccu"]}}, POOLED.query("age >= 65 and ward != 'general'")),
        ({"given": {"age": {"min": 50, "max": 55}}}, POOLED[POOLED.age.between(50, 55)]),
        ({"site": ["south", "west"]}, POOLED[3000:]),
        ({"population": POOLED[POOLED.age > 63][["age", "ward"]][:500]}, POOLED[POOLED.age > 63][:500]),
    ],
    ids=["treated", "untreated", "range and list", "two ends", "two sites", "population"],
)
def test_an_answer_is_for_whom_it_was_asked(run, question, rows):
    assert_near(run.effect(**DRUG, outcome="y", **question), direct(rows).mean() + 1, 0.45)


def test_a_range_includes_its_ends(run):
    ranged = run.effect(**DRUG, outcome="y", given={"age": {"min": 60, "max": 61}})
    assert ranged.estimate == pytest.approx(run.effect(**DRUG, outcome="y", given={"age": [60, 61]}).estimate)


def test_natural_effects_add_up_to_the_total(run):
    parts = run.mediation(**DRUG, outcome="y", via="pressure")
    assert_near(parts.direct, direct(POOLED).mean(), 0.45)
    assert_near(parts.indirect, 1, 0.4)
    assert parts.direct.estimate + parts.indirect.estimate == pytest.approx(parts.total.estimate)
    assert parts.total.estimate == pytest.approx(run.effect(**DRUG, outcome="y").estimate, abs=0.03)


def test_individual_effects_of_new_rows(run):
    rows = patients(300, 9)[["age", "ward"]].set_axis(range(1000, 1300))
    found, truth = run.individual_effects(**DRUG, outcome="y", rows=rows), direct(rows) + 1
    assert list(found) == ["estimate", "low", "high"] and found.index.equals(rows.index)
    assert ((found.estimate - truth) ** 2).mean() ** 0.5 < 0.2 * truth.std()
    assert truth.between(found.low, found.high).mean() > 0.85 and (found.high - found.low).median() < 0.8


def test_a_row_with_a_missing_covariate_gets_no_effect(run):
    with pytest.warns(fedcm.FedcmWarning, match="missing covariate"):
        found = run.individual_effects(**DRUG, outcome="y", rows=pd.DataFrame({"age": [70, None], "ward": "icu"}))
    assert found.estimate.isna().tolist() == [False, True]


def test_the_modifier_comes_first_and_the_others_are_within_chance(run):
    found = run.effect_modifiers(**DRUG, outcome="y")
    ages, wards = (found[found.covariate == name] for name in ("age", "ward"))
    assert found.covariate[0] == "age" and ages.p_value.max() < 1e-6 < 0.01 < wards.p_value.min()
    assert ages.rows.sum() == wards.rows.sum() == len(POOLED)
    young = POOLED.age.rank(method="first") <= ages.rows.iloc[0]
    assert ages.estimate.tolist() == pytest.approx(
        [direct(POOLED[each]).mean() + 1 for each in (young, ~young)], abs=0.15
    )


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda run: run.effect("drug", "y", given={"age": {"min": 150}}), "no support"),
        (lambda run: run.effect("drug", "y", given={"age": {"min": 70, "max": 60}}), "no support"),
        (lambda run: run.effect("drug", "y", given={"age": {"over": 65}}), '"min", "max" or both'),
        (lambda run: run.effect("drug", "y", given={"ward": {"min": "icu"}}), "has no order"),
        (lambda run: run.effect("drug", "y", given={"ward": []}), "lists no value"),
        (lambda run: run.effect("drug", "y", given={"pressure": {"min": 1}}), "which the treatment may change"),
        (lambda run: run.effect("drug", "y", scale="risk"), "scale must be one of"),
        (lambda run: run.effect("drug", "y", scale="odds_ratio"), "needs an event"),
        (lambda run: run.effect("drug", "y", scale="ratio", given={"age": {"max": 50}}), "means above zero"),
        (lambda run: run.effect("drug", "y", population=POOLED[["age"]]), 'no column "ward"'),
        (lambda run: run.effect("drug", "y", population=POOLED[:0]), "no rows"),
        (lambda run: run.effect("drug", "y", population=POOLED.assign(ward="home")), '"home"'),
        (lambda run: run.effect("drug", "y", instrument="age"), "no instrument in the graph"),
        (lambda run: run.mediation("drug", "y", via="status"), "no mediator"),
        (lambda run: run.mediation("drug", "y", via="pressure", scales="ratio"), 'closest: "scale"'),
        (lambda run: run.individual_effects("drug", "y", POOLED[["age"]]), 'no column "ward"'),
        (lambda run: run.individual_effects("drug", "y", POOLED, given={"age": 60}), "takes no"),
        (lambda run: run.survival("drug", "y"), "for a time to an event"),
    ],
)
def test_a_mistaken_question_says_why(run, ask, message):
    with pytest.raises(fedcm.FedcmError, match=message):
        ask(run)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"scale": "ratio", "given": {"age": {"min": 65}}}, "may be negative"),
        ({"population": POOLED[:200].assign(age=POOLED.age + 60)}, 'outside the data in "age"'),
    ],
)
def test_a_doubtful_question_warns(run, question, message):
    with pytest.warns(fedcm.FedcmWarning, match=message):
        assert any(message in each for each in run.effect("drug", "y", **question).warnings)


def test_the_command_line_asks_the_same_questions(run, tmp_path):
    """In one process, since each would spend its time on imports."""
    run.save(tmp_path / "run")
    (people := POOLED[:40]).to_csv(tmp_path / "people.csv", index=False)
    asked = "treatment=drug outcome=y"
    commands = {
        "ratio.json": "treatment=drug outcome=status level=dead scale=ratio given={age:{min:65},ward:[icu,ccu]}",
        "population.json": f"{asked} population=people.csv site=[north,south]",
        "via.json": f"{asked} via=pressure",
        "rows.csv": f"{asked} rows=people.csv",
        "modifiers.csv": f"{asked} modifiers=true",
        "counterfactual.csv": "rows=people.csv do={drug:exposed}",
    }
    lines = [["evaluate", "run=run", *command.split(), f"out={name}"] for name, command in commands.items()]
    script = f"import sys; from fedcm_lightning.cli.evaluate import main\nfor sys.argv in {lines}: main()"
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); {script}"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    subgroup = {"age": {"min": 65}, "ward": ["icu", "ccu"]}
    for name, effect in {
        "ratio": run.effect("drug", "status", level="dead", scale="ratio", given=subgroup),
        "population": run.effect("drug", "y", population=people, site=["north", "south"]),
    }.items():
        written = json.loads((tmp_path / f"{name}.json").read_text())
        assert written["interval"] == pytest.approx(effect.interval) and str(effect) in done.stdout
    indirect = json.loads((tmp_path / "via.json").read_text())["parts"]["indirect"]["estimate"]
    assert indirect == pytest.approx(run.mediation("drug", "y", "pressure").indirect.estimate)
    for name, table in {
        "rows": run.individual_effects("drug", "y", people),
        "modifiers": run.effect_modifiers("drug", "y"),
        "counterfactual": run.counterfactual(people, {"drug": "exposed"}),
    }.items():
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / f"{name}.csv"), table, check_dtype=False, atol=1e-4)


@pytest.fixture(scope="module")
def offered():
    """The offer moves half of the people, for whom the effect is 2. It is 5 for those who take the drug anyway."""
    random, rows = np.random.default_rng(0), 4000
    offer, coin, kind = random.integers(2, size=rows), random.integers(2, size=rows), random.integers(4, size=rows)
    t = np.where(kind < 2, offer, kind == 3)
    m = t + random.normal(size=rows)
    y = t * np.where(kind < 2, 2, 5) + kind + random.normal(size=rows)
    table = pd.DataFrame({"offer": offer, "coin": coin, "t": t, "m": m, "y": y})
    fewer = ["dataset.sites=2", "intervals.replicas=2", "latents.steps=20", "objective=likelihood"]
    return table, fedcm.fit(table, "offer -> t -> y\ncoin -> t -> m -> y\nt <-> y", overrides=fewer)


def test_an_instrument_gives_walds_estimate_for_the_compliers(offered):
    table, run = offered
    with warnings.catch_warnings(action="error"):
        effect = run.effect("t", "y", instrument="offer")
    moved = table.groupby("offer").mean().diff().iloc[1]
    error = 2 * (table.y - 2 * table.t).std() / len(table) ** 0.5 / moved.t
    assert effect.estimate == pytest.approx(moved.y / moved.t, abs=error)
    assert effect.interval[0] < 2 < effect.interval[1] and "whom offer moves" in effect.query
    assert effect.interval[1] - effect.interval[0] == pytest.approx(2 * 1.96 * error, rel=0.2)


def test_a_weak_instrument_warns_and_has_no_finite_interval(offered):
    with pytest.warns(fedcm.FedcmWarning, match="weak instrument"):
        assert offered[1].effect("t", "y", instrument="coin").interval is None


def test_a_mediation_that_the_graph_does_not_identify_is_refused_with_the_reason(offered):
    with pytest.raises(fedcm.FedcmError, match='hidden confounders join "t" to its child "y"'):
        offered[1].mediation("t", "y", via="m")

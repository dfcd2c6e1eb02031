"""Times to an event, against closed forms and against Kaplan-Meier and Cox on the pooled rows."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit

import fedcm_lightning as fedcm

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

ROWS = 6000
TYPE = "dataset.types={death:{type:survival,time:years,event:died}}"
EVERYONE = np.random.default_rng(1).normal(size=200_000)


def fit(table, graph, *overrides):
    return fedcm.fit(table, graph, overrides=["dataset.sites=3", "trainer.progress_bar=false", *overrides])


def rate(x, t):
    return 0.2 * np.exp(0.7 * x - 0.5 * t)


def followed(censoring, *causes):
    times = np.stack([np.minimum(censoring, 6), *causes])
    return {"years": times.min(0), "died": times.argmin(0)}


def kaplan_meier(time, event, until, entry=-1.0):
    moments = np.unique(time[event & (time <= until)])
    return 1 - np.prod([1 - (event & (time == at)).sum() / ((entry < at) & (time >= at)).sum() for at in moments])


def cox(time, event, arm):
    """The log hazard ratio and its standard error, with Breslow's rule for ties."""
    others, treated = (((time >= time[event, None]) & (arm == each)).sum(1) for each in (0, 1))
    found = minimize_scalar(lambda b: np.log(others + treated * np.exp(b)).sum() - b * arm[event].sum()).x
    share = treated * np.exp(found) / (others + treated * np.exp(found))
    return found, (share * (1 - share)).sum() ** -0.5


@pytest.fixture(scope="module")
def cohort():
    """Sicker patients are treated more and leave sooner. The treatment prevents one cause, and adds to another."""
    random = np.random.default_rng(0)
    x = random.normal(size=ROWS)
    t = random.binomial(1, expit(0.8 * x))
    causes = random.exponential(1 / rate(x, t)), random.exponential(1 / (0.1 + 0.15 * t))
    table = pd.DataFrame({"x": x, "t": t, **followed(random.exponential(8 * np.exp(-0.8 * x)), *causes)})
    table["died"] = np.array(["alive", "heart", "other"])[table.died]
    return table, fit(table, "x -> t -> death\nx -> death", TYPE.replace("}}", ",censored:alive}}"))


def incidence(arm, time, cause=None, x=EVERYONE):
    total = rate(x, arm) + 0.1 + 0.15 * arm
    own = {None: total, "heart": rate(x, arm), "other": 0.1 + 0.15 * arm}[cause]
    return (own / total * -np.expm1(-time * total)).mean()


@pytest.mark.parametrize("cause", [None, "heart", "other"])
def test_curves_follow_each_causes_cumulative_incidence(cohort, cause):
    curves = cohort[1].survival("t", "death", times=[0, 0.5, 2, 4], cause=cause)
    assert list(curves) == ["value", "time", "risk", "low", "high"]
    truth = [incidence(arm, time, cause) for arm, time in zip(curves.value, curves.time, strict=True)]
    assert curves.risk.tolist() == pytest.approx(truth, abs=0.025)
    assert ((curves.low >= 0) & (curves.low <= curves.risk) & (curves.risk <= curves.high)).all()
    assert (curves.high - curves.low).max() < 0.08


def test_a_risk_on_each_scale_undoes_the_confounding(cohort):
    table, run = cohort
    before, after = (incidence(arm, 3, "heart") for arm in (0, 1))
    crude = [kaplan_meier(rows.years, rows.died == "heart", 3) for _, rows in table.groupby("t")]
    assert crude[1] - crude[0] > after - before + 0.1
    odds = after / (1 - after) * (1 - before) / before
    for scale, truth in {"difference": after - before, "ratio": after / before, "odds_ratio": odds}.items():
        effect = run.effect("t", "death", at=3, cause="heart", scale=scale)
        assert effect.interval[0] < truth < effect.interval[1] and effect.method == "doubly robust"
        assert effect.means == pytest.approx((before, after), abs=0.025)
        assert "risk of death from cause heart by 3" in effect.query and not effect.warnings


def test_the_restricted_mean_is_the_area_under_the_curve(cohort):
    truth = [3 - 3 * np.mean([incidence(arm, time) for time in np.arange(0.05, 3, 0.1)]) for arm in (0, 1)]
    effect = cohort[1].effect("t", "death", at=3, scale="rmst")
    assert effect.means == pytest.approx(truth, abs=0.05)
    assert effect.interval[0] < truth[1] - truth[0] < effect.interval[1]


def test_a_risk_among_the_treated_and_for_single_rows(cohort):
    table, run = cohort
    treated = table.x[table.t == 1].to_numpy()
    effect = run.effect("t", "death", at=2, cause="heart", given={"t": 1})
    assert effect.means == pytest.approx([incidence(arm, 2, "heart", treated) for arm in (0, 1)], abs=0.03)
    found = run.individual_effects("t", "death", pd.DataFrame({"x": [-1.0, 1.0]}), at=2, cause="heart")
    truth = [incidence(1, 2, "heart", x) - incidence(0, 2, "heart", x) for x in np.array([[-1.0], [1.0]])]
    assert found.estimate.tolist() == pytest.approx(truth, abs=0.04)


def test_samples_are_follow_up_as_a_site_records_it(cohort):
    table, run = cohort
    drawn = run.sample(20_000, seed=0)
    assert list(drawn) == ["x", "t", "years", "died"] and drawn.years.between(0, 6).all()
    shares = (each.died.value_counts(normalize=True).to_dict() for each in (drawn, table))
    assert next(shares) == pytest.approx(next(shares), abs=0.02)
    assert drawn.years.quantile([0.25, 0.5, 0.75]).tolist() == pytest.approx(
        table.years.quantile([0.25, 0.5, 0.75]).tolist(), rel=0.1
    )
    early = [
        (each.years <= 0.5) & (each.died == "heart") for each in (run.sample(20_000, {"t": t}, seed=0) for t in (0, 1))
    ]
    assert early[1].mean() / early[0].mean() == pytest.approx(
        incidence(1, 0.5, "heart") / incidence(0, 0.5, "heart"), rel=0.2
    )


def test_a_saved_run_gives_the_same_curves_and_samples(cohort, tmp_path):
    (run := cohort[1]).save(tmp_path)
    again = fedcm.load(tmp_path)
    assert again.types == run.types
    pd.testing.assert_frame_equal(again.survival("t", "death"), run.survival("t", "death"))
    pd.testing.assert_frame_equal(again.sample(50, seed=0), run.sample(50, seed=0))


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"at": 7}, "7 is beyond the follow-up"),
        ({}, "Say by when"),
        ({"at": -1}, "above 0"),
        ({"at": "soon"}, "above 0"),
        ({"at": 1, "cause": "stroke"}, 'no cause "stroke"'),
        ({"at": 1, "level": 1}, "not level="),
        ({"at": 1, "given": {"death": 1}}, "only be the outcome"),
        ({"outcome": "t", "treatment": "x", "values": (0, 1), "at": 1}, "are for a time to an event"),
    ],
)
def test_a_mistaken_question_says_why(cohort, question, message):
    with pytest.raises(fedcm.FedcmError, match=message):
        cohort[1].effect(**{"treatment": "t", "outcome": "death"} | question)


@pytest.fixture(scope="module")
def trial():
    """One randomised treatment, and outcomes that are recorded in four ways."""
    random, rows = np.random.default_rng(0), 3000
    t = random.integers(2, size=rows)
    time, seen = random.exponential(np.where(t, 8, 5)), random.integers(1, 13, rows)
    start = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(700, size=rows), "D")
    table = pd.DataFrame({"t": t, "month": np.minimum(time // 1, seen), "died": time // 1 <= seen, "came": start})
    table["left"] = (start + pd.to_timedelta(np.minimum(30 * time // 1, 30 * seen), "D")).strftime("%d %b %Y")
    table["relapsed"] = (30 * time // 1 <= 30 * seen) * 1
    entry = random.uniform(0, 4, 10 * rows) * (random.random(10 * rows) < 0.7)
    late = random.exponential(np.repeat([[4], [6]], 10 * rows, 1))
    kept = np.where(t, *(np.flatnonzero(each > entry)[:rows] for each in late[::-1]))
    table = table.assign(entered=entry[kept], age=np.minimum(late[t, kept], 10), ended=(late[t, kept] < 10) * 1)
    crossing = 3 * random.exponential(size=rows) ** (1 / np.where(t, 0.7, 1.6))
    table = table.assign(years=np.minimum(crossing, 6), failed=(crossing < 6) * 1)
    types = (
        "dataset.types={tied:{type:survival,time:month,event:died},crossing:{type:survival,time:years,event:failed},"
        "dated:{type:survival,start:came,end:left,event:relapsed},late:{type:survival,time:age,event:ended,entry:entered}}"
    )
    return table, fit(table, "tied <- t -> dated\nlate <- t -> crossing", types)


def test_ties_and_times_of_zero_give_kaplan_meier(trial):
    table, run = trial
    assert (table.died & (table.month == 0)).mean() > 0.1
    curves = run.survival("t", "tied", times=[1, 2, 5, 9])
    arms = dict([*table.groupby("t")])
    expected = [kaplan_meier(arms[t].month, arms[t].died, at) for t, at in zip(curves.value, curves.time, strict=True)]
    assert curves.risk.tolist() == pytest.approx(expected, abs=0.015)


def test_two_dates_give_kaplan_meier_and_cox_in_days(trial):
    table, run = trial
    days, event = (pd.to_datetime(table.left) - table.came).dt.days.to_numpy(), table.relapsed.to_numpy() == 1
    expected = [kaplan_meier(days[table.t == arm], event[table.t == arm], 180) for arm in (0, 1)]
    assert run.effect("t", "dated", at=180).means == pytest.approx(expected, abs=0.015)
    with warnings.catch_warnings(action="error"):
        effect = run.effect("t", "dated", scale="hazard_ratio")
    estimate, error = cox(days, event, table.t.to_numpy())
    assert np.log(effect.estimate) == pytest.approx(estimate, abs=0.04)
    assert np.diff(np.log(effect.interval))[0] == pytest.approx(2 * 1.96 * error, rel=0.2)


def test_delayed_entry_counts_a_row_only_once_it_has_entered(trial):
    table, run = trial
    effect = run.effect("t", "late", at=4)
    for mean, (_, rows) in zip(effect.means, table.groupby("t"), strict=True):
        assert mean == pytest.approx(kaplan_meier(rows.age, rows.ended == 1, 4, rows.entered), abs=0.02)
        assert mean > kaplan_meier(rows.age, rows.ended == 1, 4) + 0.08


def test_crossing_hazards_warn_that_one_ratio_misleads(trial):
    with pytest.warns(fedcm.FedcmWarning, match="The hazards cross"):
        trial[1].effect("t", "crossing", scale="hazard_ratio")
    for at in (1, 5):
        truth = [1 - np.exp(-((at / 3) ** shape)) for shape in (1.6, 0.7)]
        assert trial[1].effect("t", "crossing", at=at).means == pytest.approx(truth, abs=0.025)


SMALL = pd.DataFrame({"t": np.arange(60) % 2, "years": np.arange(60) / 10, "died": np.arange(60) % 3 // 2})
DATED = SMALL.assign(came="2020-03-01", left=["2020-02-01", *["2020-04-01"] * 59])


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (SMALL.assign(years=SMALL.years - 0.15), "time:years", '"years" is a negative time'),
        (DATED, "start:came,end:left", '"left" is before "came"'),
        (SMALL.assign(died=SMALL.index % 3), "time:years,causes:[1]", "a cause that isn't among 1"),
        (SMALL.assign(died=0), "time:years", "has no events"),
        (SMALL.assign(died=["dead", "alive"] * 30), "time:years", "Name the value that does with censored:"),
        (SMALL.assign(entered=3), "time:years,entry:entered", '"entered" is after the end'),
        (SMALL, "time:days", 'has a column "days"'),
        (SMALL, "start:years", "name the column of the event, and either"),
    ],
)
def test_faulty_follow_up_is_refused_before_training(table, options, message):
    with pytest.raises(fedcm.FedcmError, match=message):
        fedcm.fit(table, "t -> death", overrides=[TYPE.replace("time:years", options)])


def test_a_time_to_an_event_can_cause_nothing():
    with pytest.raises(fedcm.FedcmError, match="time to an event"):
        fedcm.fit(SMALL, "death -> t", overrides=[TYPE])


def test_an_external_control_arm_is_answered_with_its_assumption():
    random, site = np.random.default_rng(0), np.arange(4500) % 3
    x, t = random.normal(0.5 * (site == 0)), (site == 0) * 1
    table = pd.DataFrame(
        {"x": x, "t": t, **followed(random.exponential(6 + 3 * site), random.exponential(1 / rate(x, t)))}
    )
    run = fedcm.fit([rows for _, rows in table.groupby(site)], "x -> t -> death\nx -> death", overrides=[TYPE])
    with pytest.warns(fedcm.FedcmWarning, match='Each site fixes "t".*assumes that the sites differ in nothing else'):
        effect = run.effect("t", "death", at=3, given={"t": 1})
    assert effect.means == pytest.approx([-np.expm1(-3 * rate(x[t == 1], arm)).mean() for arm in (0, 1)], abs=0.03)


def test_plans_and_rules_over_two_visits():
    """The first dose lowers the second reading, which leads to the second dose."""
    random = np.random.default_rng(0)

    def course(size, first=None, second=None):
        l0 = random.normal(size=size)
        a0 = random.binomial(1, expit(0.7 * l0)) if first is None else first
        l1 = 0.6 * l0 - 0.8 * a0 + 0.8 * random.normal(size=size)
        a1 = random.binomial(1, expit(l1 + 0.3)) if second is None else second(l1)
        return {"l0": l0, "a0": a0, "l1": l1, "a1": a1}, 0.25 * np.exp(0.6 * l1 - 0.5 * a1 + 0.1 * a0)

    columns, rates = course(ROWS)
    table = pd.DataFrame(columns | followed(random.exponential(8, ROWS), random.exponential(1 / rates)))
    run = fit(
        table, "l0 -> a0 -> l1 -> a1 -> death\nl0 -> l1 -> death\na0 -> death", TYPE, "dataset.measured_at={a1:0}"
    )
    rule = {"if": {"l1": {"min": 0}}, "then": 1, "else": 0}
    curves = run.survival(["a0", "a1"], "death", times=[3], values=[(0, 0), (1, 1), (0, rule)])
    plans = (0, lambda l1: 0), (1, lambda l1: 1), (0, lambda l1: l1 >= 0)
    truth = [-np.expm1(-3 * course(200_000, *plan)[1]).mean() for plan in plans]
    assert curves.risk.tolist() == pytest.approx(truth, abs=0.025)
    effect = run.effect(["a0", "a1"], "death", [(0, 0), (0, rule)], at=3)
    assert effect.interval[0] < truth[2] - truth[0] < effect.interval[1]
    assert "a1 = 1 if l1 at least 0, or else 0" in effect.query
    with pytest.raises(fedcm.FedcmError, match='can\'t read "l1"'):
        run.effect(["a0", "a1"], "death", [(0, 0), (rule, 0)], at=3)


def hidden_confounder(rows):
    """T acts through M alone, and a hidden U raises both the treatment and the hazard."""
    random = np.random.default_rng(0)
    u = random.integers(2, size=rows)
    t = random.binomial(1, 0.2 + 0.6 * u)
    m = random.binomial(1, 0.2 + 0.6 * t)
    times = followed(random.exponential(12, rows), random.exponential(5 * np.exp(m - 1.2 * u)))
    risks = -np.expm1(-3 / (5 * np.exp(np.array([[0], [1]]) - 1.2 * np.array([0, 1])))).mean(1)
    return pd.DataFrame({"t": t, "m": m, **times}), np.array([[0.8, 0.2], [0.2, 0.8]]) @ risks


def test_the_front_door_passes_a_hidden_confounder():
    table, truth = hidden_confounder(ROWS)
    run = fit(table, "t -> m -> death\nt <-> death", TYPE)
    effect = run.effect("t", "death", at=3)
    assert effect.means == pytest.approx(truth, abs=0.025) and not run.warnings
    for arm in (0, 1):
        drawn = run.sample(40_000, do={"t": arm}, seed=0)
        risk = kaplan_meier(drawn.years.to_numpy(), drawn.died.to_numpy() == 1, 3)
        assert risk == pytest.approx(truth[arm], abs=0.03) and risk == pytest.approx(effect.means[arm], abs=0.015)


def test_a_hidden_confounder_alone_gives_manskis_bounds():
    table, truth = hidden_confounder(3000)
    run = fedcm.fit(table, "t -> death\nt <-> death", overrides=[TYPE, "intervals.replicas=2"])
    before, after = (
        kaplan_meier(rows.years, rows.died == 1, 3) * len(rows) / len(table) for _, rows in table.groupby("t")
    )
    effect = run.effect("t", "death", at=3)
    assert effect.estimate is None and effect.bounds[0] < truth[1] - truth[0] < effect.bounds[1]
    # The confounder may act on censoring too. At the worst, all or none of those lost by then had the event.
    died, lost = ((table.years <= 3) & (table.died == each) for each in (1, 0))
    seen, share = (died * (2 * table.t - 1)).mean(), table.t.mean()
    worst = (seen - (lost & (table.t == 0)).mean() - share, seen + (lost & (table.t == 1)).mean() + 1 - share)
    assert worst[0] - 0.03 < effect.bounds[0] < after - before - share + 0.01
    assert after - before + 1 - share - 0.01 < effect.bounds[1] < worst[1] + 0.03
    with pytest.raises(fedcm.FedcmError, match="not identifiable"):
        run.survival("t", "death")

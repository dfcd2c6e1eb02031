"""The reviewer's sections, beside what pandas and closed forms say about the pooled rows."""

import re
from dataclasses import replace
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedcm_lightning as fedcm
from fedcm_lightning.report.forest import Line, forest
from fedcm_lightning.report.review import Review
from fedcm_lightning.report.typesetting import is_formula, typeset

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "X = W, G, N\nX -> T -> Y\nX -> Y\nX -> D\nT -> D\nX -> B\nT -> B"
SURVIVAL = "dataset.types={D:{type:survival,time:days,event:died}}"


def table(rows, seed):
    """The effect on Y is 1 where G is "a", and 3 where it is "b". N causes nothing."""
    random = np.random.default_rng(seed)
    w, g = random.normal(size=rows), random.integers(2, size=rows)
    chance = expit(w + 0.4 * g)
    t = (random.random(rows) < chance) * 1
    death, seen = random.exponential(100 * np.exp(0.7 * t - 0.5 * w)), random.uniform(20, 300, rows)
    columns = {"W": 50 + 10 * w, "G": np.array(["a", "b"])[g], "N": random.normal(size=rows), "T": t, "chance": chance}
    return pd.DataFrame(columns).assign(
        Y=t * (1 + 2 * g) + w + random.normal(size=rows),
        B=(random.random(rows) < expit(t + w - 2)) * 1,
        days=np.ceil(np.minimum(death, seen)),
        died=(death < seen) * 1,
    )


TABLES = {"north": table(2000, 0), "south": table(1000, 1)}
POOLED = pd.concat(TABLES.values(), ignore_index=True)


@pytest.fixture(scope="module")
def run():
    fewer = ["federation.tuning_rounds=4", "federation.rounds=20", "objective=likelihood", "trainer.progress_bar=false"]
    return fedcm.fit(TABLES, GRAPH, overrides=[SURVIVAL, *fewer])


@pytest.fixture(scope="module")
def unsuppressed(run):
    """The same models, with no count rounded."""
    settings = run._trained.settings
    settings = settings.model_copy(update={"privacy": settings.privacy.model_copy(update={"smallest_count": 1})})
    return fedcm.Run(replace(run._trained, settings=settings), run._config, run.warnings)


@pytest.fixture(scope="module")
def review(run):
    return Review.of(run, run.effect("T", "Y"))


def test_the_cohort_counts_each_arm_at_each_site(run):
    cohort = Review.of(run, run.effect("T", "B", given={"G": "b"})).cohort
    for site, rows in TABLES.items():
        by_arm = rows[rows.G == "b"].groupby("T").B
        assert cohort.sites[site] == {"rows": by_arm.size().tolist(), "events": by_arm.sum().tolist()}
    one = Review.of(run, run.effect("T", "B", site="south")).cohort
    assert one.total["rows"] == TABLES["south"].groupby("T").size().tolist()


@pytest.mark.parametrize("given", [None, {"T": 1}], ids=["everyone", "the treated"])
def test_balance_is_that_of_the_pooled_rows_and_weights_restore_it(run, given):
    compared = Review.of(run, run.effect("T", "Y", given=given)).compared
    balance, by_arm = compared.balance.set_index("covariate"), POOLED.assign(G=POOLED.G == "b").groupby("T")
    for label, name in (("W", "W"), ("G = b", "G")):
        means, spread = by_arm[name].mean(), by_arm[name].var(ddof=0).mean() ** 0.5
        assert balance.loc[label, ["first", "second"]].tolist() == pytest.approx(means.tolist(), rel=1e-4)
        assert balance.before[label] == pytest.approx(means.diff()[1] / spread, rel=1e-3)
    assert balance.before["W"] > 0.8 and balance.after.abs().max() < 0.1
    assert (compared.effective_rows[1] == pytest.approx(POOLED["T"].sum())) == bool(given)


def test_overlap_is_the_histogram_of_the_propensity(unsuppressed):
    review = Review.of(unsuppressed, unsuppressed.effect("T", "Y"))
    for counts, (_, rows) in zip(review.compared.overlap.numpy(), POOLED.groupby("T"), strict=True):
        true = np.histogram(rows.chance, len(counts), (0, 1))[0]
        assert counts.sum() == len(rows) and np.abs((counts - true).cumsum()).max() < 0.06 * len(rows)


def test_subgroups_match_augmented_weighting_with_the_true_models(review):
    t, chance, effect = POOLED["T"], POOLED.chance, 1 + 2 * (POOLED.G == "b")
    scores = effect + (t / chance - (1 - t) / (1 - chance)) * (POOLED.Y - t * effect - (POOLED.W - 50) / 10)
    found = review.subgroups.set_index("group")
    for level, own in scores.groupby(POOLED.G):
        line = found.loc[f"G = {level}"]
        assert line.rows == len(own) and line.estimate == pytest.approx(own.mean(), abs=own.sem())
        assert line.high - line.estimate == pytest.approx(1.96 * own.sem(), rel=0.2)
    assert found.covariate.iloc[0] == "G" and found.p_value[found.covariate != "G"].min() > 0.01


def test_sensitivity_matches_its_closed_form_and_least_squares(review):
    def left(name, *inputs):
        rows = POOLED.assign(G=POOLED.G == "b", one=1)
        return np.linalg.lstsq(rows[["one", *inputs]].to_numpy(float), rows[name], rcond=None)[1][0]

    found = review.sensitivity
    ratio = 2 / np.mean(1 / POOLED.chance + 1 / (1 - POOLED.chance)) ** 0.5  # the noise has a variance of 1
    assert found.robustness == pytest.approx((np.sqrt(ratio**4 + 4 * ratio**2) - ratio**2) / 2, abs=0.03)
    assert found.strongest == "W"
    assert found.treatment_share == pytest.approx(1 - left("T", *"WGN") / left("T", *"GN"), abs=0.005)
    assert found.outcome_share == pytest.approx(1 - left("Y", *"TWGN") / left("Y", *"TGN"), abs=0.005)


def test_a_mediator_in_the_graph_leaves_the_sensitivity_as_it_is(review, quick):
    """M is most of Y, whose own noise is then small."""
    tables = {site: rows.assign(M=rows.Y + 0.3 * rows.N) for site, rows in TABLES.items()}
    longer = [*quick, "federation.rounds=20", "objective=likelihood"]
    effect = fedcm.fit(tables, "X = W, G\nX -> T -> M -> Y\nX -> M\nX -> Y\nT -> Y", overrides=longer).effect("T", "Y")
    assert effect.sensitivity.robustness == pytest.approx(review.sensitivity.robustness, abs=0.05)


def test_curves_follow_the_true_risks_with_the_rows_at_risk(run, unsuppressed, tmp_path):
    effect = run.effect("T", "D", scale="hazard_ratio")
    curves, w = Review.of(run, effect).curves, (POOLED.W.to_numpy() - 50) / 10
    exact = Review.of(unsuppressed, unsuppressed.effect("T", "D", scale="hazard_ratio")).curves.at_risk
    for arm, rows in POOLED.groupby("T"):
        true = 1 - np.exp(-np.outer(curves.times, np.exp(0.5 * w - 0.7 * arm) / 100)).mean(1)
        assert curves.risks[arm, :, 0] == pytest.approx(true, abs=0.04)
        assert exact[f"T = {arm}"] == [(rows.days > time).sum() for time in curves.ticks]
        assert curves.at_risk[f"T = {arm}"] == [5 * round(each / 5) for each in exact[f"T = {arm}"]]
    fedcm.write_report(run, tmp_path / "page.html", [effect])
    sections = re.findall(r'<section id="(\w+)"', page := (tmp_path / "page.html").read_text(encoding="utf-8"))
    assert (
        " ".join(sections[1:11])
        == "effect survival cohort diagnostics balance overlap subgroups sensitivity assumptions methods"
    )
    assert all(each in unescape(page) for each in (effect.reading, *effect.assumptions))
    assert f"<td>{effect.evidence['south'].estimate:.4g}</td>" in page


def test_an_effect_of_another_run_gets_no_tables_from_this_one(run, quick):
    other = fedcm.fit(TABLES["south"], "W -> T -> Y\nW -> Y", overrides=[*quick, "objective=likelihood"])
    review = Review.of(run, other.effect("T", "Y"))
    assert "another run" in review.gap and review.cohort is None


def test_a_ratio_has_a_logarithmic_axis_that_an_endless_interval_cannot_stretch():
    ratios = [fedcm.Effect("", 2.0, ends, True, scale="ratio") for ends in ((1.5, 2.7), (0.0, 1e300))]
    axes = forest([Line("all", ratios[0]), Line("tiny", ratios[1], ratios[0])], "ratio", ratio=True).axes[0]
    low, high = axes.get_xlim()
    assert axes.get_xscale() == "log" and 0.1 < low < 1 and 2.7 < high < 30
    assert axes.lines[0].get_xdata()[0] == 1


@pytest.mark.parametrize(
    ("graph", "names", "read", "fractions"),
    [
        ("Z -> X -> Y; Z <-> Y", "ZY", "P(Y|do(Z))=∑X[P(X|Z)∑Z\N{PRIME}[P(Z\N{PRIME})P(Y|Z\N{PRIME},X)]]", 0),
        ("W -> Z -> X -> Y; W <-> X; W <-> Y", "XY", None, 1),
        ('"<b>P(, |" -> "sum_{ ] where"', ("<b>P(, |", "sum_{ ] where"), None, 0),
    ],
)
def test_a_formula_is_typeset_and_its_names_stay_text(graph, names, read, fractions):
    verdict = str(fedcm.identify(graph, *names))
    tree = ElementTree.fromstring(typeset(verdict))
    assert is_formula(verdict) and {*names} <= {each.text for each in tree.iter("mi")}
    assert len([*tree.iter("mfrac")]) == fractions and tree.find(".//b") is None
    assert read in (None, "".join(tree.itertext()))
    assert not is_formula(str(fedcm.identify("Z -> Y; Z <-> Y", "Z", "Y")))


@pytest.mark.parametrize(("until", "deaths"), [("", [60, 60]), (",until:150", [55, 55])])
def test_the_cohort_counts_the_last_deaths_of_a_thin_tail(until, deaths, tmp_path, quick):
    days = np.r_[np.arange(1, 121), 40 * np.arange(5, 15), 0.5 + np.arange(50)][10:]
    rows = pd.DataFrame({"T": np.arange(170) % 2, "days": days, "died": (np.arange(170) < 120) * 1})
    types = f"dataset.types={{D:{{type:survival,time:days,event:died{until}}}}}"
    fedcm.fit(rows, "T -> D", overrides=[types, *quick, "objective=likelihood"]).save(tmp_path)
    run = fedcm.load(tmp_path)
    assert Review.of(run, run.effect("T", "D", at=50)).cohort.total["events"] == deaths

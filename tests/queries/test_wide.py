"""Vectors and codes as confounders and mediators, on studies whose effect is 1."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedcm_lightning as fedcm
from fedcm_lightning.federation.dictionaries import turned
from fedcm_lightning.tables.files import as_frame
from fedcm_lightning.tables.types.scores import AXES, FOLDS, Dictionary, Score, as_array, as_text
from tests.queries.wide_studies import GRAPH, QUICK, assert_right, confounded, diagnoses, embedded, fit

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")


@pytest.fixture(scope="module")
def vectors():
    random = np.random.default_rng(0)
    factors = random.normal(size=(1500, 6))
    table = confounded([*embedded(random, factors, 128)], factors[:, :3].sum(1))
    return table, fit(table, "vector")


def test_a_vector_confounds_and_its_run_answers_again_from_its_folder(vectors, tmp_path):
    table, run = vectors
    assert_right(effect := run.effect("t", "y"))
    assert not effect.warnings and not run.warnings and run.types["x"] == "vector (128 numbers)"
    run.save(tmp_path / "run")
    again = fedcm.load(tmp_path / "run")
    assert again.effect("t", "y").interval == pytest.approx(effect.interval)
    assert again.individual_effects("t", "y", table[:50]).estimate.mean() == pytest.approx(1, abs=0.2)
    assert again.effect("t", "y", population=table[["x"]][:500]).estimate == pytest.approx(1, abs=0.2)
    drawn, real = again.sample(4000, seed=0), np.stack(table.x)
    for own, other in (
        (np.stack(drawn.x).T @ (drawn.y - drawn.y.mean()), real.T @ (table.y - table.y.mean())),
        (np.cov(np.stack(drawn.x).T), np.cov(real.T)),
    ):
        assert np.corrcoef(own.ravel(), other.ravel())[0, 1] > 0.95
    fedcm.write_report(run, tmp_path / "report.html", [effect])
    for question in ({"treatment": "x"}, {"treatment": "t", "given": {"x": 1}}):
        with pytest.raises(fedcm.FedcmError, match="can confound or mediate"):
            run.effect(outcome="y", **question)


def test_a_vector_is_read_alike_however_it_is_saved(vectors, tmp_path):
    table = vectors[0][:20]
    numbers = pd.DataFrame([*table.x]).add_prefix("e")
    table.assign(x=[str(each.tolist()) for each in table.x]).to_csv(tmp_path / "lists.csv")
    numbers.iloc[:, ::-1].assign(event=1).to_csv(tmp_path / "columns.csv", sep=";", decimal=",", index=False)
    table.to_parquet(tmp_path / "arrays.parquet")
    types, expected = (
        {"x": {"type": "vector", "columns": "e*"}},
        [each.astype(np.float32).tobytes() for each in table.x],
    )
    for name in ("lists.csv", "columns.csv", "arrays.parquet"):
        assert as_frame(tmp_path / name, ["x", "event"], types=types).x.tolist() == expected


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (np.ones(3), "row 7 has 3 numbers"),
        ("[1, 2, ...]", "cut short"),
        (np.r_[np.nan, np.ones(127)], "missing or infinite"),
        (np.ones((2, 64)), "shape"),
    ],
)
def test_a_faulty_vector_is_refused_with_its_row(vectors, cell, message):
    table = vectors[0].copy()
    table.at[7, "x"] = cell
    with pytest.raises(fedcm.FedcmError, match=message):
        fedcm.fit([table[:900], table[900:]], GRAPH, overrides=["dataset.types={x:vector}"])


def test_sites_with_vectors_of_different_lengths_are_refused(vectors):
    table = vectors[0]
    with pytest.raises(fedcm.FedcmError, match='128 at "a" but 64 at "b"'):
        fedcm.fit(
            {"a": table[:900], "b": table[900:].assign(x=[each[:64] for each in table.x[900:]])},
            GRAPH,
            overrides=["dataset.types={x:vector}"],
        )


def test_a_vector_changes_what_the_treatment_and_another_cause_do():
    random = np.random.default_rng(0)
    factors, group = random.normal(size=(4000, 6)), random.integers(2, size=4000)
    t, gain = random.binomial(1, expit(ill := factors[:, 0] * (2 * group - 1))), 1 + factors[:, 1]
    cells, outcome = [*embedded(random, factors, 64)], t * gain + ill + random.normal(size=4000)
    table = pd.DataFrame({"x": cells, "g": group, "t": t, "y": outcome})
    run, suited = fit(table, "vector", GRAPH + "\ng -> t\ng -> y"), gain > 1.5
    assert_right(run.effect("t", "y"))
    low, high = run.effect("t", "y", population=table[suited][["x", "g"]]).interval
    assert low < gain[suited].mean() < high < low + 0.4
    with pytest.warns(fedcm.FedcmWarning, match="only as far as its scores"):
        assert np.corrcoef(run.individual_effects("t", "y", table[["x", "g"]]).estimate, gain)[0, 1] > 0.9


def test_gathered_columns_are_matched_by_name():
    table = confounded(0, np.arange(200.0)).drop(columns="x")
    table[["e_alb", "e_crp", "e_k"]] = np.random.default_rng(0).normal(size=(200, 3))
    renamed, types = table.rename(columns={"e_alb": "e_serum"}), "dataset.types={x:{type:vector,columns:'e_*'}}"
    with pytest.raises(fedcm.FedcmError, match='"e_alb" at "a"; "e_serum" at "b"'):
        fedcm.fit({"a": table[:100], "b": renamed[100:]}, GRAPH, overrides=[types])
    run = fedcm.fit(table, GRAPH, overrides=[*QUICK, types, "federation.rounds=1"])
    assert '"e_alb", "e_crp", "e_k"' in run.types["x"]
    with pytest.raises(fedcm.FedcmError, match='lacks "e_alb"'):
        run.effect("t", "y", population=renamed)


def test_a_vector_is_the_mediator_of_a_front_door():
    random = np.random.default_rng(0)
    hidden, factors = random.binomial(1, 0.5, 2000), random.normal(size=(2000, 6))
    factors[:, 0] += (t := random.binomial(1, 0.2 + 0.6 * hidden))
    table = pd.DataFrame(
        {"x": [*embedded(random, factors, 96)], "t": t, "y": factors[:, 0] + 2 * hidden + random.normal(size=2000)}
    )
    assert_right((run := fit(table, "vector", "t -> x -> y\nt <-> y", "latents.steps=1")).effect("t", "y"))
    moved = np.diff([np.stack(run.sample(4000, {"t": each}, seed=each).x).mean(0) for each in (0, 1)], axis=0)[0]
    assert np.corrcoef(moved, np.stack(table.x).T @ (t - t.mean()))[0, 1] > 0.95


def test_the_parts_of_a_mediation_allow_for_what_the_scores_miss():
    random = np.random.default_rng(0)
    t, vectors = random.binomial(1, 0.5, 2000), random.normal(size=(2000, 200))
    vectors += t[:, None] * 200**-0.5
    table = pd.DataFrame({"x": [*vectors], "t": t, "y": t + vectors.sum(1) * 200**-0.5 + random.normal(size=2000)})
    parts = fit(table, "vector", "t -> x -> y\nt -> y").mediation("t", "y", via="x")
    for each in (parts.direct, parts.indirect):
        assert each.interval[0] < 1 < each.interval[1] < each.interval[0] + 0.5


def test_codes_confound_in_any_spelling_beside_gaps_and_a_holdout():
    table = diagnoses(2000)
    table["x"] = [each.lower().split(";") if at % 2 else each or None for at, each in enumerate(table.x)]
    table.loc[::100, "x"] = "unknown"
    assert_right(fit(table, "codes", GRAPH, "dataset.missing=[unknown]", "holdout=0.1").effect("t", "y"))


def test_rare_codes_confound_through_their_chapter():
    random = np.random.default_rng(0)
    ill = random.integers(3, size=1500)
    cells = [[f"{chapter}{random.integers(3000)}" for chapter in "C" * each + "Z" * (2 - each)] for each in ill]
    assert_right(fit(confounded(cells, ill), "codes").effect("t", "y"))


@pytest.mark.parametrize("age", [0, -2])
def test_the_interval_allows_for_codes_that_are_too_rare_or_too_weak_to_learn(age):
    random = np.random.default_rng(0)
    chances, risks = 1 / np.arange(5, 2005), random.normal(size=2000)
    sets = [np.unique(random.choice(2000, 8, p=chances / chances.sum())) for _ in range(3000)]
    table = confounded([[f"D{code}" for code in each] for each in sets], np.array([risks[each].sum() for each in sets]))
    if age:  # it pulls the other way, so adjusting hardly moves the crude answer
        table["age"] = table.t + random.normal(size=3000)
        table["y"] += age * table.age
    effect = fit(table, "codes", GRAPH + "\nage -> t\nage -> y" * bool(age)).effect("t", "y")
    assert 0.7 < effect.interval[0] < 1 < effect.estimate - 0.15
    assert any("codes that few people have" in each for each in effect.warnings)


def test_a_weak_vector_is_not_blamed_for_what_a_strong_covariate_moves():
    random = np.random.default_rng(0)
    vectors, age = random.normal(size=(2000, 100)), random.normal(size=2000)
    t = random.binomial(1, expit(age + (ill := vectors.sum(1) / 25)))
    table = pd.DataFrame({"x": [*vectors], "age": age, "t": t, "y": t + ill + 3 * age + random.normal(size=2000)})
    assert_right(fit(table, "vector", f"{GRAPH}\nage -> t\nage -> y").effect("t", "y"))


def test_a_few_numbers_are_found_among_many_that_are_correlated():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(2000, 5)) @ random.normal(size=(5, 400)) / 2 + random.normal(size=(2000, 400))
    assert_right(fit(confounded([*vectors], vectors[:, :8].sum(1)), "vector").effect("t", "y"), 0.23)


def test_a_site_at_which_nobody_has_a_code_lacks_them():
    table = diagnoses(300)
    data = fedcm.SitesDataModule(
        {"a": table[:200], "b": table[200:].assign(x=None)}, GRAPH, overrides=["dataset.types={x:codes}"]
    )
    assert any('"x" is absent or empty at "b"' in each for each in data.prepared.study.notes)


def test_two_findings_that_confound_only_together_are_found():
    random = np.random.default_rng(0)
    factors = random.normal(size=(3000, 12))
    table = confounded([*embedded(random, factors, 96)], (factors[:, :2] > 0).all(1))
    assert_right(fit(table, "vector").effect("t", "y"), 0.6)


def test_axes_are_turned_to_the_direction_in_which_a_score_bends():
    random = np.random.default_rng(0)
    main, bends = random.normal(size=(4000, AXES)), np.linalg.qr(random.normal(size=(AXES, 1)))[0][:, 0]
    dictionary = Dictionary(AXES, axes=as_text(np.eye(AXES)), strengths=[1.0] * AXES)
    curves = np.linalg.lstsq(dictionary.curves(main), np.square(main @ bends), rcond=None)[0]
    score = Score("s", weights=as_text(np.tile(np.r_[np.zeros(AXES), curves][:, None], FOLDS)))
    found = turned(dictionary, [score])
    axes = as_array(found.axes, AXES, AXES)
    assert abs(axes[:, 0] @ bends) == pytest.approx(AXES**0.5, rel=0.02)
    assert (main @ axes).std(0) == pytest.approx(found.strengths, rel=0.05)

"""Vectors, codes, texts and encoded pictures as confounders and mediators, on studies whose effect is 1."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import fedcm_lightning as fedcm
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.dictionaries import turned
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.wide_sums import Neighbours
from fedcm_lightning.gate.statistic import NOISE, Blurred
from fedcm_lightning.tables.files import as_frame
from fedcm_lightning.tables.types.scores import AXES, FOLDS, Dictionary, Score, as_array, as_text
from tests.deployment.conftest import Consortium

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH, QUICK = "x -> t -> y\nx -> y", ["objective=likelihood", "trainer.progress_bar=false"]
UNDRAWN = "images.generator.rounds=0"


def confounded(cells, ill, seed=0):
    random, ill = np.random.default_rng([seed, 1]), (ill - ill.mean()) / ill.std()
    t = random.binomial(1, expit(ill))
    return pd.DataFrame({"x": cells, "t": t, "y": t + 1.5 * ill + random.normal(size=len(t))})


def embedded(random, factors, width):
    return np.tanh(factors @ random.normal(size=(factors.shape[1], width)) / 2) + 0.2 * random.normal(
        size=(len(factors), width)
    )


def fit(table, kind, graph=GRAPH, *more):
    return fedcm.fit(table, graph, overrides=[*QUICK, "dataset.sites=3", f"dataset.types={{x:{kind}}}", *more])


def assert_right(effect, width=0.35):
    assert effect.interval[0] < 1 < effect.interval[1] < effect.interval[0] + width and effect.crude.estimate > 1.6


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


def dictionary_of(cells):
    table = confounded([*cells], np.arange(len(cells)) % 7.0)
    data = fedcm.SitesDataModule({"a": table[::2], "b": table[1::2]}, GRAPH, overrides=["dataset.types={x:vector}"])
    found = Dictionary(**data.prepared.sites.agreement.schema["x for y"].dictionary)
    return as_array(found.moments, 2, found.width), as_array(found.loadings, found.width, AXES)


def test_no_moment_and_no_axis_is_one_persons():
    random = np.random.default_rng(0)
    cells = random.normal(size=(900, 6)) @ random.normal(size=(6, 200)) + 0.1 * random.normal(size=(900, 200))
    cells[:12], cells[:, -2:] = 2 * random.normal(size=(12, 200)), 0
    cells[20, -1], cells[20:26, -2], cells[30, 0] = 173.25, 1, 1e6  # one person's; three at each site; and an outlier
    (means, spreads), loadings = dictionary_of(cells)
    odd = (cells[:12] - means) / spreads
    within = np.square(odd @ loadings @ np.linalg.pinv(loadings)).sum(1) / np.square(odd).sum(1)
    assert means[-1] == 0 and np.linalg.matrix_rank(loadings) >= 6 and within.max() < 0.3
    assert means[-2] == pytest.approx(6 / 900) and abs(means[0]) < 1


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


def diagnoses(rows):
    random = np.random.default_rng(0)
    sets = [{*random.zipf(1.3, random.poisson(6)) % 3000} for _ in range(rows)]
    cells = [";".join(f"D{code}" for code in each) for each in sets]
    return confounded(cells, np.array([len(each & {2, 3, 5, 8, 13}) for each in sets], float))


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


def test_rare_codes_are_counted_by_pairs_of_different_people(monkeypatch):
    table, asked, total = diagnoses(300).assign(person=np.arange(300) // 2), [], Batched.total
    table["x"] = table.x[table.person].to_numpy()
    monkeypatch.setattr(Batched, "total", lambda self, each: asked.append((self, each)) or total(self, each))
    fit(table, "codes", GRAPH, "federation.rounds=1", "dataset.cluster=person")
    sites, statistic = next((own.local, each) for own, each in asked if each.name == "rare_codes")
    named, pairs = {"", *statistic.dictionary.codes.split(";")}, 0
    for site in sites.names:
        own, people = statistic.cells(sites, site)
        rows = [(person, {*cell.split(";")} - named) for person, cell in zip(people.numbers, own.x, strict=True)]
        pairs += sum(len(codes & others) for one, codes in rows for other, others in rows if one != other)
    assert pairs and statistic(sites)["pairs"].value.tolist() == [pairs, pairs]


def test_a_site_at_which_nobody_has_a_code_lacks_them():
    table = diagnoses(300)
    data = fedcm.SitesDataModule(
        {"a": table[:200], "b": table[200:].assign(x=None)}, GRAPH, overrides=["dataset.types={x:codes}"]
    )
    assert any('"x" is absent or empty at "b"' in each for each in data.prepared.study.notes)


def test_across_machines_no_rare_code_leaves_and_no_column_is_gathered_past_the_policy(tmp_path):
    table = diagnoses(1200).assign(e1=np.arange(1200) % 7, e2=np.arange(1200) % 5, esecret="Ann")
    table.loc[:2, "x"] += ";RAREMARK"
    columns = ["x", "t", "y", "v", "e1", "e2"]
    sites = Consortium(
        tmp_path, {"north": table[:600], "south": table[600:]}, secure=True, answers=True, columns=columns
    )
    transcript = sites.record()
    sites.launch(
        f"{GRAPH}\nv -> y",
        "dataset.types={x:codes,v:{type:vector,columns:'e*'}}",
        "federation.rounds=10",
        "federation.tuning_rounds=0",
    )
    assert_right(sites.finished().effect("t", "y"), 0.45)
    sent = b"".join(message.to_bytes() for own in transcript.values() for pair in own for message in pair)
    assert b"D13" in sent and b"RAREMARK" not in sent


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


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def test_notes_confound_through_a_pretrained_encoder(transformers):
    try:
        transformers.AutoConfig.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError as error:
        pytest.skip(f"the default encoder can't be downloaded: {error}")
    random, states = np.random.default_rng(0), ["feels well", "has a mild cough", "is short of breath", "is in shock"]
    state, day = random.integers(4, size=1500), random.integers(1, 20, 1500)
    notes = [f"Day {a}: the patient {states[b]}." for a, b in zip(day, state, strict=True)]
    assert_right((run := fit(confounded(notes, state**2.0), "text")).effect("t", "y"))
    with pytest.warns(fedcm.FedcmWarning, match='Samples leave out "x": no text'):
        assert list(run.sample(5)) == ["t", "y"]


@pytest.fixture(scope="module")
def resnet(transformers, tmp_path_factory):
    torch.manual_seed(0)
    stated = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    transformers.ResNetModel(stated).save_pretrained(folder := tmp_path_factory.mktemp("resnet"))
    (folder / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 16}}')
    return folder


def shaded(rows):
    random = np.random.default_rng(0)
    shade = random.uniform(40, 200, rows)
    return confounded([np.uint8(random.normal(each, 10, (16, 16)).clip(0, 255)) for each in shade], shade)


def test_pictures_confound_through_a_frozen_model_that_reads_them_once(resnet, monkeypatch):
    table, kind = shaded(1200), f"{{type:image,encoder:'{resnet}'}}"
    assert_right(effect := (run := fit(table, kind, GRAPH, UNDRAWN)).effect("t", "y"))
    assert not any(each["stage"].startswith("image") for each in run._history)
    with monkeypatch.context() as patch:
        patch.delattr("fedcm_lightning.tables.pretrained.pooled")
        assert fit(table, kind, GRAPH, UNDRAWN).effect("t", "y") == effect
    for encoder, message in ((resnet / "absent", "can't be loaded"), (resnet, "reads no text")):
        with pytest.raises(fedcm.FedcmError, match=message):
            fit(table.assign(x="a note"), f"{{type:text,encoder:'{encoder}'}}")


def test_pictures_with_an_encoder_are_still_drawn(resnet):
    brief = [f"images.{each}.rounds=1" for each in ("encoder", "generator", "styles")]
    run = fit(shaded(1200), f"{{type:image,encoder:'{resnet}'}}", GRAPH, *brief)
    assert_right(run.effect("t", "y"))
    assert run.sample(3).x[0].shape == (16, 16) and run.types["x"] == "image (grey)"


def test_only_a_head_or_adapters_travel_and_the_run_reopens(transformers, resnet, tmp_path):
    stated = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, image_size=16, patch_size=8
    )
    transformers.ViTModel(stated).save_pretrained(tmp_path / "vit")
    (tmp_path / "vit" / "preprocessor_config.json").write_text('{"size": 16}')
    table, sent = shaded(300), {}
    for model, rank in ((resnet, 0), (tmp_path / "vit", 0), (tmp_path / "vit", 2)):
        network = [f"images.encoder.network.model='{model}'", f"images.encoder.network.rank={rank}"]
        run = fit(table, "image", "x -> y", "images=pretrained", "images.encoder.rounds=2", "images.kinds=3", *network)
        sent[model.name, rank] = run._history[0]["bytes_sent"]
        run.save(tmp_path / "run", overwrite=True)
        kinds = (
            each._trained.images.models["x"].scores(torch.ones(3, 1, 1, 16, 16))
            for each in (run, fedcm.load(tmp_path / "run"))
        )
        assert torch.equal(*kinds)
    # A weight travels with its two moments and its best value so far, in four bytes each.
    assert (
        sent["vit", 0] - sent[resnet.name, 0] == 16 * (32 - 16) and sent["vit", 2] - sent["vit", 0] == 16 * 6 * 2 * 64
    )


def test_pictures_of_many_kinds_confound_by_default_and_a_holdout_scores_them(tmp_path):
    random = np.random.default_rng(0)
    patterns, kind = random.uniform(30, 220, (30, 8, 8)), random.integers(30, size=1500)
    pictures = [np.uint8(random.normal(patterns[each], 10).clip(0, 255)) for each in kind]
    table = confounded(pictures, random.normal(size=30)[kind])
    run = fit(table, "image", GRAPH, UNDRAWN, "images.encoder.rounds=3", "holdout=0.1", f"output_dir={tmp_path}")
    assert_right(fedcm.load(tmp_path).effect("t", "y"))
    assert {each["stage"] for each in run._history}.isdisjoint({"image_1_generator", "image_1_styles"})
    assert list(run.sample(5)) == ["t", "y"]
    # The entropies of a unit normal and of the treatment, which only a model that reads the pictures comes near
    assert pd.read_csv(tmp_path / "metrics.csv")["holdout/loss"].max() == pytest.approx(1.42 + 0.6, abs=0.2)


def test_no_exact_sum_of_a_wide_column_depends_on_the_outcome(monkeypatch):
    table, asked, total = diagnoses(600), [], Batched.total
    monkeypatch.setattr(Batched, "total", lambda self, each: asked.append((self, each)) or total(self, each))
    fit(table, "codes", GRAPH, "federation.rounds=1")
    wide = {each.name: (own.local, each) for own, each in asked if isinstance(each, Neighbours)}
    assert len(wide) == 5
    for sites, statistic in wide.values():
        if hasattr(statistic, "weights"):  # as a changed coordinator could choose them
            size = (Dictionary(codes=statistic.dictionary.codes).size + 2) * 2 * statistic.learners * FOLDS
            statistic = statistic.model_copy(update=dict.fromkeys(("weights", "directions"), as_text(np.ones(size))))
        other = Sites({site: own.assign(y=-own.y) for site, own in sites.tables.items()}, sites.settings)
        before, after = statistic(sites), statistic(other)
        assert all(isinstance(each, Blurred) or each.value.equal(after[name].value) for name, each in before.items())


def test_the_blur_survives_subtracting_two_replies_and_averaging_many(monkeypatch):
    table, asked, total = diagnoses(600), [], Batched.total
    monkeypatch.setattr(Batched, "total", lambda self, each: asked.append((self, each)) or total(self, each))
    fit(table, "codes", GRAPH, "federation.rounds=1")
    own, statistic = next(each for each in asked if each[1].name == "wide_gradients")
    scores = []
    for number in range(20):  # the same sums, beside a code that nobody has
        other = statistic.model_copy(update={"dictionary": Dictionary(codes=f"{statistic.dictionary.codes};Z{number}")})
        reply = own.total(other)
        scores.append((reply["by_fold"] - other(own.local)["by_fold"].value) / reply["by_fold" + NOISE].sqrt())
    assert scores[0].std() == pytest.approx(1, abs=0.1)
    assert (scores[0] - scores[1]).std() > 0.9 and torch.stack(scores).mean(0).std() > 0.6


def test_a_site_loads_only_the_encoders_that_its_policy_names(tmp_path):
    table = diagnoses(100)
    sites = Consortium(tmp_path, {"north": table[:50], "south": table[50:]})
    with pytest.raises(fedcm.FedcmError, match="encoders"):
        sites.launch(GRAPH, "dataset.types={x:text}")

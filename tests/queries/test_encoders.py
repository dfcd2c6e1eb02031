"""Notes and pictures as confounders, through their encoders."""

import numpy as np
import pandas as pd
import pytest
import torch

import fedcm_lightning as fedcm
from tests.queries.wide_studies import GRAPH, UNDRAWN, assert_right, confounded, fit

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")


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

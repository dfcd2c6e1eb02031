"""Training and asking with an image column, on pictures of 8 pixels a side."""

import base64
import re

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedcm_lightning as fedcm
from fedcm_lightning.cli import evaluate
from fedcm_lightning.data.drawn import scan_example
from fedcm_lightning.errors import ConfigError, QueryError, SharedSetError

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH, MODEL = "X -> I -> Y\nX <-> Y", scan_example()
SMALL = ["dataset.types={I:image}", "images.kinds=6", "images.styles.hidden=[32]", "images.styles.width=2"]
SMALL += [f"images.{part}.network.width=8" for part in ("encoder", "generator", "critic", "styles")]
BRIEF = [*SMALL, "images.local_steps=2", *(f"images.{part}.rounds=2" for part in ("encoder", "generator", "styles"))]
CORNERS = np.kron(np.eye(4).reshape(4, 2, 2), np.ones((4, 4)))  # each class lights one quarter


class Flat(torch.nn.Sequential):
    def __init__(self, channels, size, outputs):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(channels * size**2, outputs))


def drawn(classes, seed=0):
    noise = np.random.default_rng(seed).normal(0.2, 0.1, (len(classes), 8, 8))
    return list((0.6 * CORNERS[np.asarray(classes)] + noise).clip(0, 1))


def read(pictures):
    return np.einsum("nij,kij->nk", np.stack(pictures), CORNERS).argmax(1)


def table_of(rows, seed=0):
    table = MODEL.sample(rows, seed)
    return table.assign(I=drawn(table["I"], seed))


@pytest.fixture(scope="module")
def run():
    rounds = ["images.encoder.rounds=15", "images.generator.rounds=15", "images.styles.rounds=10"]
    table = table_of(3000)
    table.loc[:99, "I"] = None
    return fedcm.fit(table, GRAPH, overrides=[*SMALL, *rounds, "dataset.sites=2", "critics.steps=10"])


def test_the_effect_through_the_image(run):
    effect, truth = run.effect("X", "Y"), MODEL.effect("X", "Y")
    assert abs(effect.estimate - truth) < 0.04 < 0.2 < abs(MODEL.association("X", "Y") - truth)
    assert effect.interval[0] < truth < effect.interval[1] and not any("encoder" in each for each in effect.warnings)


@pytest.mark.parametrize("x", [0, 1])
def test_pictures_under_an_intervention_have_the_true_class_shares(run, x):
    rows = run.sample(3000, {"X": x}, seed=0)
    classes = read(rows["I"])
    assert rows["I"][0].shape == (8, 8) and rows["I"][0].dtype == np.uint8
    assert np.abs(np.bincount(classes) / 3000 - MODEL.tables["I"][x]).max() < 0.05
    assert np.abs(rows["Y"].groupby(classes).mean() - MODEL.tables["Y"][..., 1].mean(1)).max() < 0.1


def test_a_picture_as_the_treatment(run, tmp_path):
    first, last = drawn([0, 3], seed=5)
    Image.fromarray(np.rint(255 * last).astype(np.uint8)).save(tmp_path / "last.png")
    effect = run.effect("I", "Y", values=(first, tmp_path / "last.png"))
    assert abs(effect.estimate - MODEL.effect("I", "Y", (0, 3))) < 0.1 and "stands for its kind" in effect.warnings[0]
    assert np.array_equal(run.sample(2, {"I": last})["I"][1], np.rint(255 * last))
    with pytest.raises(QueryError, match="doesn't exist"):
        run.sample(2, {"I": "nowhere.png"})
    with pytest.raises(QueryError, match="has no mean"):
        run.effect("X", "I")
    with pytest.raises(QueryError, match="Draw them in parts"):
        run.sample(10**8)


def test_a_saved_run_paints_the_same_and_the_command_writes_files(run, tmp_path, monkeypatch):
    run.save(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["evaluate", "run=run", "do={X:1}", "samples=12", "out=out/rows.csv"])
    evaluate.main()
    written = [np.array(Image.open(tmp_path / "out" / path)) for path in pd.read_csv("out/rows.csv")["I"]]
    assert np.array_equal(written, np.stack(run.sample(12, {"X": 1}, seed=0)["I"]))
    (tmp_path / "out" / "rows.csv").unlink()
    with pytest.raises(SystemExit, match="rows_pictures already exists"):
        evaluate.main()
    monkeypatch.setattr("sys.argv", ["evaluate", "run=run", "samples=2", "out=out/rows.csv", "overwrite=true"])
    evaluate.main()
    assert sorted(each.name for each in tmp_path.glob("out/rows_pictures/I/*")) == ["1.png", "2.png"]


def sheets(page, title):
    found = re.findall(f'alt="{title}[^"]*" src="data:image/svg\\+xml;base64,([^"]*)"', page.read_text())
    return [base64.b64decode(each).decode() for each in found]


def test_real_pictures_are_only_in_their_sites_page_and_wandb_gets_them_only_if_asked(tmp_path, quick):
    silent = "logger.settings={x_disable_stats:true,x_disable_meta:true,x_disable_machine_info:true}"
    for asked in (False, True):
        folder = tmp_path / str(asked)
        logged = ["logger=wandb", silent, f"logger.real_images={asked}", f"output_dir={folder}"]
        fedcm.fit({"north": table_of(60), "south": table_of(60, 1)}, GRAPH, overrides=[*quick, *BRIEF, *logged])
        uploaded = {path.parent.name for path in folder.glob("wandb/offline-run-*/files/media/images/**/*.png")}
        assert "pictures" in uploaded and ("real_pictures" in uploaded) == asked
    (generated,) = sheets(folder / "report.html", "Generated")
    assert "do(X = 0)" in generated and "do(X = 1)" in generated and not sheets(folder / "report.html", "Real pictures")
    north, south = (sheets(folder / "sites" / site / "report.html", "Real pictures") for site in ("north", "south"))
    assert len(north) == len(south) == 1 and north != south


def weights(run, part):
    return torch.cat([each.flatten(1) for each in getattr(run._trained.images.models["I"], part).parameters()], 1)


@pytest.mark.parametrize(
    ("share", "averaged", "taught"),
    [([], (), ("X", "Y")), (["I"], ("encoder", "decoder", "flow"), ("X",)), (["X", "Y"], ("encoder",), ("Y",))],
)
def test_only_what_the_shared_set_covers_is_averaged(quick, share, averaged, taught):
    run = fedcm.fit([table_of(80), table_of(50, 1)], GRAPH, share=share, overrides=[*quick, *BRIEF])
    assert tuple(part for part in ("encoder", "decoder", "flow") if torch.equal(*weights(run, part))) == averaged
    assert run._trained.images.models["I"].wiring.taught == taught


def test_an_unshared_column_leaves_no_trace_in_the_shared_networks(quick):
    table = table_of(100)
    runs = [
        fedcm.fit(each, GRAPH, share=["I"], overrides=[*quick, *BRIEF, "dataset.sites=2"])
        for each in (table, table.assign(Y=table["Y"].to_numpy()[::-1]))
    ]
    assert all(torch.equal(*(weights(run, part) for run in runs)) for part in ("encoder", "decoder", "flow"))
    assert "didn't learn from" in runs[0].effect("I", "Y", values=drawn([0, 3])).warnings[1]


def test_an_image_that_confounds_through_a_network_of_the_users_own(quick):
    random = np.random.default_rng(0)
    classes = random.integers(4, size=3000)
    treated = random.random(3000) < np.array([0.15, 0.4, 0.6, 0.85])[classes]
    table = pd.DataFrame({"I": drawn(classes), "T": treated, "Y": treated + classes + random.normal(0, 0.5, 3000)})
    own = ["~images.encoder.network", f"+images.encoder.network={{_target_:'{__name__}:Flat'}}"]
    longer = ["images.encoder.rounds=60", "federation.rounds=30", "dataset.sites=2"]
    run = fedcm.fit(table, "I -> T -> Y\nI -> Y", overrides=[*quick, *BRIEF, *own, *longer])
    assert table.groupby("T")["Y"].mean().diff().iloc[1] > 2 and abs(run.effect("T", "Y").estimate - 1) < 0.1


def test_pictures_that_show_nothing_get_a_warning(quick):
    table = MODEL.sample(600).assign(I=drawn(np.zeros(600, int)))
    run = fedcm.fit(table, GRAPH, overrides=[*quick, *BRIEF, "images.encoder.rounds=20"])
    assert any("found nothing" in each for each in run.warnings)


def test_two_colour_images_a_shared_latent_and_a_site_without_one(quick):
    table = table_of(90).assign(M=np.arange(90) % 7 * 0.37, J=list(np.random.default_rng(0).random((90, 10, 12, 3))))
    graph = "X -> I -> M -> Y -> J\nI -> J\nX <-> Y\nI <-> M"
    sites = [table[:50], table[50:].drop(columns="J")]
    run = fedcm.fit(sites, graph, overrides=[*quick, *BRIEF, "dataset.types={I:image}", "+dataset.types.J=image"])
    rows = run.sample(3, {"X": 1}, site="site_2")
    assert (rows["I"][0].shape, rows["J"][0].shape) == ((8, 8), (12, 12, 3)) and run.effect("X", "Y").identifiable


@pytest.mark.parametrize(
    ("graph", "share", "overrides", "error"),
    [
        ("I -> Y", ["I"], [], SharedSetError),
        ("discovered", None, [], ConfigError),
        (GRAPH, None, ["privacy.epsilon=3"], ConfigError),
        (GRAPH, None, ["images.generator.network._target_=torch.nn.Linear"], ConfigError),
    ],
)
def test_what_cant_work_is_refused(graph, share, overrides, error):
    with pytest.raises(error, match="image"):
        fedcm.fit(table_of(30), graph, share=share, overrides=[*BRIEF, *overrides])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_gpu_in_mixed_precision():
    run = fedcm.fit(table_of(3000), GRAPH, overrides=[*SMALL, "dataset.sites=2", "trainer=gpu"])
    assert abs(run.effect("X", "Y").estimate - MODEL.effect("X", "Y")) < 0.05

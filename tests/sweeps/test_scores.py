"""The held-out loss, and the distances from a known truth."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import fedcm_lightning as fedcm
from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.data.synthetic import front_door_example
from fedcm_lightning.federation.sites import Sites

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

SETTINGS = Settings.of(compose_config([]))


def scored(overrides, frames=None, graph=None):
    config = compose_config(overrides)
    prepared = pipeline.prepare(config | ({"graph": {"edges": graph, "path": None}} if graph else {}), frames)
    run, _, scores = pipeline.train(prepared)
    return prepared, run, scores


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(20, 200), min_size=1, max_size=4), st.floats(0.05, 0.9))
def test_each_row_is_either_trained_on_or_held_out_at_its_own_site(sizes, share):
    tables = {
        f"site {index}": pd.DataFrame({"row": np.arange(size) + 1000 * index}) for index, size in enumerate(sizes)
    }
    sites = Sites(tables, SETTINGS.model_copy(update={"holdout": share}))
    kept, held = sites.tables, sites.held_out
    for site, table in tables.items():
        assert sorted([*kept[site]["row"], *held[site]["row"]]) == table["row"].tolist()
        assert len(held[site]) == 5 * int(share * len(table) / 5)  # people are held out by the smallest count


def test_the_held_out_loss_is_that_of_the_true_density_in_the_columns_own_units(quick):
    random = np.random.default_rng(0)
    treated = random.integers(2, size=4000)
    table = pd.DataFrame({"T": treated, "Y": 500 + 80 * treated + random.normal(0, 40, 4000)})
    overrides = [*quick, "dataset=csv", "dataset.sites=2", "holdout=0.25", "federation.rounds=30"]
    prepared, run, scores = scored(overrides, table, "T -> Y")
    held = pd.concat(prepared.sites.held_out.values())
    true = np.log(2) - stats.norm.logpdf(held["Y"], 500 + 80 * held["T"], 40).mean()
    assert scores["holdout/loss"] == pytest.approx(true, abs=0.02) and run._trained.agreement.rows == 3000


def test_exact_distances_agree_with_those_of_samples(quick):
    prepared, run, scores = scored([*quick, "dataset.sites=1", "dataset.rows=2000"])
    truth = front_door_example().marginal([*"ZXY"])

    def distance(table):
        counts = np.zeros(truth.shape)
        np.add.at(counts, tuple(table[[*"ZXY"]].astype(int).to_numpy().T), 1)
        return np.abs(counts / len(table) - truth).sum() / 2

    assert scores["truth/tvd"] == pytest.approx(distance(run.sample(400_000, seed=0)), abs=0.004)
    assert scores["counting/tvd"] == pytest.approx(distance(*prepared.source.tables.values()))
    assert scores["truth/error"] == pytest.approx(abs(run.effect("Z", "Y").estimate - 0.2752), abs=1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["holdout=1"], "from 0 to 0.9"),
        (["holdout=half"], "from 0 to 0.9"),
        (["holdout=0.001"], "keeps no row"),
        (
            ["holdout=0.2", "privacy.epsilon=1", "dataset.types={Z:binary,X:{type:count,low:0,high:20},Y:binary}"],
            "doesn't cover",
        ),
        (["logger=wandb", "logger.artifact=true"], "Set output_dir"),
    ],
)
def test_mistakes_get_a_clear_error(overrides, message):
    with pytest.raises(fedcm.FedcmError, match=message):
        fedcm.fit(front_door_example().sample(200), "Z -> X -> Y", overrides=overrides)

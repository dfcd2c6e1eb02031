"""Training on a graph that discovery wrote down earlier."""

import shlex

import numpy as np
import pandas as pd
import pytest

import fedcm_lightning as fedcm
from fedcm_lightning.data.synthetic import LinearSCM
from fedcm_lightning.errors import DataError
from fedcm_lightning.graph import ADMG
from fedcm_lightning.tables.discovery import advice_in

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

TABLE = LinearSCM.random(ADMG.parse("A -> C\nB -> C\nC -> D"), seed=0).sample(1000)
RANDOM = np.random.default_rng(0)
NOISY = TABLE + RANDOM.normal(0, 0.5, TABLE.shape)
DROPPED = NOISY.assign(C=NOISY.C * (RANDOM.random(len(TABLE)) < 0.8))


@pytest.mark.parametrize(
    ("table", "noise"),
    [(NOISY, "anchored.variance={A:0.1}"), (DROPPED, "anchored.keep={C:0.8}")],
    ids=["added", "dropout"],
)
def test_the_graph_file_warns_until_its_noise_is_stated_and_then_trains_alike(table, noise, tmp_path, quick):
    def fit(graph, *more):
        return fedcm.fit(table, graph, overrides=[*quick, "report=false", *more])

    def warned(run):
        return any("discovered from noisy readings" in note for note in run.warnings)

    first = fit("discovered", noise, "anchored.error_variance=0.15", f"output_dir={tmp_path}")
    stated = fit(tmp_path / "graph.txt", *shlex.split(advice_in(tmp_path / "graph.txt")))
    assert warned(fit(tmp_path / "graph.txt")) and not warned(stated) and not warned(first)
    ours, theirs = (run.effect("C", "D", values=(0, 1)).estimate for run in (first, stated))
    assert theirs == pytest.approx(ours, abs=1e-3)


def test_a_label_is_found_as_a_cause_beside_a_patient_number_and_a_run_of_days(quick, tmp_path):
    draw = np.random.default_rng(0)
    kind, (x, y, z) = draw.integers(3, size=1500), draw.normal(size=(3, 1500))
    y += x + np.array([0, 2, -1])[kind]
    table = pd.DataFrame({"kind": np.array([*"abc"])[kind], "x": x, "y": y, "z": y + z, "n": draw.permutation(1500)})
    table["day"] = pd.date_range("2020-01-01", periods=1500)
    sites, overrides = {f"s{at}": table[at::3] for at in range(3)}, [*quick, "report=false"]
    with pytest.raises(DataError, match=r'"s0".*identifier in "n":.*anchored.not_identifiers.*dataset.exclude'):
        fedcm.fit(sites, "discovered", overrides=overrides)
    fedcm.fit(sites, "discovered", overrides=[*overrides, "dataset.exclude=[n]", f"output_dir={tmp_path}"])
    assert set(ADMG.parse((tmp_path / "graph.txt").read_text()).directed_edges) == {
        ("kind", "y"),
        ("x", "y"),
        ("y", "z"),
    }


def test_random_walks_are_refused_with_the_setting_that_overrules_it():
    with pytest.raises(DataError, match=r"autocorrelation.*anchored.independent_rows"):
        fedcm.fit((TABLE - TABLE.mean()).cumsum(), "discovered")

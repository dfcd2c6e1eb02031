"""Training on a graph that discovery wrote down earlier."""

import shlex

import numpy as np
import pytest

import fedcm_lightning as fedcm
from fedcm_lightning.data.synthetic import LinearSCM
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

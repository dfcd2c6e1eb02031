"""The interval of an effect covers the graphs that fit about as well as the discovered one."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import anchored
import fedcm_lightning as fedcm
from benchmarks import discovery_cases as cases

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning", "ignore::anchored.DiscoveryWarning")

ROOT = Path(__file__).parents[2]
BRIEF = ["objective=likelihood", "federation.batch_size=64", "intervals.folds=3", "model.hidden=[8]", "report=false"]
TIERS = ["anchored.tiers=[[A,B],[X],[Y]]", "anchored.error_variance=0"]


@pytest.fixture(scope="module")
def fit(quick):
    return lambda tables, *more, graph="discovered": fedcm.fit(tables, graph, overrides=[*quick, *BRIEF, *more])


@pytest.fixture(scope="module")
def confounded(fit):
    return fit([table.assign(Y=table.Y + 10) for table in cases.confounded(0)], *TIERS)


def says(effect, words):
    return any(words in warning for warning in effect.warnings)


def test_a_suspected_confounder_widens_the_interval_and_is_named(confounded, tmp_path):
    effect = confounded.effect("X", "Y", (0, 1))
    assert effect.estimate > 0.5 and -0.1 < effect.interval[0] < 0
    assert all(each.interval[0] < 0.05 for each in effect.sites.values())
    assert says(effect, "edge X <-> Y") and says(effect, "undeclared hidden confounder")
    low, high = confounded.effect("X", "Y", (0, 1), scale="ratio").interval
    assert 0.98 < low < 1 < 1.05 < high
    confounded.save(tmp_path / "run")
    assert fedcm.load(tmp_path / "run").effect("X", "Y", (0, 1)).interval == pytest.approx(effect.interval, abs=1e-4)


def test_no_path_gives_an_interval_as_wide_as_a_regression_would(confounded):
    effect = confounded.effect("A", "B", (0, 1))
    assert effect.estimate == 0 and says(effect, "weak edge can be missed")
    assert np.diff(effect.interval)[0] == pytest.approx(2 * 1.96 / np.sqrt(2 * cases.ROWS), rel=0.4)


def test_answers_that_take_the_graph_as_known_say_so(confounded):
    with pytest.warns(fedcm.FedcmWarning, match="takes it as known"):
        confounded.individual_effects("X", "Y", pd.DataFrame({"A": [0.0], "B": [0.0]}), (0, 1))
    assert says(confounded.mediation("A", "Y", "X", (0, 1)).total, "takes it as known")


def test_with_hidden_the_confounded_pair_has_no_effect(fit):
    effect = fit(cases.confounded(0), *TIERS, "anchored.hidden=true").effect("X", "Y", (0, 1))
    assert effect.estimate == 0 and effect.interval[0] < 0 < effect.interval[1] < 0.2
    assert not says(effect, "undeclared hidden confounder")


def test_a_lost_edge_of_the_triangle_stays_in_the_interval_unless_the_graph_is_stated(fit):
    tiers = [["C"], ["T"], ["Y"]]
    found = ((tables, anchored.discover(tables, tiers=tiers)) for tables in map(cases.triangle, range(9)))
    tables, result = next(each for each in found if not each[1].cpdag.has_edge("T", "Y"))
    effect = fit(tables, graph=result).effect("T", "Y", (0, 1))
    assert effect.estimate == 0 and effect.interval[0] <= 0 and 0.5 < effect.interval[1] < 0.6
    assert says(effect, "edge T - Y")
    assert fit(tables, graph="C -> T\nC -> Y").effect("T", "Y", (0, 1)).interval == (0, 0)


def test_a_shared_curve_gives_no_effect(fit):
    low, high = fit(cases.bent(0), "anchored.tiers=[[X,W],[M],[Y]]").effect("M", "Y", (0, 1)).interval
    assert -0.4 < low < 0 < high < 0.4


def test_the_heart_hospitals_give_a_graph_from_all_their_rows(public_data, tmp_path):
    tiers = "[[age,sex],[trestbps,chol,fbs],[num],[cp,restecg,thalach,exang,oldpeak,slope,ca,thal]]"
    reading = ["dataset=heart", f"dataset.path={public_data / 'heart'}", "dataset.missing_in={chol:[0],trestbps:[0]}"]
    more = ["dataset.recode={num:{2:1,3:1,4:1}}", f"anchored.tiers={tiers}", f"out={tmp_path / 'graph.txt'}"]
    command = [sys.executable, "-c", "from fedcm_lightning.cli.discover import main; main()", *reading, *more]
    said = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    assert "on 920 rows" in said
    assert {"age -> num", "sex -> num", "num -> thal"} <= set((tmp_path / "graph.txt").read_text().splitlines())

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import fedcm_lightning as fedcm
from fedcm_lightning.diagnostics import fit as checks
from fedcm_lightning.diagnostics import subsample
from fedcm_lightning.diagnostics.residuals import DRAWS
from fedcm_lightning.federation.batched import Batched

GRAPH = "W -> T -> Y; W -> Y; W -> A; W -> B"


def diagnose(trained):
    return checks.diagnose(Batched.of(trained))


def table(rows, seed, effect=1.0, edge=0.0, centre=0.0):
    random = np.random.default_rng(seed)
    w, noise = random.normal(centre, size=rows), random.normal(size=(3, rows))
    t = (w + random.logistic(size=rows) > 0).astype(int)
    a = np.sin(2 * w) + 0.5 * noise[0]
    b = np.sin(2 * w) + edge * noise[0] + 0.5 * noise[1]
    return pd.DataFrame({"W": w, "T": t, "Y": effect * t + w + noise[2], "A": a, "B": b})


def only(run, words):
    (note,) = [note for note in run.warnings if words in note]
    return note


@pytest.fixture(scope="module")
def faulty(fit):
    sizes = {"large": 2000, "north": 250, "south": 250, "west": 250}
    tables = {
        site: table(rows, seed, effect=2.5 if site == "large" else 1.0, edge=0.25)
        for seed, (site, rows) in enumerate(sizes.items())
    }
    return fit(tables, GRAPH)


def test_sound_data_with_skewed_parents_missing_cells_and_a_tiny_site_get_no_warning(fit):
    tables = {"a": table(1500, 0, centre=-0.7), "b": table(600, 1, centre=0.7), "c": table(50, 2)}
    tables["a"]["W"] = tables["a"].W.mask(tables["a"].Y + np.random.default_rng(3).logistic(size=1500) > 1)
    tables["b"] = tables["b"].drop(columns="B")
    assert diagnose(fit(tables, GRAPH, "federation.share=[T,Y,A,B]", "federation.tuning_rounds=15")._trained) == []


def test_the_odd_site_is_named_even_though_it_dominates_the_average(faulty):
    note = only(faulty, "isn't the same")
    assert 'mechanism of "Y"' in note
    assert 'differs at "large".' in note
    assert 'Take "Y" out of federation.share' in note


@pytest.mark.parametrize("numeric", [True, False])
def test_critics_alone_are_warned_of_and_numeric_columns_are_named(fit, numeric):
    rows = table(100, 0)[["T", "Y"]]
    rows = rows if numeric else rows.assign(Y=rows.Y > 0)
    run = fit({"a": rows}, "T -> Y", "objective=wgan", "federation.rounds=2", "critics.steps=1")
    assert ('numeric columns such as "Y"' in only(run, "Critics alone learn")) == numeric


def test_a_missing_edge_is_named(faulty):
    found = re.search(
        r'implies: "B" depends on "A" given "W" \(residual correlation ([\d.]+)\)\.', only(faulty, "contra")
    )
    of_ranks = np.sqrt(3 / np.pi * DRAWS / (DRAWS + 2))  # a normal value against its rank among the draws
    assert float(found[1]) == pytest.approx(0.25 / np.hypot(0.25, 0.5) * of_ranks, abs=0.05)


def test_a_blended_mechanism_is_not_reported_again_as_a_bad_fit(faulty):
    assert len(diagnose(faulty._trained)) == 2


def test_one_site_alone_sees_the_missing_edge(faulty):
    (edge,) = diagnose(faulty._trained.site("north"))
    assert "contradict" in edge


def test_one_site_alone_leaves_a_shared_effect_that_its_own_rows_refute(fit, tmp_path):
    tables = {"large": table(2000, 0, effect=2.5), "north": table(250, 1)}
    fit(tables, "W -> T -> Y\nW -> Y", "intervals.replicas=null").save(tmp_path)
    shutil.rmtree(tmp_path / "sites" / "large")
    low, high = fedcm.load(tmp_path).effect("T", "Y", site="north").interval
    assert low < 1 < high < 1.6


def test_diagnosing_is_repeatable_and_leaves_the_random_state(faulty):
    state = torch.get_rng_state()
    notes = diagnose(faulty._trained)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(3)
    assert diagnose(faulty._trained) == notes


def test_past_the_cap_the_largest_sites_are_examined(faulty, monkeypatch):
    monkeypatch.setattr(subsample, "ROWS_IN_ALL", 3 * subsample.FEWEST_ROWS)
    part = subsample.Subsample.of(subsample.examined(Batched.of(faulty._trained)).local)
    assert part.sites == ("large", "north", "south")
    # Rows are left out five at a time, from sites that have a multiple of five.
    assert part.rows.counts.tolist() == [subsample.FEWEST_ROWS // 5 * 5] * 3
    assert not any("west" in note for note in diagnose(faulty._trained))


def test_stated_noise_is_no_missing_edge(fit):
    random = np.random.default_rng(0)
    true = random.normal(size=(2000, 3)).cumsum(1)
    readings = pd.DataFrame(true + random.normal(0, 0.7, true.shape), columns=[*"ABC"])
    assert diagnose(fit(readings, "A -> B -> C", "dataset.noise_variance=0.49")._trained) == []
    assert '"C" depends on "A"' in only(fit(readings, "A -> B -> C"), "contradict")


def test_a_broken_instrumental_inequality_shows_as_a_bad_fit(fit):
    random = np.random.default_rng(0)
    z, t, flip = random.random((3, 1500)) < [[0.5], [0.1], [0.05]]
    run = fit(pd.DataFrame({"Z": z, "T": t, "Y": z ^ flip}), "Z -> T -> Y; T <-> Y", "latents.steps=100")
    assert '"T", "Y"' in only(run, "confounded")


def test_readings_that_heap_on_round_numbers_are_no_misfit(fit):
    random = np.random.default_rng(0)
    exact, step = random.normal(75, 11, 3000), random.choice([1, 10], 3000, p=[0.3, 0.7])
    table = pd.DataFrame({"pressure": (exact / step).round() * step, "old": exact + random.normal(0, 20, 3000) > 75})
    run = fit(table, "old -> pressure", "dataset.types={pressure: continuous}", "federation.rounds=15")
    assert diagnose(run._trained) == []

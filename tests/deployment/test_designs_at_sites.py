"""Protocols, databases, long tables, counts and controls at sites with the default policy, against their simulation."""

import zlib

import duckdb
import numpy as np
import pandas as pd
import pytest

import fedcm_lightning as fedcm
from benchmarks.calibration import long
from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.errors import FedcmError
from fedcm_lightning.gate.gate import Gate
from tests.deployment.test_approval import approving
from tests.deployment.test_questions import table

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

TABLES = {"north": table(0), "south": table(1)}
FEWER = ["federation.tuning_rounds=0", "intervals.folds=3"]
LONG = {name: long.Cohort(3).draw(np.random.default_rng(seed), 300) for seed, name in enumerate(TABLES)}
STUDIES = {
    "long": (
        LONG,
        long.GRAPH + "\nL <-> y",
        [*long.LONG, long.EVENT, "dataset.where='V > -1.5'"],
        ("A", "y"),
        {"at": 3},
    ),
    "controls": (
        TABLES,
        "V -> T -> M\nV -> M",
        ["dataset.derive={V:'2 * W'}", "dataset.negative_controls=[B,died]", "dataset.where='days > 0.5'"],
        ("T", "M"),
        {"scale": "ratio"},
    ),
    "counts": (
        {name: (50 * each[["X", "T", "M"]].value_counts()).reset_index(name="n") for name, each in TABLES.items()},
        "X -> T -> M\nX -> M",
        ["dataset.counts=n"],
        ("T", "M"),
        {},
    ),
    "rate": (
        TABLES,
        "W -> T -> died\nW -> died",
        ["dataset.types={died:{type:count,exposure:weight}}"],
        ("T", "died"),
        {},
    ),
}


@pytest.mark.parametrize("name", STUDIES)
def test_the_sites_give_the_simulations_tables(consortium, name, monkeypatch):
    """The sites' key deals units to folds. Here both deal them without one."""
    monkeypatch.setattr(Gate, "units", lambda _, names: np.array([zlib.crc32(each.encode()) for each in names]))
    tables, graph, settings, names, options = STUDIES[name]
    sites = consortium(tables, secure=True, approval=None, answers=True).select_as_simulated()
    read = approving(sites)
    simulated, _, _ = pipeline.train(pipeline.prepare(sites.config(graph, *FEWER, *settings), tables))
    sites.launch(graph, *FEWER, *settings)
    truth, found = (
        fedcm.manuscript(run, run.effect(*names, **options)).tables for run in (simulated, sites.finished())
    )
    assert found.keys() == truth.keys() and len(read) == 2  # the study, and the question with all its tables
    for key in {"results", "cohort", "attrition", "negative_controls", "survival"} & truth.keys():
        pd.testing.assert_frame_equal(found[key], truth[key], atol=2e-3, rtol=0.01)


def test_a_database_is_read_once_for_a_study(consortium, tmp_path):
    sites = consortium(TABLES, answers=True)
    with duckdb.connect(path := tmp_path / "north" / "records.duckdb") as connection:
        connection.from_df(TABLES["north"]).create("people")
    sites.set_policy("north", dataset={"database": path.name, "query": "SELECT W, T, Y FROM people"}, answers=True)
    sites.restart("north")

    def change(record):
        if record["round"] == 1:
            with duckdb.connect(path) as connection:
                connection.sql("DELETE FROM people WHERE W > 0")
            sites.restart("north")

    sites.launch("W -> T -> Y\nW -> Y", *FEWER, log=change)
    assert sites.run("north")._trained.counts.tolist() == [250] and not [*tmp_path.rglob("rows.parquet")]


@pytest.mark.parametrize(
    ("setting", "policy", "reason"),
    [
        ("dataset.derive={V:'W + 1000000 * Y * CAST(weight > 1.995 AS INT)'}", {}, "sets fewer than 5"),
        ("dataset.derive={V:'Y * exp(2000 * (weight - 2))'}", {}, "sets fewer than 5"),
        ("dataset.derive={V:'days'}", {"columns": ["V", "T", "M"]}, "days"),
        ("dataset.derive={V:'days'}", {"share": ["V", "T", "M"]}, "days"),
    ],
)
def test_a_derived_column_gets_round_no_policy(consortium, setting, policy, reason):
    with pytest.raises(FedcmError, match=reason):
        consortium(TABLES, **policy).launch("V -> T -> M\nV -> M", setting)

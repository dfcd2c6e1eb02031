"""The frames of other libraries, and columns that are named by numbers."""

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fedcm_lightning as fedcm
from fedcm_lightning.data.synthetic import LinearSCM
from fedcm_lightning.errors import DataError
from fedcm_lightning.graph import ADMG
from fedcm_lightning.tables import TableSettings, prepare_sites
from fedcm_lightning.tables.files import as_frame

TABLE = pd.DataFrame(
    {
        "x": [61.5, np.nan, -2.25],
        "n": pd.array([1, None, 3], "Int64"),
        "treated": [True, None, False],
        "ward": ["a", None, "b"],
        "day": pd.to_datetime(["2020-04-01", None, "1955-10-01"]),
        "stay": pd.to_timedelta([36, None, 2], "h"),
    }
)
FRAMES = {
    "polars": pl.from_pandas,
    "lazy polars": lambda table: pl.from_pandas(table).lazy(),
    "polars with dates": lambda table: pl.from_pandas(table).cast({"day": pl.Date, "ward": pl.Binary}),
    "Arrow": pa.Table.from_pandas,
    "Arrow batch": pa.RecordBatch.from_pandas,
    "pandas on Arrow": lambda table: pa.Table.from_pandas(table).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("form", FRAMES)
def test_a_frame_gives_the_table_that_pandas_does(form):
    frame, clean = FRAMES[form](TABLE), prepare_sites(TABLE, TableSettings())["site_1"]
    assert clean.count().eq(2).all() and clean["day"][2] == pd.Timestamp("1955-10-01")
    for table in (*prepare_sites(frame, TableSettings()).values(), as_frame(frame)):
        pd.testing.assert_frame_equal(table, clean)


def test_what_is_no_frame_is_refused():
    with pytest.raises(DataError, match='Site "north" is a ndarray'):
        prepare_sites({"north": np.zeros((3, 2))}, TableSettings())


@pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")
def test_numbered_columns_and_a_networkx_graph_give_the_answer_of_named_ones(quick):
    graph, settings = "X -> T -> Y\nX -> Y", [*quick, "objective=likelihood", "dataset.sites=2"]
    table = LinearSCM.random(ADMG.parse(graph), 0, ["T"]).sample(200, 0)[["X", "T", "Y"]]
    named = fedcm.fit(pl.from_pandas(table), graph, seed=0, overrides=settings).effect("T", "Y")
    edges = nx.DiGraph([(0, 1), (0, 2), (1, 2)])
    numbered = fedcm.fit(table.set_axis([0, 1, 2], axis=1), edges, seed=0, overrides=settings).effect(1, 2)
    assert numbered.estimate == pytest.approx(named.estimate) and named.estimate != 0

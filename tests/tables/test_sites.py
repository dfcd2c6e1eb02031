from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf

from fedcm_lightning.errors import ConfigError, DataError, FedcmWarning
from fedcm_lightning.tables import TableSettings, limits, prepare_sites, read_sites

ROOT = Path(__file__).parents[2]
FRAME = pd.DataFrame({"age": [50, 60, 70], "ward": ["b", "a", "B"]})


def folder(path, files):
    for name, text in files.items():
        (path / name).write_text(text)
    return TableSettings(path=str(path))


def test_the_yaml_and_the_dataclass_have_the_same_defaults():
    config = OmegaConf.load(ROOT / "conf/dataset/csv.yaml")
    elsewhere = dict.fromkeys(("cluster", "person", "unit"))  # in train.yaml
    elsewhere |= {"lenient": False, "texts": [], "texts_alone": [], "unmodelled": []}  # which no user sets
    assert OmegaConf.to_container(config) | elsewhere == asdict(TableSettings())
    changes = {"sheet": 2, "types": {"a": ["x", "y"]}, "recode": {"a": {2: 1}}}
    merged = OmegaConf.merge(OmegaConf.structured(TableSettings), config, changes)
    assert OmegaConf.to_object(merged) == TableSettings(**changes)


def test_the_docs_state_the_limits():
    page = (ROOT / "docs/tables.md").read_text()
    for limit in (limits.MAX_ROWS, limits.MAX_COLUMNS, limits.MAX_LEVELS, limits.MAX_SITES, limits.MAX_UNPACKED):
        assert f"| {limit:,} |" in page


def test_a_folder_is_read_without_its_clutter(tmp_path):
    clutter = dict.fromkeys([".north.csv", "~$south.xlsx", "README.txt", "my_graph.txt", "plot.png"], "x")
    clutter |= dict.fromkeys(["LICENSE", "Thumbs.db", "metadata.json", "clean.do", "study.yaml", "dag.dot"], "x")
    settings = folder(tmp_path, {"north.CSV": "Age,sex\n1,F\n", "south.tsv": "age\n2\n", **clutter})
    tables = read_sites(settings, ["sex", "age"])
    assert {site: list(table) for site, table in tables.items()} == {"north": ["sex", "age"], "south": ["age"]}
    assert list(read_sites(settings)["south"]) == ["Age"]


@pytest.mark.parametrize("name", ["south.rds", "south.json", "south", "south.dta.gz", "all.tar.gz", "south.dta"])
def test_a_file_that_may_be_a_site_and_is_unread_stops_the_run(tmp_path, name):
    with pytest.raises(DataError, match=f"{name}.*can't be read"):
        read_sites(folder(tmp_path, {"north.csv": "a\n1\n", name: ""}))


def test_an_export_goes_before_its_original(tmp_path):
    with pytest.warns(FedcmWarning, match='north.csv is read, and not "north.dta"'):
        assert list(read_sites(folder(tmp_path, {"north.csv": "a\n1\n", "north.dta": "", "north.rds": ""}))) == [
            "north"
        ]


def test_two_files_with_one_stem_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"north.csv and north.tsv"):
        read_sites(folder(tmp_path, {"north.csv": "a\n1\n", "north.tsv": "a\n1\n"}))


@pytest.mark.parametrize("nest", [lambda entry: {"st.mary": entry}, lambda entry: {"st": {"mary": entry}}])
def test_a_site_has_its_own_settings(tmp_path, nest):
    settings = folder(tmp_path, {"north.csv": "age,ill\n-9,1\n0,0\n", "st.mary.csv": "alter;ill\n-9;yes\n0,0;no\n"})
    settings.missing = [-9]
    own = {"rename": {"Alter": "age"}, "missing_in": {"age": 0}, "recode": {"ill": {True: 1, "NO": 0}}}
    settings.per_site = nest(own)
    tables = read_sites(settings, ["age", "ill"])
    np.testing.assert_array_equal(tables["north"], [[np.nan, 1], [0, 0]])
    np.testing.assert_array_equal(tables["st.mary"], [[np.nan, 1], [np.nan, 0]])


def test_a_column_of_only_na_follows_the_other_sites():
    north, south = pd.DataFrame({"x": "NA", "region": "NA"}, index=[0]), pd.DataFrame({"x": [1.5], "region": "EU"})
    table = prepare_sites([north, south], TableSettings())["site_1"]
    assert table["x"].isna().all()
    assert table["region"].tolist() == ["NA"]


def test_splitting_by_a_column():
    tables = prepare_sites(FRAME, TableSettings(site_column="Ward"))
    assert {site: table.to_dict("list") for site, table in tables.items()} == {
        "a": {"age": [60]},
        "b": {"age": [50, 70]},
    }


def test_a_random_split_is_a_seeded_partition():
    def split(seed):
        tables = prepare_sites(pd.DataFrame({"x": range(100)}), TableSettings(sites=3), ["x"], seed)
        return [table["x"].tolist() for table in tables.values()]

    assert split(0) == split(0) != split(1)
    assert sorted(np.concatenate(split(0))) == list(range(100))
    assert list(map(len, split(0))) == [34, 33, 33]


def test_frames_are_left_unchanged_and_incomplete_rows_kept():
    frame = pd.DataFrame({"A": pd.array([1, None, 3], "Int64"), "b": ["x", None, "?"], "id": "k"}, index=[5, 5, 2])
    before = frame.copy()
    (table,) = prepare_sites(frame, TableSettings(recode={"a": {3: 4}}, exclude=["id"])).values()
    pd.testing.assert_frame_equal(frame, before)
    assert table["A"].fillna(0).tolist() == [1, 0, 4]
    assert table.count().to_dict() == {"A": 2, "b": 1}


@pytest.mark.parametrize(
    ("tables", "options", "error", "message"),
    [
        ([FRAME.rename(columns={"age": "age_years"})], {}, DataError, 'No site has.*"age" .closest: "age_years"'),
        ({"n": FRAME, "s": FRAME[:0]}, {}, DataError, '"s" has no rows'),
        ({"n": FRAME[:2], "s": FRAME[["age"]] * np.nan}, {}, DataError, '"s" has no value'),
        ({"n": FRAME, "s": pd.DataFrame({"z": [1]})}, {}, DataError, '"s" has none of the columns'),
        ({"n": FRAME.to_numpy()}, {}, DataError, "not a pandas DataFrame"),
        ({}, {}, DataError, "dict of DataFrames"),
        (FRAME.assign(age=[1, np.inf, 2]), {}, DataError, 'column "age", row 1: inf is infinite'),
        (FRAME.assign(age=[pd.Timestamp(0), 1, 2]), {}, DataError, "date"),
        (FRAME.assign(age=[[1], [2], [3]]), {}, DataError, "lists"),
        (FRAME.assign(ward=["a", None, "b"]), {"site_column": "ward"}, DataError, "row 1 names no site"),
        (FRAME, {"site_column": "wards"}, DataError, 'closest: "ward"'),
        (FRAME, {"sites": 4}, DataError, "too few"),
        (FRAME, {"sites": 10**9}, DataError, "sites; the limit"),
        (FRAME, {"sites": 0}, ConfigError, "from 1 up"),
        ([FRAME, FRAME], {"sites": 2}, ConfigError, "split one table"),
        (FRAME, {"types": {"agee": "count"}}, ConfigError, 'closest: "age"'),
        (FRAME, {"rename": {"wart": "x"}}, ConfigError, 'closest: "ward"'),
        ({"north": FRAME}, {"per_site": {"nord": {}}}, ConfigError, 'closest: "north"'),
        ({"north": FRAME}, {"per_site": {"north": {"recod": {}}}}, ConfigError, 'closest: "recode"'),
    ],
)
def test_mistakes_are_named(tables, options, error, message):
    with pytest.raises(error, match=message):
        prepare_sites(tables, TableSettings(**options), ["age", "ward"])

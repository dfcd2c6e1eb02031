"""Statistical packages' files, compressed text, and what workbooks and Parquet hide."""

import re
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

from fedcm_lightning.errors import DataError, FedcmWarning
from fedcm_lightning.tables import TableSettings, agree, limits, read_sites, summarise

pytestmark = pytest.mark.filterwarnings("error::fedcm_lightning.FedcmWarning")

CLEAN = pd.DataFrame({"x": [61.5, np.nan, 0.0, -2.25], "arm": [1.0, 1.0, 0.0, 0.0], "ward": ["a", "b", "b", "a"]})
ARMS = {"arm": {0: "surgery", 1: "drug"}}


def sites(path, columns=None, **options):
    return read_sites(TableSettings(path=str(path), **options), columns)


def read(path, columns=None, **options):
    return sites(path, columns, **options)["a"]


WRITERS = {
    "a.dta": lambda frame, path: frame.to_stata(path, write_index=False),
    "a.sav": pyreadstat.write_sav,
    "a.zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    "a.por": pyreadstat.write_por,
    "a.xpt": pyreadstat.write_xport,
    "a.feather": pd.DataFrame.to_feather,
    **dict.fromkeys(["a.csv.gz", "a.CSV.bz2", "a.txt.xz", "a.csv.zip", "a.zip"], pd.DataFrame.to_csv),
    "a.csv.zst": lambda frame, path: path.write_bytes(pa.compress(frame.to_csv().encode(), "zstd", asbytes=True)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_gives_the_clean_table_and_half_of_its_file_is_refused(tmp_path, name):
    WRITERS[name](CLEAN, path := tmp_path / name)
    pd.testing.assert_frame_equal(read(tmp_path, list(CLEAN)), CLEAN)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DataError, match=f"^{name} can't be read"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a.dta", "a.sav", "a.xpt"])
def test_a_file_cut_among_its_rows_is_refused(tmp_path, name):
    WRITERS[name](pd.concat([CLEAN] * 100), path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-1003])
    with pytest.raises(DataError, match=f"^{name} can't be read"):
        read(tmp_path)


def test_an_archive_holds_one_table_of_a_bounded_size(tmp_path, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("data/north.csv", "x\n1\n")
        archive.writestr("__MACOSX/data/._north.csv", "")
    assert read(path)["x"].tolist() == [1]
    monkeypatch.setattr(limits, "MAX_UNPACKED", 3)
    with pytest.raises(DataError, match="unpacks to over 3 bytes"):
        read(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("south.csv", "x\n2\n")
    with pytest.raises(DataError, match=r"south.csv.*not one text table"):
        read(path)


def test_missing_codes_of_spss_and_stata_are_missing(tmp_path):
    labels = {"arm": {**ARMS["arm"], 9: "lost"}}
    coded, ranges = pd.DataFrame({"x": [1, -8, -9], "arm": [1, 9, 0]}), {"x": [{"lo": -9, "hi": -1}], "arm": [9]}
    pyreadstat.write_sav(coded, tmp_path / "a.sav", missing_ranges=ranges, variable_value_labels=labels)
    coded, labels = pd.DataFrame({"x": [1, "a", "b"], "arm": [1, "a", 0]}), {"arm": {**ARMS["arm"], "a": "lost"}}
    tagged = {"x": ["a", "b"], "arm": ["a"]}
    pyreadstat.write_dta(coded, tmp_path / "b.dta", missing_user_values=tagged, variable_value_labels=labels)
    for table in sites(tmp_path).values():
        assert table["x"].count() == 1 and table["arm"].dropna().tolist() == ["drug", "surgery"]
        assert agree({"a": summarise(table)}, ["arm"])["arm"].levels == ("surgery", "drug")


@pytest.mark.parametrize(
    ("options", "arms"),
    [
        ({}, ["drug", "surgery"]),
        ({"value_labels": False}, [1, 0]),
        ({"recode": {"arm": {1: 2}}}, [2, 0]),
        ({"recode": {"arm": {"drug": "pill"}}}, ["pill", "surgery"]),
        ({"missing_in": {"arm": [1]}}, ["surgery"]),
        ({"missing": ["drug"], "types": {"arm": "continuous"}}, [0]),
    ],
)
def test_settings_may_name_codes_or_labels(tmp_path, options, arms):
    pyreadstat.write_dta(CLEAN, tmp_path / "a.dta", variable_value_labels=ARMS)
    assert read(tmp_path, **options)["arm"].dropna().unique().tolist() == arms


@pytest.mark.parametrize(("other", "levels"), [([1, 0], (0, 1)), (["Drug", "surgery"], ("surgery", "drug"))])
def test_a_labelled_site_agrees_with_one_that_has_codes_or_labels(tmp_path, other, levels):
    pyreadstat.write_sav(CLEAN, tmp_path / "a.sav", variable_value_labels=ARMS)
    pd.DataFrame({"arm": other}).to_csv(tmp_path / "b.csv")
    summaries = {site: summarise(table) for site, table in sites(tmp_path, ["arm"]).items()}
    assert agree(summaries, ["arm"])["arm"].levels == levels
    assert list(sites(tmp_path / "a.sav", site_column="arm")) == ["drug", "surgery"]


def test_labels_on_some_numbers(tmp_path):
    frame = pd.DataFrame({"age": [40, 999, 50], "agree": [1, 2, 3]})
    labels = {"age": {999: "refused"}, "agree": {1: "not at all", 3: "fully"}}
    pyreadstat.write_sav(frame, tmp_path / "a.sav", variable_value_labels=labels)
    with pytest.warns(FedcmWarning, match='"age": the codes 999, labelled "refused".*missing_in'):
        assert read(tmp_path).to_dict() == frame.to_dict()
    assert read(tmp_path, missing=["refused"])["age"].max() == read(tmp_path, missing=[999])["age"].max() == 50


def test_sas_takes_labels_from_the_catalog_beside_it(tmp_path, monkeypatch):
    """Nothing but SAS writes a catalog, so its reader is stood in for."""
    pyreadstat.write_xport(CLEAN, tmp_path / "a.xpt", variable_format={"arm": "ARMF8."})
    (tmp_path / "formats.sas7bcat").touch()
    about = SimpleNamespace(value_labels={"ARMF": ARMS["arm"]})
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda path, encoding: (None, about))
    assert read(tmp_path)["arm"].tolist() == ["drug", "drug", "surgery", "surgery"]


def test_each_package_s_dates(tmp_path):
    frame = pd.DataFrame({"day": pd.to_datetime(["2020-04-01", None, "1955-10-01"])})
    for unit in ("tc", "td", "tm", "tq"):
        frame.to_stata(tmp_path / f"{unit}.dta", write_index=False, convert_dates={"day": unit})
    for name, write in {"a.sav": pyreadstat.write_sav, "b.xpt": pyreadstat.write_xport}.items():
        write(frame, tmp_path / name)
        write(frame.assign(day=frame["day"].dt.date), tmp_path / f"date_{name}")
    pyreadstat.write_dta(
        pd.DataFrame({"day": [22006, None, -1553]}), tmp_path / "own.dta", variable_format={"day": "%tdDD/NN/CCYY"}
    )
    assert all(table.to_dict() == frame.to_dict() for table in sites(tmp_path).values())
    pyreadstat.write_sav(pd.DataFrame({"stay": [129_600]}), tmp_path / "a.sav", variable_format={"stay": "DTIME11"})
    assert read(tmp_path / "a.sav")["stay"][0] == pd.Timedelta(hours=36)


@pytest.mark.parametrize("shown", ["%tw", "%twCCYY!www", "%tm", "%tq", "%th"])
def test_statas_periods_are_the_days_that_pandas_reads(tmp_path, shown):
    numbers = pd.DataFrame({"period": [-53.0, -1, 0, 51, 52, 121, None], "other": 1})
    pyreadstat.write_dta(numbers, tmp_path / "a.dta", variable_format={"period": shown})
    assert read(tmp_path)["period"].tolist() == pd.read_stata(tmp_path / "a.dta")["period"].tolist()


@pytest.mark.parametrize(
    ("shown", "unit"),
    [*((each, 1) for each in ("YEAR4.", "JULIAN7.", "YYQRD8.", "EURDFDD10.", "NLDATEW20.")), ("DTMONYY7.", 86_400)],
)
def test_sas_dates_in_rarer_formats(tmp_path, shown, unit):
    pyreadstat.write_xport(pd.DataFrame({"day": [22006.0 * unit]}), tmp_path / "a.xpt", variable_format={"day": shown})
    assert read(tmp_path)["day"][0] == pd.Timestamp("2020-04-01")


@pytest.mark.parametrize(("name", "engine"), [("a.xlsx", "openpyxl"), ("a.xls", "xlsxwriter"), ("a.ods", "odf")])
def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path, name, engine):
    CLEAN.set_index(["arm", "ward"]).to_excel(tmp_path / name, startrow=2, startcol=1, engine=engine)
    assert pd.read_excel(tmp_path / name, header=2, engine="calamine")["arm"].count() == 2
    pd.testing.assert_frame_equal(read(tmp_path, list(CLEAN)), CLEAN)
    longer = pd.concat([CLEAN, CLEAN[1:], CLEAN[:1]], ignore_index=True)
    longer.set_index(["arm", "ward"]).to_excel(tmp_path / name, engine=engine)
    pd.testing.assert_frame_equal(read(tmp_path, list(CLEAN)), longer)


@pytest.mark.filterwarnings("error::DeprecationWarning:fedcm_lightning")
@pytest.mark.parametrize(("name", "engine"), [("a.xlsx", "openpyxl"), ("a.ods", "odf")])
def test_a_workbook_is_read_without_a_default_that_calamine_will_change(tmp_path, name, engine):
    CLEAN.to_excel(tmp_path / name, index=False, engine=engine)
    pd.testing.assert_frame_equal(read(tmp_path), CLEAN)


@pytest.mark.parametrize("columns", [None, ["id", "before", "after"]])
def test_merged_titles_and_headers(tmp_path, columns):
    book = openpyxl.Workbook()
    for row in (["Export"], [], ["id", "Pressure"], [None, "before", "after"], [1, 5], [2, 6, 7], [3, 8, "#DIV/0!"]):
        book.active.append(row)
    for cells in ("A1:C2", "A3:A4", "B3:C3", "B5:C5"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path, columns).fillna(0).to_dict("list") == {
        "id": [1, 2, 3],
        "before": [5, 6, 8],
        "after": [5, 7, 0],
    }


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
def test_uncomputed_formulas_are_refused_where_they_are_needed(tmp_path, engine):
    CLEAN.assign(y=[1, 2, "=B4+1", "=B5+1"]).to_excel(tmp_path / "a.xlsx", engine=engine, sheet_name="R&D")
    with pytest.raises(DataError, match=r'column "y", row 4: its formula has never been computed'):
        read(tmp_path)
    pd.testing.assert_frame_equal(read(tmp_path, list(CLEAN)), CLEAN)


def test_computed_formulas_are_their_values(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx", engine="xlsxwriter") as book:
        pd.DataFrame({"n": [0, 1], "y": None}).to_excel(book, index=False)
        book.sheets["Sheet1"].write_formula("B2", "=2*A2", value=0)
        book.sheets["Sheet1"].write_formula("B3", "=2*A3", value=2)
    assert read(tmp_path)["y"].tolist() == [0, 2]


def test_parquet_as_other_programs_write_it(tmp_path):
    binary = CLEAN.assign(ward=CLEAN["ward"].str.encode("utf-8"))
    (parts := tmp_path / "a.parquet").mkdir()
    binary[:2].to_parquet(parts / "part-0.parquet", index=False)
    binary[2:].to_parquet(parts / "part-1.parquet", index=False)
    (parts / "_SUCCESS").touch()
    pd.testing.assert_frame_equal(read(tmp_path), CLEAN)
    assert list(sites(parts, site_column="ward")) == ["a", "b"]


def test_no_reader_is_loaded_until_it_is_needed():
    code = "import sys, fedcm_lightning, fedcm_lightning.tables, fedcm_lightning.graph; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "fedcm_lightning.tables.readers.statistical" in loaded
    assert not re.findall(r" (pyreadstat|python_calamine|narwhals|polars|pydot|openpyxl)\b", loaded)

import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcm_lightning.errors import ConfigError, DataError, FedcmWarning
from fedcm_lightning.tables import TableSettings, read_sites, write_table

CLEAN = pd.DataFrame({"body mass": [61.5, np.nan, 1200.25], "région": ["NA", "Côte", "NA"], "n": [1.0, 2.0, -3.0]})
HEADER = "body mass,région,n\n"
ROWS = "61.5,NA,1\n,Côte,2\n1200.25,NA,-3\n"


@pytest.fixture
def read(tmp_path):
    def read(content, columns=None, name="site.csv", **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        (table,) = read_sites(TableSettings(path=str(path), **options), columns).values()
        return table

    return read


LAYOUTS = {
    "clean": HEADER + ROWS,
    "bom and crlf": "\ufeff" + (HEADER + ROWS).replace("\n", "\r\n"),
    "tabs": (HEADER + ROWS).replace(",", "\t"),
    "decimal commas": (HEADER + ROWS).replace(",", ";").replace(".", ","),
    "thousands": "sep=;\nbody mass;région;n\n61,5;NA;1\n;Côte;2\n1.200,25;NA;\N{MINUS SIGN}3\n",
    "title": "Export of the ward\nSaved,today\n\n" + HEADER + ROWS,
    "padded title": "Export,,\n,,\n" + HEADER + ROWS,
    "empty rows": "\n" + HEADER + "---,---,---\n" + ROWS.replace("\n", "\n,,\n \n"),
    "index": ",body mass,région,n\n0,61.5,NA,1\n1,NaN,Côte,2\n2,1200.25,NA,-3\n",
    "trailing separator": (HEADER + ROWS).replace("\n", ",\n"),
    "spaces and quotes": HEADER + ' 61.5 , "NA", 1.0\nNA, Côte\N{NO-BREAK SPACE},2\n"1,200.25",NA ,-3e0',
    "decomposed accents": unicodedata.normalize("NFD", HEADER + ROWS),
    "joined files": HEADER + "61.5,NA,1\n" + HEADER + "?,Côte,2\n1200.25,NA,-3\n",
}


@pytest.mark.parametrize("columns", [list(CLEAN), None])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_clean_table(read, layout, columns):
    pd.testing.assert_frame_equal(read(LAYOUTS[layout], columns), CLEAN)


def test_only_the_wanted_columns_matter(read):
    text = "N,x,x,RÉGION, Body_Mass\n1,inf,a,NA,61.5\n2,3,b,Côte,\n-3,oops,c,NA,1200.25\n"
    pd.testing.assert_frame_equal(read(text, list(CLEAN)), CLEAN)


def test_names_that_differ_by_case_stay_apart(read):
    assert read("x,X\n1,2\n", ["X", "x"]).to_dict("list") == {"X": [2], "x": [1]}


def test_headerless_files(read):
    pd.testing.assert_frame_equal(read(ROWS, names=list(CLEAN)), CLEAN)
    assert read(" 1  2.5\n30 .7 \n", name="a.data", names=["a", "b"]).to_numpy().tolist() == [[1, 2.5], [30, 0.7]]


def test_workbooks_and_parquet(read, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"variable": list(CLEAN)}).to_excel(book, sheet_name="Codebook")
        CLEAN.to_excel(book, sheet_name="Data", startrow=3, startcol=2)
    CLEAN.set_index("n").to_parquet(tmp_path / "a.parquet")
    for name in ("a.xlsx", "a.parquet"):
        pd.testing.assert_frame_equal(read(None, list(CLEAN), name), CLEAN)
    pd.testing.assert_frame_equal(read(None, name="a.xlsx", sheet=2), CLEAN)
    with pytest.raises(DataError, match='sheets "Codebook", "Data"'):
        read(None, name="a.xlsx")


def test_settings_settle_what_is_ambiguous(read):
    assert read("a;b\n1,234;1\n", decimal=",")["a"][0] == read("a;b\n1,234;0,5\n")["a"][0] == 1.234
    assert read("a;b\n1,234;1\n", decimal=".")["a"][0] == 1234
    assert read('a,b\n1.234,"2,5"\n')["a"][0] == 1.234
    assert read("a\né\n".encode("cp1252"), encoding="cp1252")["a"][0] == "é"
    assert read("a\n1\n2\n3+\n", types={"a": "categorical"})["a"].tolist() == ["1", "2", "3+"]
    assert read("a\n01\n10\n", types={"a": "categorical"})["a"].tolist() == ["01", "10"]
    assert read("a,b\nc,d\n1,2\n", header_row=2).to_dict("list") == {"c": [1], "d": [2]}


def test_labels_that_differ_by_case_merge_with_a_warning_unless_kept(read):
    with pytest.warns(FedcmWarning, match="keep_case"):
        assert read("g\nAa\nAA\nAa\n")["g"].tolist() == ["Aa"] * 3
    assert read("g\nAa\nAA\naa\n", keep_case=["g"], recode={"g": {"AA": "B"}})["g"].tolist() == ["Aa", "B", "aa"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("T\n\na,b\n1,2\n3,4\n5,oops\n", {}, 'column "b", row 6: "oops" is not a number'),
        ("a,b\n1,2\n3,-inf\n", {}, 'column "b", row 3: "-inf" is infinite'),
        ("a,b\n1,1e999\n", {}, "row 2.*infinite"),
        ("a;b\n1;2\n3;1,234\n", {}, 'column "b", row 3: "1,234" may be 1234 or 1.234'),
        ('a,b\n1,2.5\n3,4.5\n5,"6,5"\n', {}, 'row 4: "6,5" is not a number'),
        ("a,b\n1,12%\n2,0.5\n", {}, 'row 3: "0.5" has another unit than "12%"'),
        ("a,b\n1,2024-02-31\n", {}, "row 2.*no date"),
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "row 3 doesn't have 2 cells"),
        ("a,b,c\n1,x,\n3,y,z,\n6,x,\n", {}, "row 3 doesn't have 3 cells"),
        ("a,b\n1,2\n3\n6,7\n", {}, "row 3 doesn't have 2 cells"),
        ('a,b\n1,2\n3,"4\n5,6\n', {}, "can't be read"),
        ("a,b\nx,2\ny,3\nTotal,5\n", {}, "row 4.*total"),
        ("a,b\nx,2\ny,3\n,\nSource: us,\n", {}, "row 5.*note"),
        ("a,b,a\n1,2,3\n", {}, '"a" more than once, as columns 1, 3'),
        ("63,1,4\n44,1,2\n", {}, "dataset.names"),
        ("1,2,3\n", {"names": ["a", "b"]}, "3 columns, but dataset.names lists 2"),
        ("a,b\n", {}, "no rows"),
        ("\n", {}, "is empty"),
        ("a\né\n".encode("cp1252"), {}, "dataset.encoding"),
        ("a\n1\n".encode("utf-16-le"), {}, "dataset.encoding"),
        ("a\n1\n-2\n", {"types": {"a": "positive"}}, "row 3.*below 0"),
        ("a\n1\n2.5\n", {"types": {"a": "count"}}, "row 3.*not whole"),
        ("a\ns\nxl\n", {"types": {"a": ["s", "m"]}}, 'row 3: "xl" is not among'),
        ("a\n" + "".join(f"P{n}\n" for n in range(50)), {}, "identifier"),
        ("," * 10_000 + "a\n", {}, "columns; the limit"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_faults_name_the_file_and_the_place(read, content, options, message):
    with pytest.raises(DataError, match=f"^site.csv.*{message}"):
        read(content, **options)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_a_broken_binary_file_is_refused(read, name):
    with pytest.raises(DataError, match=f"{name} can't be read"):
        read("a,b\n1,2\n", name=name)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    numbers=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8),
    style=st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|."]),
)
def test_numbers_come_back_exactly(tmp_path_factory, numbers, style):
    path = tmp_path_factory.mktemp("numbers") / "a.csv"
    frame = pd.DataFrame({"x": numbers, "y": 0.5})
    frame.to_csv(path, sep=style[0], decimal=style[1], index=False)
    pd.testing.assert_frame_equal(read_sites(TableSettings(path=str(path)))["a"], frame, check_exact=True)


def test_written_labels_are_not_formulas(tmp_path):
    frame = pd.DataFrame({"=x": ["=1+1", "@a", "-b", "-2", "ok"], "y": [-1.5, 2, 3, 4, 5]})
    write_table(frame, tmp_path / "a.tsv")
    assert (tmp_path / "a.tsv").read_text().split()[::2] == ["'=x", "'=1+1", "'@a", "'-b", "-2", "ok"]
    assert pd.read_csv(tmp_path / "a.tsv", sep="\t")["y"].equals(frame["y"])
    write_table(frame, tmp_path / "a.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "a.parquet"), frame)
    with pytest.raises(ConfigError, match="written as"):
        write_table(frame, tmp_path / "a.doc")

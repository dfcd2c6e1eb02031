from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf

from fedcm_lightning.tables import TableSettings, agree, check, read_sites, summarise

ROOT = Path(__file__).parents[2]
HEART = ROOT.parent / "shared" / "data" / "heart"
needs_heart = pytest.mark.skipif(not HEART.is_dir(), reason="the UCI heart files are not in ../shared/data")


def checked(tables):
    summaries = {site: summarise(table) for site, table in tables.items()}
    return check(summaries, agree(summaries, list(next(iter(tables.values())))))


def patients(rng, rows):
    return pd.DataFrame(
        {
            "sex": rng.choice(["F", "M"], rows),
            "smoker": (rng.random(rows) < 0.1).astype(int),
            "grade": rng.choice(5, rows, p=[0.5, 0.2, 0.15, 0.14, 0.01]),
            "region": rng.choice(["NA", "EU", "AS"], rows),
            "code": rng.choice(256, rows, p=np.random.default_rng(1).dirichlet(np.ones(256))),
            "weight": rng.normal(75, 12, rows),
            "change": rng.standard_t(2, rows),
            "cost": rng.lognormal(5, 2, rows) * (rng.random(rows) < 0.7),
            "visits": rng.poisson(12, rows),
        }
    )


def heart(**changes):
    names = list(OmegaConf.load(ROOT / "conf/dataset/heart.yaml").names)
    return checked(read_sites(TableSettings(path=str(HEART), names=names, **changes)))


@pytest.mark.parametrize("sizes", [[1000] * 5, [50, 200, 5000], [8] * 20, [300]])
def test_identical_sites_raise_no_flag(sizes):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        assert checked({str(site): patients(rng, rows) for site, rows in enumerate(sizes)}).flags == []


@pytest.mark.parametrize(
    ("name", "fault", "flag"),
    [
        ("weight", lambda cells: cells * 2.2046, 'times as large at "odd"'),
        ("change", lambda cells: cells / 1000, 'times as large at "odd"'),
        ("weight", lambda cells: cells * 0 + 70, 'constant (70) at "odd"'),
        ("weight", lambda cells: cells.mask(cells.index < 9, 0), 'is 0 in 9 rows at "odd"'),
        ("weight", lambda cells: cells * np.nan, 'absent or empty at "odd"'),
        ("sex", lambda cells: "M", 'constant ("M") at "odd"'),
        ("sex", lambda cells: cells.replace({"F": "female", "M": "male"}), '"female", "male" only at "odd"'),
        ("sex", lambda cells: (cells == "F").astype(int), 'numbers at "odd"'),
        ("sex", lambda cells: cells.mask(cells.index == 0, "n/a"), 'category "n/a"'),
        ("smoker", lambda cells: cells + 1, 'has 2 only at "odd"'),
        ("smoker", lambda cells: 1 - cells, 'rows at "odd"'),
        ("grade", lambda cells: cells.clip(upper=1), 'never 2, 3, 4 at "odd"'),
        ("code", lambda cells: cells + 256, "looks like codes"),
    ],
)
def test_a_fault_at_one_site_is_flagged(name, fault, flag):
    rng = np.random.default_rng(0)
    tables = {site: patients(rng, rows) for site, rows in [("a", 900), ("b", 900), ("odd", 200)]}
    tables["odd"][name] = fault(tables["odd"][name])
    flags = checked(tables).flags
    assert any(flag in each for each in flags)
    assert all(each.startswith(f'"{name}"') for each in flags)


def test_a_misspelt_label_is_flagged():
    (flag,) = checked({"a": pd.DataFrame({"arm": ["treated", "control"] * 99 + ["traeted"]})}).flags
    assert '"traeted"' in flag


def test_missing_cells_are_counted():
    result = checked({"a": pd.DataFrame({"x": [1, None, 0, 1], "y": 1}), "b": pd.DataFrame({"x": [0, 1]})})
    assert result.table[["a", "b"]].to_numpy().tolist() == [[0.25, 0], [0, 1]]
    assert result.table.loc["x", "type"] == "binary (0, 1)"
    assert "3 of 12 cells are missing" in str(result)


@needs_heart
def test_the_heart_files_show_their_known_faults():
    result = heart()
    assert result.rows == 920
    assert result.missing_cells == sum(path.read_text().count("?") for path in HEART.glob("*.data"))
    assert any('"chol" is constant (0) at "processed.switzerland"' in flag for flag in result.flags)
    assert any(flag.startswith('"num"') and "processed.hungarian" in flag for flag in result.flags)


@needs_heart
def test_the_documented_recodes_fix_the_heart_files():
    result = heart(missing_in={"chol": [0], "trestbps": [0]}, recode={"num": {2: 1, 3: 1, 4: 1}})
    assert result.table.loc["num", "type"] == "binary (0, 1)"
    assert [flag.split(" at ")[0] for flag in result.flags] == ['"chol" is absent or empty']

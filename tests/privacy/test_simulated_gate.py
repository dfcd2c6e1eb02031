"""A simulation passes the sites' gate: what it hides, and what that costs where sites are small."""

import numpy as np
import pandas as pd
import pytest

import fedcm_lightning as fedcm
from fedcm_lightning.errors import DataError
from fedcm_lightning.findings import released
from fedcm_lightning.tables import agree

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

BRIEF = ["objective=likelihood", "federation.tuning_rounds=4", "federation.rounds=15", "trainer.progress_bar=false"]
QUIET = "logger.settings={x_disable_stats:true,x_disable_meta:true,x_disable_machine_info:true}"
GRAPH = "W -> T -> Y\nW -> Y"
SURVIVAL = "dataset.types={Y:{type:survival,time:days,event:died}}"


def tables(sites, rows, treated=0.0, rate=0.08):
    random, made = np.random.default_rng(0), []
    for _ in range(sites):
        w = random.normal(size=rows)
        t = (0.7 * w + treated + random.logistic(size=rows) > 0) * 1
        death = random.exponential(100 / rate * np.exp(t / 2 - w / 2))
        made.append(pd.DataFrame({"W": w, "T": t, "Y": t + w + random.normal(size=rows)}))
        made[-1] = made[-1].assign(days=np.ceil(death.clip(max=100)), died=(death < 100) * 1)
    return made


@pytest.mark.parametrize(
    ("sites", "overrides", "question"),
    [
        (tables(8, 60, treated=-2.8), [], {}),
        ([each.assign(Y=each.died) for each in tables(8, 70)], [], {}),
        ([each.drop(columns="Y") for each in tables(8, 70)], [SURVIVAL], {"at": 90}),
        (tables(200, 4), [], {}),
    ],
    ids=["few treated", "few events", "few deaths", "tiny sites"],
)
def test_small_sites_get_nearly_the_answer_that_they_would_without_suppression(sites, overrides, question):
    gated, free = (
        fedcm.fit(sites, GRAPH, overrides=[*BRIEF, *overrides, *more]).effect("T", "Y", **question)
        for more in ([], ["privacy.smallest_count=1"])
    )
    assert (gated.estimate, *gated.interval) == pytest.approx(
        (free.estimate, *free.interval), abs=np.ptp(free.interval) / 4
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_small_trials_count_keeps_its_tail(summaries, seed):
    """Only its few smallest values are common enough to be named."""
    counts = np.random.default_rng(seed).negative_binomial(0.7, 0.7 / (0.7 + np.tile([2, 7], 40)))
    told = summaries({"site": pd.DataFrame({"y": counts})})
    column = agree(told.sites, ["y"], rest=told.rest)["y"]
    assert not column.levels and column.mean == pytest.approx(counts.mean(), rel=0.3)


def test_tiny_sites_need_the_total_to_hide_in():
    with pytest.raises(DataError, match="without secure aggregation a site may not have fewer people"):
        fedcm.fit(tables(20, 4), GRAPH, overrides=["privacy.secure_aggregation=false"])


def test_a_label_that_one_patient_has_stays_in_that_sites_folder(quick, tmp_path):
    sites = [each.assign(ward=np.where(each.W > 0, "east", "west"), id=each.index // 6) for each in tables(2, 240)]
    sites[0].loc[:5, "ward"] = "Isolation"
    logged = ["logger=wandb", "logger.offline=true", QUIET, f"output_dir={tmp_path}", "dataset.cluster=id"]
    asked = ["query.treatment=T", "query.outcome=Y"]
    run = fedcm.fit(sites, f"{GRAPH}\nward -> Y", overrides=[*quick, *logged, *asked])
    assert any("Isolation" in each for each in run.warnings) and {*fedcm.load(tmp_path).warnings} == {*run.warnings}
    files = {path.relative_to(tmp_path): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert {path.parts[0] for path, each in files.items() if b"east" in each} >= {"wandb", "report.html"}
    assert {path.parts[:2] for path, each in files.items() if b"Isolation" in each} == {("sites", "site_1")}
    assert [each.stat().st_mode & 0o077 for each in (tmp_path / "sites").iterdir()] == [0, 0]


def test_one_zero_among_blood_pressures_is_told_to_its_site_alone(quick):
    sites = [each.assign(W=130 + 15 * each.W) for each in tables(2, 200)]
    sites[1].loc[3, "W"] = 0
    (note,) = (each for each in fedcm.fit(sites, GRAPH, overrides=quick).warnings if "is 0 in" in each)
    assert note.sites == ("site_2",) and not released([note])

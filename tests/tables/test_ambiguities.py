"""A table with two readings stops the study, its setting settles it, and a table that only looks alike goes on."""

import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf
from scipy.special import expit

import fedcm_lightning as fedcm
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.data.sources import read_source
from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.decisions import Agreed
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.study import Study
from fedcm_lightning.tables import write_table
from fedcm_lightning.tables.columns import UNIT
from fedcm_lightning.tables.duplicates import repeated_sites, row_traces
from fedcm_lightning.tables.files import as_frame
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.summary import SiteSummary

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "x -> t -> y\nx -> y"
TIME = {"y": {"type": "survival", "time": "time", "event": "event"}}
defaults = cache(lambda: compose_config(["dataset=csv"]))


def settled(tables, graph=GRAPH, **dataset):
    """The sites, their agreement and its warnings."""
    settings = Settings.of(defaults() | {"graph": {"edges": graph}, "dataset": defaults()["dataset"] | dataset})
    sites = Sites(read_source(settings, parsed := PartialGraph.parse(graph), tables).tables, settings)
    return sites, *Study(Batched(sites), settings, parsed).settle()


def advice(tables, cause, **dataset):
    """The first setting that the refusal names."""
    with pytest.raises(DataError, match=cause) as refusal:
        settled(tables, **dataset)
    key, value = re.search(r"dataset\.(\w+)=(\S+?)[.,]?(?:\s|$)", str(refusal.value)).groups()
    return {key: OmegaConf.to_container(OmegaConf.create(f"v: {value.replace(':', ': ')}"))["v"]}


def deal(table, sites=3):
    return {f"s{k}": table.iloc[k::sites] for k in range(sites)}


def trial(rows=1500, seed=0, **columns):
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    t = random.binomial(1, expit(x))
    return pd.DataFrame({"x": x, "t": t, "y": t + x + random.normal(size=rows)} | columns)


def follow_up(rows=700, seed=0, hazard=1.0, end=1100, shape=1.0):
    random, table = np.random.default_rng([1, seed]), trial(rows, seed)
    death = random.weibull(shape, rows) * 700 / hazard / np.exp(0.5 * table.x - 0.8 * table.t)
    stop = random.uniform(end / 11, end, rows)
    return table.drop(columns="y").assign(time=np.ceil(np.minimum(death, stop)), event=1 * (death <= stop))


def beside(odd, **others):
    return {"a": follow_up(seed=1, **others), "b": follow_up(seed=2, **others), "odd": odd}


ILL = np.random.default_rng(5).random(1500) < 0.4


@pytest.mark.parametrize(("tick", "blank"), [("x", ""), (1, np.nan), ("smoker", None), (True, None), ("✓", " ")])
def test_a_tick_box_is_refused_and_the_setting_reads_it(tick, blank):
    tables = deal(trial(x=[tick if each else blank for each in ILL]))
    _, agreement, _ = settled(tables, **advice(tables, '"x" holds only .* and blanks at "s0"'))
    assert not agreement.incomplete and sorted(agreement.shares["x"]) == pytest.approx([0.4, 0.6], abs=0.04)
    assert "x" in settled(tables, as_is=["x"])[1].incomplete


def test_so_is_one_with_few_ticks_at_each_site():
    advice(deal(trial(160, x=np.where(ILL[:160], "x", "")), 20), "like a tick box")


def test_so_is_one_at_a_single_site():
    tables = deal(trial(x=1.0 * ILL))
    tables["s1"] = tables["s1"].replace({"x": {0: np.nan}})
    sites, *_ = settled(tables, **advice(tables, 'blanks at "s1", like'))
    assert sites.tables["s1"].x.tolist() == ILL[1::3].tolist()


def test_a_site_that_fixes_a_column_may_miss_some_of_it():
    gaps = np.random.default_rng(0).random(1500) < 0.1
    settled(deal(trial(x=np.where(gaps, np.nan, np.arange(1500) % 3 == 0))))
    settled(deal(trial(x=np.where(gaps, np.nan, np.arange(1500) < 3))))


VALUES = {
    "ages": lambda random: random.normal(60, 10, 3000).round(),
    "old ages": lambda random: random.normal(74, 9, 3000).round(),
    "visits": lambda random: random.poisson(2, 3000),
    "costs": lambda random: random.lognormal(5, 1, 3000).round(2) * (random.random(3000) < 0.6),
    "scale": lambda random: random.integers(1, 8, 3000),
    "change": lambda random: random.integers(-3, 4, 3000),
    "trend": lambda random: random.choice([-1, 0, 1], 3000, p=[0.25, 0.5, 0.25]),
    "contrast": lambda random: random.choice([-1, 1], 3000),
    "gain": lambda random: random.normal(2, 1.2, 3000).round(),
    "saturation": lambda random: 100 - random.poisson(2, 3000),
    "percentile": lambda random: random.integers(1, 100, 3000),
    "top-coded ages": lambda random: random.normal(80, 10, 3000).round().clip(max=99),
}


@pytest.mark.parametrize(
    ("kind", "code"),
    [("ages", -1), ("ages", -9), ("old ages", 99), ("visits", -1), ("costs", -1), ("scale", 9), ("change", -9)],
)
def test_a_heap_at_a_sentinel_is_refused_and_the_setting_blanks_it(kind, code):
    values = np.where(np.arange(3000) % 7, VALUES[kind](np.random.default_rng(0)), code)
    tables = deal(trial(3000, x=values))
    sites, *_ = settled(tables, **advice(tables, f'"x" has a heap at {code}, .* at "s0"'))
    assert sum(each.x.isna().sum() for each in sites.tables.values()) == (values == code).sum()


def test_so_is_one_that_is_small_at_every_site_and_its_value_isnt_told():
    tables = deal(trial(600, x=np.where(np.arange(600) % 7, VALUES["ages"](np.random.default_rng(0))[:600], -7)), 30)
    with pytest.raises(DataError, match="such as -1 or 99") as refusal:
        settled(tables)
    assert "-7" not in str(refusal.value)


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize(("rows", "sites"), [(3000, 3), (400, 10)])
def test_real_values_at_those_numbers_pass(kind, rows, sites):
    settled(deal(pd.DataFrame({"x": VALUES[kind](np.random.default_rng(1))[:rows]}), sites), "x")


def discrete(rows, seed=0):
    return (trial(rows, seed) > 0.5).astype(int)


@pytest.mark.parametrize("make", [trial, discrete])
@pytest.mark.parametrize("sites", [2, 3, 30])
def test_a_pooled_file_is_refused(make, sites):
    tables = deal(table := make(1200), sites) | {"all": table.sample(frac=1, random_state=0)}
    settled(tables, **advice(tables, 'Site "all" has the rows of the other sites'))


@pytest.mark.parametrize("make", [trial, discrete, lambda rows: trial(90)])
def test_so_is_a_copy(make):
    tables = deal(make(1200))
    advice(tables | {"again": tables["s1"]}, 'Site "again" has the same rows as "s1"')


def test_and_a_large_overlap_also_of_times_to_an_event():
    table = trial(2000)
    advice({"a": table[:800], "b": table[400:1300], "c": table[1300:]}, 'Site "b" has many of the rows of "a"')
    tables = deal(table := follow_up(2000))
    advice(tables | {"most": table[:1500]}, 'Site "most" has', types=TIME)


@pytest.mark.parametrize(("rows", "shared"), [(400, 0), (400, 250), (1500, 0), (1500, 500)])
def test_an_overlap_shows_under_nearly_every_key_and_none_is_imagined(rows, shared):
    table, people = trial(3 * rows), People.one_each(rows, fewest=5)
    tables = {"a": table[:rows], "b": table[rows - shared : 2 * rows - shared], "c": table[2 * rows :]}

    def shows(key):
        told = {site: SiteSummary(rows, {}, **row_traces(each, people, str(key))) for site, each in tables.items()}
        return any(repeated_sites(told))

    found = sum(map(shows, range(40)))
    assert found >= 36 if shared else found == 0


@pytest.mark.parametrize("seed", range(2))
def test_rows_that_coincide_by_nature_pass(seed):
    for table in (discrete(900, seed), trial(900, seed).round(), trial(3000, seed).round(1)):
        settled(deal(table))
        settled(deal(table.sort_values([*table])))
        settled({"a": table[:150], "b": table[150:450], "c": table[450:900]})


@pytest.mark.parametrize("words", [("no", "yes"), (False, True), ("N", "Y"), ("FALSE", "TRUE")])
def test_an_event_may_be_yes_or_no(words):
    numbers = follow_up()
    sites, agreement, notes = settled(beside(numbers.assign(event=np.take(words, numbers.event))), types=TIME)
    assert agreement.schema["y"].causes == (1,) and not notes
    assert [each.cause is not None for each in sites.tables["odd"].y] == (numbers.event == 1).tolist()


@pytest.mark.parametrize("coding", [("alive", "dead"), (1, 2), ("censored", "dead"), (0, 2)])
@pytest.mark.parametrize("rows", [40, 700])
def test_another_coding_of_the_event_is_refused(coding, rows):
    tables = beside((numbers := follow_up(rows)).assign(event=np.take(coding, numbers.event)))
    with pytest.raises(DataError, match=r'coded differently at "odd".*"event".*recode'):
        settled(tables, types=TIME)
    settled(tables, types=TIME, per_site={"odd": {"recode": {"event": dict(zip(coding, (0, 1), strict=True))}}})


def test_so_is_an_event_that_is_ticked():
    tables = beside(follow_up().replace({"event": {0: np.nan}}))
    assert not settled(tables, types=TIME, **advice(tables, 'no censored row at "odd"', types=TIME))[1].incomplete


@pytest.mark.parametrize("unit", [7, 30.44, 365.25, 1 / 24])
@pytest.mark.parametrize("study", [{}, {"rows": 80}, {"hazard": 0.2}, {"hazard": 5}, {"shape": 0.5}], ids=str)
def test_another_unit_of_time_is_refused(unit, study):
    tables = beside((days := follow_up(**study)).assign(time=days.time / unit), **study)
    tables["a"] = pd.concat([tables["a"], follow_up(seed=3, **study)])
    with pytest.raises(DataError, match=r'at "odd" as at .*"time".*multiply'):
        settled(tables, types=TIME)
    sites, *_ = settled(tables, types=TIME, per_site={"odd": {"multiply": {"time": unit}}})
    assert [each.time for each in sites.tables["odd"].y] == pytest.approx(days.time.tolist())


@pytest.mark.parametrize("shape", [0.3, 1, 2])
@pytest.mark.parametrize(
    "site", [{"end": 30}, {"end": 180}, {"hazard": 8}, {"hazard": 40}, {"rows": 12}, {"end": 30, "hazard": 2}], ids=str
)
def test_a_site_that_really_differs_in_its_times_passes(site, shape):
    settled(beside(follow_up(shape=shape, **site), shape=shape), types=TIME)


def test_a_time_may_be_a_duration():
    days = follow_up()
    sites, *_ = settled(beside(days.assign(time=pd.to_timedelta(days.time, "D"))), types=TIME)
    assert [each.time for each in sites.tables["odd"].y] == days.time.tolist()


def test_as_is_takes_a_part_of_a_time_and_nothing_unknown():
    tables = beside((days := follow_up()).assign(time=days.time / 30))
    settled(tables, types=TIME, as_is=["time"])
    with pytest.raises(ConfigError, match='closest: "time"'):
        settled(tables, types=TIME, as_is=["tim"])


def claims(noise, share=0.006):
    random = np.random.default_rng(1)
    t = random.binomial(1, 0.5, 6000)
    large = (random.random(6000) < share * (1 - t)) * random.normal(150_000, 20_000, 6000)
    return pd.DataFrame({"t": t, "y": (random.normal(1000, noise, 6000) + 100 * t + large).round(2)})


@pytest.mark.parametrize(("noise", "share"), [(150, 0.006), (0, 0.002)])
def test_an_outcomes_extremes_count_as_in_welchs_interval(noise, share):
    table = claims(noise, share)
    effect = fedcm.fit(deal(table), "t -> y", seed=0, overrides=["trainer.progress_bar=false"]).effect("t", "y")
    arms = table.groupby("t").y
    error = np.sqrt((arms.var() / arms.size()).sum())
    assert effect.estimate == pytest.approx(arms.mean().diff()[1], abs=0.2 * error)
    assert np.diff(effect.interval)[0] / (2 * 1.96 * error) == pytest.approx(1.1, abs=0.2)


def test_an_outcomes_plain_codes_are_still_missing():
    table = trial()
    table.loc[:29, "y"] = 9999
    assert sum(each.y.isna().sum() for each in settled(deal(table))[0].tables.values()) == 30


def villages(count, seed):
    random, village = np.random.default_rng(seed), np.repeat(np.arange(count), 12)
    return trial(len(village), seed, village=village + 1, t=random.permutation(np.arange(count) % 2)[village])


def clusters(tables, **dataset):
    sites, agreement, notes = settled(tables, cluster="village", **dataset)
    sites.follow(Agreed.on(agreement))
    return pd.concat(sites.design.values())[UNIT].nunique(), [each.code for each in notes]


@pytest.mark.parametrize("count", [20, 60])
def test_cluster_numbers_that_start_again_are_told_from_clusters_that_span_sites(count):
    assert clusters({f"s{seed}": villages(count, seed) for seed in range(3)}) == (3 * count, [])
    assert clusters(deal(villages(count, 0))) == (count, [])


def test_where_few_clusters_cant_be_told_a_setting_says():
    tables = {f"s{count}": villages(count, count) for count in (8, 12, 15)}
    assert clusters(tables, **advice(tables, 'in "village" seem to be numbered', cluster="village"))[0] == 35
    assert clusters(tables, nested=False)[0] == 15


def test_a_few_clusters_at_each_site_are_refused_only_if_their_numbers_recur():
    table = villages(32, 0)
    own = {f"s{site}": rows for site, rows in table.groupby((table.village - 1) // 2)}
    assert clusters(own)[0] == clusters(own, person=False)[0] == 32
    advice({site: rows.assign(village=rows.village % 2) for site, rows in own.items()}, "nested", cluster="village")


def test_written_labels_are_read_back(tmp_path):
    table = pd.DataFrame({"test": ["+ve", "-ve", "=", "@home", "'-a'"], "+x": [1.0, 2, 3, 4, -5]})
    write_table(table, path := tmp_path / "samples.csv")
    assert "'+ve" in path.read_text()
    for source in (path, pd.read_csv(path)):
        assert as_frame(source, [*table]).to_dict() == table.to_dict()


@pytest.mark.parametrize("seed", range(12))
def test_a_measure_that_is_capped_at_a_code_is_no_heap_however_the_rows_are_dealt(seed):
    values = np.random.default_rng(seed).gamma(16, 3.7, 4800).round().clip(max=98)
    assert not settled(deal(trial(4800, x=values), 5 + seed))[1].incomplete

"""A deployment gets what a simulation does."""

import json
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.errors import PolicyError, QueryError
from fedcm_lightning.estimators.site_answers import SiteAnswer
from fedcm_lightning.estimators.statistics import CorrectedTotals, Influences, Regressions, ResultSlopes
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.gate import Gate
from fedcm_lightning.queries.effects import measure_of

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "W -> T -> Y\nW -> Y\nW -> A\nG -> Y"
ASKED = ["query.treatment=T", "query.outcome=Y"]
LONGER = ["federation.tuning_rounds=6", "federation.rounds=20", "federation.local_steps=5"]


def table(rows, seed, effect=1.0):
    """The graph lacks Y -> A, and only rows with a middling W are ever treated."""
    random = np.random.default_rng(seed)
    w, g = random.normal(size=rows), random.integers(2, size=rows)
    t = (random.random(rows) < 0.6) & (w < 0.3)
    y = effect * t + w + g + random.normal(size=rows)
    return pd.DataFrame({"W": w, "G": g, "T": t * 1, "Y": y, "A": y + random.normal(size=rows)})


TABLES = {"north": table(700, 0), "south": table(500, 1, effect=3.0), "west": table(600, 2)}


def simulate(sites, graph, *overrides):
    return pipeline.train(pipeline.prepare(sites.config(graph, *overrides), sites.tables))


def numbers(effect):
    return [number for each in (effect, *effect.sites.values()) for number in (each.estimate, *each.interval)]


@pytest.mark.parametrize(
    ("secure", "overrides"),
    [
        (False, ["holdout=0.2"]),
        (True, ["federation.share=[Y]", "federation.algorithm=fedopt", "query.given={G:1}"]),
        (False, ["federation.rounds=80", "stopping.patience=3", "stopping.tolerance=0.05", "federation.local_steps=2"]),
    ],
    ids=["holdout", "subgroup", "early stop"],
)
def test_both_back_ends_give_the_same_warnings_scores_and_answers(consortium, secure, overrides):
    sites, overrides = (
        consortium(TABLES, secure=secure, answers=True).select_as_simulated(),
        [*LONGER, *ASKED, *overrides],
    )
    result = sites.launch(GRAPH, *overrides)
    run, effect, scores = simulate(sites, GRAPH, *overrides)
    assert sites.effect.warnings == effect.warnings
    assert all(
        any(words in each for each in effect.warnings) for words in ('differs at "south"', "contradict", "overlap")
    )
    assert numbers(sites.effect) == pytest.approx(numbers(effect), abs=0.01)
    assert json.loads((sites.study / "effect.json").read_text())["estimate"] == sites.effect.estimate
    assert result["scores"] == pytest.approx(scores, abs=0.01) and ("holdout=0.2" in overrides) == bool(scores)
    rounds = [record for record in run._history if record["stage"] in ("tuning", "proxies")]
    assert len(result["rounds"]) == len(rounds) < 60
    assert set(run.warnings) <= set(sites.run("north").warnings)


def test_a_block_of_covariates_and_a_split_stack_are_trained_alike_by_both_back_ends(consortium):
    tables = {site: each.assign(B=3 * (each.W + each.Y).abs() + each.A / 5) for site, each in TABLES.items()}
    graph, sites = (
        "C = W, G\nC -> T -> Y -> A\nC -> Y\nC -> B\nY -> B",
        consortium(tables, answers=True).select_as_simulated(),
    )
    result = sites.launch(graph, *LONGER, *ASKED, "federation.tuning_rounds=12")
    run, effect, _ = simulate(sites, graph, *LONGER, *ASKED, "federation.tuning_rounds=12")
    assert [*dict.fromkeys(each["stage"] for each in result["rounds"])] == ["covariates", "tuning", "proxies"]
    assert {each.network.deep for key, each in run._trained.proxies.items() if key.column in "ABY"} == {True, False}
    assert numbers(sites.effect) == pytest.approx(numbers(effect), abs=0.01)


def test_both_back_ends_find_an_interaction(consortium):
    tables = {
        site: each.assign(T=(each.A > each.Y) * (each.W * (2 * each.G - 1) > -0.5) * 1) for site, each in TABLES.items()
    }
    tables = {
        site: each.assign(Y=each["T"] + 2 * each.W * (2 * each.G - 1) + each.Y / 9) for site, each in tables.items()
    }
    graph, overrides = "C = W, G\nC -> T -> Y\nC -> Y", ASKED
    (sites := consortium(tables, answers=True).select_as_simulated()).launch(graph, *overrides)
    assert numbers(sites.effect) == pytest.approx(numbers(simulate(sites, graph, *overrides)[1]), abs=0.01)
    assert sites.effect.estimate == pytest.approx(1, abs=0.15)


def test_a_finished_study_answers_more_without_training_and_only_from_willing_sites(consortium):
    sites = consortium(TABLES)
    sites.launch(GRAPH, *ASKED, "report=true")
    assert not (sites.study / "effect.json").exists() and "answers: true" in sites.warnings[-1]
    with pytest.raises(QueryError, match="answers: true"):
        sites.finished().effect("T", "Y")
    assert not {"plug_in", "rows_near"} & {each["kind"] for each in sites.sent("north")}

    for site in ("north", "west"):
        sites.set_policy(site, answers=True)
        sites.restart(site)
    effect = sites.finished().effect("G", "Y")
    assert list(effect.sites) == ["north", "west"] and 'leaves out the people of "south"' in effect.warnings[0]
    assert any(each["sums"] for each in sites.sent("north")[-2:])

    sites.launch(GRAPH, *ASKED, "report=true")
    sites.launch(GRAPH, "query.treatment=G", "query.outcome=Y", "report=true")
    assert sum(each["kind"] == "round" for each in sites.sent("north")) == len(sites.result["rounds"])
    first, second = (json.loads((sites.study / name).read_text()) for name in ("effect_1.json", "effect.json"))
    assert "of T" in first["query"] and second["estimate"] == pytest.approx(effect.estimate)
    assert sites.effect.summary in (sites.study / "report.html").read_text()


def test_a_subgroup_under_the_smallest_count_adds_nothing(consortium):
    few = TABLES["south"].assign(G=np.arange(500) < 7).astype({"G": int})
    sites = consortium({"north": TABLES["north"], "south": few}, answers=True)
    sites.launch(GRAPH)
    assert sites.finished().effect("T", "Y", given={"G": 1}).sites["south"].estimate is not None
    sites.set_policy("south", answers=True, smallest_count=8)
    assert sites.finished().effect("T", "Y", given={"G": 1}).sites["south"].estimate is None
    honest, released = sites.run("south")._trained, []
    changed = replace(honest, own=deepcopy(honest.own))
    for name in "WY":
        changed.rows[name].add_(changed.rows["G"])
    for trained in (honest, changed):
        local = Sites.of(trained, Gate(8, pools=False, noisy=False, secret=0, common_secret=0))
        request = sites.run("south")._ask(None, "T", "Y", None, given={"G": 1})
        target, measure = request.under(trained.agreement.graph), measure_of(Batched.of(trained), request)
        asked = {"estimand": target, "fitted": [None], "measure": measure, "means": [[0.0], [1.0]], "weights": [None]}
        statistics = (Regressions, CorrectedTotals, ResultSlopes, Influences, SiteAnswer)
        found = (
            local.gate.by_site(each(**{key: asked[key] for key in asked if key in each.model_fields}), local)
            for each in statistics
        )
        released.append(torch.cat([sums.flatten() for each in found for sums in each.sums.values()]))
    assert released[0].any() and torch.equal(*released)


def test_a_site_that_sends_no_checks_runs_its_own(consortium):
    sites = consortium({"north": TABLES["north"]}, checks=False)
    sites.launch(GRAPH, *LONGER)
    assert {each["kind"] for each in sites.sent("north")} == {
        "offer",
        "labels",
        "summary",
        "growth",
        "round",
        "held_out",
        "finish",
        "consent",
        "close",
    }
    assert not any(each["content"].get("losses") for each in sites.sent("north"))
    assert [each.code for each in sites.warnings] == ["unchecked"]
    assert any("contradict" in each for each in sites.run("north").warnings)


def test_so_does_a_willing_site_that_has_no_other_to_hide_among(consortium):
    sites = consortium({site: TABLES[site] for site in ("north", "west")}, secure=True)
    sites.set_policy("west", checks=False)
    sites.launch(GRAPH, *LONGER)
    assert 'leave out "north", "west"' in sites.warnings[0]
    assert all(any("contradict" in each for each in sites.run(site).warnings) for site in sites.tables)


@pytest.mark.parametrize("secure", [False, True])
def test_subgroups_keep_every_site_where_some_have_a_few_people_in_one_group(consortium, secure):
    def with_wards(rows, rare):
        return rows.assign(G=np.where(np.arange(len(rows)) < rare, "c", np.where(rows.G, "a", "b")))

    tables = {site: with_wards(TABLES[site], rare) for site, rare in zip(TABLES, (2, 3, 30), strict=True)}
    sites = consortium(tables, secure=secure, answers=True)
    sites.launch("C = W, G\nC -> T -> Y\nC -> Y", *ASKED, "report=true")
    rows = sites.finished().effect_modifiers("T", "Y").set_index("group").rows
    assert rows["G = c"] == (35 if secure else 30) and rows[["G = a", "G = b", "G = c"]].sum() == 1800


def test_a_class_is_imported_at_a_site_only_if_its_policy_allows_it(consortium, tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(
        "import torch\nopen('imported', 'w')\nclass Net(torch.nn.Linear):\n    def __init__(self, inputs, "
        "outputs):\n        super().__init__(inputs, outputs)\n"
    )
    monkeypatch.chdir(tmp_path)
    sites, own = (
        consortium({"north": TABLES["north"], "west": TABLES["west"]}, answers=True),
        "+model.networks.Y._target_=theirs.Net",
    )
    with pytest.raises(PolicyError, match=r"name the class .theirs.Net. \(`allow`\)"):
        sites.launch(GRAPH, own)
    assert not (tmp_path / "imported").exists()
    for site in sites.tables:
        sites.set_policy(site, answers=True, allow=["theirs.Net"])
    sites.launch(GRAPH, own, *LONGER, *ASKED)
    assert sites.effect.estimate == pytest.approx(1, abs=0.25)


def test_pictures_stay_at_their_sites_and_give_the_effect_through_them(consortium, tmp_path):
    random, tables = np.random.default_rng(0), {}
    for site in ("north", "south"):
        x = random.integers(2, size=500)
        bright = random.random(500) < 0.2 + 0.6 * x
        paths = [tmp_path / f"{site}{row}.png" for row in range(500)]
        for path, each in zip(paths, bright, strict=True):
            Image.fromarray(random.normal(60 + 120 * each, 20, (8, 8)).clip(0, 255).astype(np.uint8)).save(path)
        tables[site] = pd.DataFrame({"X": x, "I": paths, "Y": random.random(500) < 0.1 + 0.8 * bright})
    small = ["images.kinds=3", "images.styles.hidden=[8]", "images.styles.width=2", "images.local_steps=5"]
    rounds = ["images.encoder.rounds=8", "images.generator.rounds=4", "images.styles.rounds=2", *LONGER]
    sites = consortium(tables, answers=True)
    sites.launch("X -> I -> Y", "dataset.types={I:image}", *small, *rounds, "query.treatment=X", "query.outcome=Y")
    assert sites.effect.estimate == pytest.approx(0.48, abs=0.07)
    assert sites.run("south").sample(2)["I"][0].shape == (8, 8)
    north, south = (sites.run(site)._trained.images.models["I"].centres for site in tables)
    assert north.equal(south)

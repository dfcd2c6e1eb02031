"""The coordinator reads sums over the sites, and nothing of one site."""

import json
import logging
import threading
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from fedcm_lightning import planning
from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.deployment.messages import DECRYPT, GROW, REFUSED, ROUND, Message
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.deployment.secure_remote import SecureRemote
from fedcm_lightning.errors import ConfigError, DeploymentError, PolicyError, QueryError
from fedcm_lightning.gate.statistic import STATISTICS
from fedcm_lightning.privacy.encryption import Key, add, layout_of, load_ciphertexts, write_key
from tests.deployment.conftest import Consortium
from tests.deployment.test_back_ends import ASKED, GRAPH, LONGER, TABLES, numbers
from tests.deployment.test_protocol import ALIKE, in_round, tables, weights
from tests.diagnostics.test_designs import villages

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

SECURE = "privacy.secure_aggregation=true"
SHORT = [SECURE, "federation.tuning_rounds=0"]


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    write_key(path := tmp_path_factory.mktemp("key") / "sites.key")
    return str(path)


@pytest.fixture(scope="module")
def study(tmp_path_factory, key):
    policy = {"key": key, "secure_aggregation": True, "answers": True}
    sites = Consortium(tmp_path_factory.mktemp("secure"), TABLES, **policy).select_as_simulated()
    sites.transcript = sites.record()
    sites.launch(GRAPH, SECURE, *LONGER, *ASKED, "holdout=0.2", "report=true")
    return sites


def test_sums_are_exact_over_many_sites_and_sizes(key):
    torch.manual_seed(0)
    own, scales = Key(Path(key)), 10.0 ** torch.arange(-12, 20).double()
    sites = [{"wide": torch.randn(300, 32).double() * scales, "none": torch.zeros(2, 0)} for _ in range(20)]
    sites = [each | {"counts": torch.arange(3.0).double(), "share": torch.randn(5) / 20} for each in sites]
    ciphertexts, checksums = zip(*(own.encrypt(each, "") for each in sites), strict=True)
    total = own.decrypt(add([*map(load_ciphertexts, ciphertexts)]), layout_of(sites[0]), "", checksums)
    assert total["counts"].tolist() == [0, 20, 40]
    torch.testing.assert_close(total["wide"] / scales, sum(each["wide"] for each in sites) / scales, atol=1e-6, rtol=0)
    torch.testing.assert_close(total["share"], sum(each["share"] for each in sites))
    with pytest.raises(ValueError, match="NaN or enormous"):
        own.encrypt({"share": torch.tensor([torch.nan])}, "")


def test_large_weights_are_averaged_without_overflow_or_refused(key):
    own, weights = Key(Path(key)), {"weights": torch.tensor([[50_000.0, -50_000.0]])}
    ciphertexts, checksums = zip(
        *(own.encrypt(weights, "", {"weights": torch.tensor([1 / 3])}) for _ in range(3)), strict=True
    )
    total = own.decrypt(add([*map(load_ciphertexts, ciphertexts)]), layout_of(weights), "", checksums)
    torch.testing.assert_close(total, weights)
    for tensors, shares in ((weights, None), ({"weights": 2 * weights["weights"]}, {"weights": torch.tensor([0.5])})):
        with pytest.raises(ValueError, match="enormous"):
            own.encrypt(tensors, "", shares)


def test_the_study_gets_the_simulations_answer_with_each_sites_line_and_the_warning_that_names_one(study):
    config = study.config(GRAPH, SECURE, *LONGER, *ASKED, "holdout=0.2")
    _, effect, scores = pipeline.train(pipeline.prepare(config, study.tables))
    assert [study.effect.estimate, *study.effect.interval] == pytest.approx(
        [effect.estimate, *effect.interval], abs=0.01
    )
    assert study.result["scores"] == pytest.approx(scores, abs=0.01)
    assert numbers(study.effect) == pytest.approx(numbers(effect), abs=0.01) and len(study.effect.evidence) == 3
    assert study.effect.warnings == effect.warnings and any('differs at "south"' in each for each in effect.warnings)
    assert study.finished().effect("T", "Y", site="north").estimate == study.effect.sites["north"].estimate
    with pytest.raises(QueryError, match='hides the sums of "north", "west"'):
        study.finished().effect("T", "Y", site=["north", "west"])
    assert len(study.finished().dose_response("T", "Y")) == 2


def test_nothing_of_one_site_reaches_the_coordinator(study, key):
    in_the_clear = {"offer": {"key", "fewest"}, "consent": {"given", "key", "fewest"}, "finish": set(), "close": set()}
    in_the_clear |= {"agree": {"needed", "agreed", "notes", "said", "seal"}, "decrypt": {"sealed", "cleared"}}
    in_the_clear |= {"labels": {"sealed"}, "summary": {"sealed"}, "grow": {"needed", "fits", "information", "seal"}}
    lines = [name for name, each in STATISTICS.items() if each.leaves_as == "line"]
    for request, reply in (each for exchanges in study.transcript.values() for each in exchanges):
        assert reply.body.keys() <= in_the_clear.get(reply.kind, {"receipt", "layout", "fewest", "opener"})
        if reply.kind == DECRYPT:
            assert len(request.body.get("receipts") or request.body["tallies"]) == 3
        elif reply.kind in lines and request.body["form"] == "by_site":
            assert sum(each.numel() for each in reply.tensors.values()) <= 12
        else:
            assert len(load_ciphertexts([*reply.tensors.values()])) == len(reply.tensors)

    def floats(content):
        inner = content.values() if isinstance(content, dict) else content if isinstance(content, list) else ()
        return {content} if isinstance(content, float) else set().union(*map(floats, inner))

    files = b"".join(each.read_bytes() for each in study.study.rglob("*") if each.is_file())
    replies = [reply for exchanges in study.transcript.values() for _, reply in exchanges]
    readable = files + b"".join(each.to_bytes() for each in replies if each.kind in in_the_clear)
    south = {line["kind"]: line for line in study.sent("south") if line["encrypted"]}
    summary = south["summary"]["content"]["summary"]["columns"]["Y"]
    own = {summary["mean"], summary["variance"], *south["round"]["content"]["losses"].values()}
    own |= floats(south["holdout"]["sums"]["likelihood"])
    spellings = [form for each in own for form in (repr(each).encode(), np.float64(each).tobytes())]
    assert len(own) > 3 and not [each for each in spellings if each in readable]
    pooled = [
        each["mean"] for each in json.loads((study.study / "schema.json").read_text())["columns"] if "mean" in each
    ]
    assert repr(pooled[0]).encode() in readable
    assert not [part for part in json.loads(Path(key).read_text()).values() if part[-40:].encode() in readable]


def test_a_site_decrypts_only_a_true_sum_over_enough_sites(consortium, key):
    sites = consortium(tables((60, 60, 60)), key=key)
    transcript = sites.record()
    sites.launch("T -> Y", *SHORT)
    rounds = {site: [reply for _, reply in each if reply.kind == ROUND] for site, each in transcript.items()}
    north, south, west = (each[1] for each in rounds.values())

    def decrypt(summed, named, site="north"):
        total = add([load_ciphertexts([*each.tensors.values()]) for each in summed])
        body = {"task": sites.result["task"], "receipts": [each.body["receipt"] for each in named]}
        reply = Message.from_bytes(sites.call(site, Message(DECRYPT, body, dict(enumerate(total))).to_bytes()))
        return reply.body["reason"] if reply.kind == REFUSED else reply.kind

    assert decrypt([north, south, west], [north, south, west]) == DECRYPT
    assert "this is over 1" in decrypt([south], [south])
    assert "this is over 1" in decrypt([south, south], [south, south])
    assert "different requests" in decrypt([south, rounds["west"][2]], [south, rounds["west"][2]])
    assert "no holder of its `key`" in decrypt([south, west], [south, replace(west, body={"receipt": "made up"})])
    sites.set_policy("west", key=key, fewest_sites=3)
    assert "over 3 different sites" in decrypt([north, south], [north, south], "west")
    assert "isn't the sum that its receipts name" in decrypt([south], [north, south, west])
    assert "retired" in decrypt([north, south, west], [north, south, west])


def test_a_site_follows_only_the_sites_own_agreement_and_one_start_of_a_round(consortium, key):
    sites = consortium(tables((60, 60)), key=key)

    def reweighting(request):
        message = Message.from_bytes(request)
        if "0" in message.body.get("decisions", ()):
            message.body["decisions"]["0"]["agreed"]["sites"]["south"]["rows"] = 10**9
        return sites.call("north", message.to_bytes())

    def repeating(request):
        if in_round(request, 1):
            sites.call("north", request)
            message = Message.from_bytes(request)
            request = replace(message, tensors={name: 0 * each for name, each in message.tensors.items()}).to_bytes()
        return sites.call("north", request)

    for transport, reason in ((reweighting, "isn't the one that a site worked out"), (repeating, "from other weights")):
        sites.transports["north"] = transport
        with pytest.raises(PolicyError, match=reason):
            sites.launch("T -> Y", *SHORT, folder=transport.__name__)


def test_it_survives_the_loss_of_the_decrypting_site_and_a_resumed_study(consortium, key):
    sites, lost, back = consortium(tables((60, 80, 100)), key=key), [], threading.Event()

    def failing(request):
        if lost and Message.from_bytes(request).kind in (ROUND, DECRYPT):
            back.wait()
        return sites.call("north", request)

    def log(record):
        if record["round"] == 0:
            lost.append(True)
            sites.roster.limits = sites.roster.limits.model_copy(update={"patience": 2})
        if record["round"] == 1:
            back.set()
            raise KeyboardInterrupt

    sites.transports["north"] = failing
    with pytest.raises(KeyboardInterrupt):
        sites.launch("T -> Y", *SHORT, ALIKE, log=log)
    sites.restart("north")
    result = sites.launch("T -> Y", *SHORT, ALIKE)
    assert [len(each["sites"]) for each in result["rounds"]] == [3, 0, 3, 3]
    assert any("no sum of the round was opened" in each for each in sites.warnings)
    torch.testing.assert_close(weights(sites.run("south"), "south"), weights(sites.run("north"), "north"))


def test_a_round_that_a_site_misses_gives_the_plain_average_of_the_others(consortium, key):
    sites = consortium(tables((60, 80, 100)), key=key)
    sites.transports["west"] = lambda request: b"" if in_round(request, 1) else sites.call("west", request)
    result, secure = sites.launch("T -> Y", *SHORT, ALIKE), weights(sites.run("south"), "south")
    assert [len(each["sites"]) for each in result["rounds"]] == [3, 2, 3, 3]
    sites.launch("T -> Y", "federation.tuning_rounds=0", ALIKE, folder="plain")
    torch.testing.assert_close(secure, weights(sites.run("south"), "south"), atol=1e-4, rtol=0)


def test_the_coordinator_neither_reads_the_sums_of_growth_nor_chooses_its_terms(consortium, key):
    sites = consortium(tables((60, 80, 100)), key=key)
    transcript = sites.record()
    sites.launch("W -> Y\nT -> Y", *SHORT)
    pairs = transcript["north"]
    opened = [reply for (before, _), (_, reply) in pairwise(pairs) if before.kind == "growth"]
    assert opened and all(each.kind == DECRYPT and "sealed" in each.body and not each.tensors for each in opened)

    def narrowing(request):
        message = Message.from_bytes(request)
        for each in (each for each in message.body.get("decisions", {}).values() if each["type"] == "grown"):
            each["fits"][0]["terms"][-1] = [["W", 0, "above", 2.5]]
        return sites.call("south", message.to_bytes())

    sites.transports["south"] = narrowing
    with pytest.raises(PolicyError, match="aren't those that a site chose"):
        sites.launch("W -> Y\nT -> Y", *SHORT, folder="narrowed")


def test_the_exact_counts_of_a_label_reach_the_sites_and_not_the_coordinator(consortium, key):
    random = np.random.default_rng(0)
    ward = np.repeat(np.arange(70), counts := random.integers(16, 24, 70))
    table = pd.DataFrame({"W": [f"w{each:02}" for each in ward], "Y": ward % 3 + random.normal(size=len(ward))})
    table["X"] = random.normal(size=len(ward))
    sites = consortium({"north": table[::2], "south": table[1::2]}, key=key)
    transcript = sites.record()
    sites.launch("W -> Y\nX -> Y", *SHORT)

    def information(content):
        inner = content.values() if isinstance(content, dict) else content if isinstance(content, list) else ()
        own = [content["information"]] if isinstance(content, dict) and "precision" in content else []
        return own + [each for part in inner for each in information(part)]

    carried = [
        each for pairs in transcript.values() for pair in pairs for one in pair for each in information(one.body)
    ]
    assert carried and not any(carried)
    for site in sites.sites.values():
        (fit,) = (each for key, each in site._current.sites.proxies.fits.items() if key.column == "Y")
        assert [each.information for each in fit.varying if each.label and not each.term] == [counts.tolist()]


def test_all_passes_of_the_search_are_over_the_same_sites(consortium, key, monkeypatch):
    sites, opened, passes = consortium(tables((60, 80, 100)), key=key), SecureRemote._opened, []

    def losing_west(self, statistic, among):
        if statistic.name != "growth":
            return opened(self, statistic, among)
        passes.append(statistic)
        found, over = opened(self, statistic, among[:2] if passes[1:] else among)
        return found, over if admits_it else among

    monkeypatch.setattr(SecureRemote, "_opened", losing_west)
    admits_it = False
    with pytest.raises(PolicyError, match="aren't all over the same sites"):
        sites.launch("W -> Y\nT -> Y", *SHORT)
    passes.clear()
    admits_it, transcript = True, sites.record()
    sites.launch("W -> Y\nT -> Y", *SHORT, folder="afresh")
    brought = [bool(request.body["sealed"]) for request, _ in transcript["north"] if request.kind == GROW]
    assert brought[:4] == [False, True, False, True] and all(brought[4:]) and passes[2] == passes[0]


def test_a_weighted_trial_in_clusters_is_checked_and_declared_at_the_sites(consortium, key):
    made = {site: villages(seed, 3 if site == "west" else 1, 150, 3) for seed, site in enumerate(TABLES)}
    sites = consortium({site: each.assign(w=1 + each.index % 2) for site, each in made.items()}, key=key)
    sites.launch("X -> Y\nT -> Y", *SHORT, "dataset.cluster=village", "dataset.weights=w", "dataset.randomized=[T]")
    assert [(each.code, each.sites) for each in sites.warnings] == [("mechanism_differs", ("west",))]
    assert "assigned at random" in sites.run("north").effect("T", "Y").assumptions[0]


def test_a_discovered_graph_and_a_warning_about_one_site(consortium, key):
    a, b, rest = np.random.default_rng(0).normal(size=(3, 900))
    table = pd.DataFrame({"a": a, "b": b, "c": a + b + rest})
    sites = consortium({"north": table[:300], "south": table[300:600], "west": table[600:]}, key=key, discovery=True)
    sites.launch(None, *SHORT, "anchored.error_variance=0")
    assert (sites.study / "graph.txt").read_text().strip().splitlines() == ["a -> c", "b -> c"]
    sites.set_table("west", table[600:].assign(a=1000 * table["a"]))
    sites.launch("a -> c", *SHORT, folder="named")
    assert any('times as large at "west"' in each for each in sites.warnings)
    sites.set_policy("west", key=key, checks=False)
    sites.launch("a -> c", *SHORT, folder="units")
    assert [each.code for each in sites.warnings if "west" in each] == ["unchecked"]  # which says nothing of its rows
    assert any('amiss in "a"' in each for each in sites.warnings)
    assert any("Warning" in each and '"west"' in each for each in sites.consoles["north"])


def test_what_cannot_be_hidden_is_refused(consortium, key, tmp_path_factory):
    made = tables((60, 60, 60))
    sites = consortium(made | {site: made[site].drop(columns="W") for site in ("south", "west")}, key=key)
    with pytest.raises(ConfigError, match='mechanism of "W" are recorded at 1'):
        sites.launch("W -> Y", *SHORT)
    with pytest.raises(ConfigError, match="site_fraction=1"):
        sites.launch("T -> Y", *SHORT, "federation.site_fraction=0.7")
    write_key(other := tmp_path_factory.mktemp("other") / "sites.key")
    for policy, error, reason in (
        ({"key": key, "fewest_sites": 4}, DeploymentError, "must be over 4 sites"),
        ({"key": str(other)}, DeploymentError, "don't hold the same key"),
        ({}, PolicyError, "has no `key`"),
    ):
        sites.set_policy("west", **policy)
        with pytest.raises(error, match=reason):
            sites.launch("T -> Y", *SHORT)
    sites.set_policy("west", key=key, secure_aggregation=True)
    with pytest.raises(PolicyError, match="only studies with secure aggregation"):
        sites.launch("T -> Y")
    write_key(sites.folder / "west" / "came with the kit.key")
    sites.set_policy("west", key="came with the kit.key")
    with pytest.raises(ConfigError, match="keep the key outside the kit"):
        Policy.read(sites.folder / "west")


def test_of_a_sites_log_the_coordinator_gets_only_what_planning_says(consortium, key, monkeypatch):
    def noisy(*arguments):
        logging.getLogger("fedcm_lightning.tables").warning("MARKER")
        return settle(*arguments)

    settle = planning.settle
    monkeypatch.setattr(planning, "settle", noisy)
    sites = consortium(tables((60, 60, 60)), key=key)
    sites.launch("T -> Y", SECURE, "check_only=true")
    assert sites.said.count("Shared mechanisms: T, Y.") == 1 and "MARKER" not in str(sites.said)
    consoles = [line for each in sites.consoles.values() for line in each]
    assert "MARKER" in consoles and "Shared mechanisms: T, Y." not in consoles

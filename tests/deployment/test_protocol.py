import shutil
import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load, save

from benchmarks.discovery_cases import confounded
from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.deployment.messages import REFUSED, ROUND, Message
from fedcm_lightning.deployment.participation import Participation
from fedcm_lightning.errors import DeploymentError, PolicyError, QueryError, RunFolderError
from fedcm_lightning.models.terms import padded_alike

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "W -> T\nW -> Y\nT -> Y\nG -> T\nG -> Y"
ALIKE = "federation.site_effects=none"  # a site relearns its own terms from the last average if it has missed rounds
PRIVATE = (
    "privacy.epsilon=3",
    "dataset.types={W:{type:bounded,low:-6,high:6},Y:{type:bounded,low:-30,high:30},T:binary,G:[a,b,c]}",
)


def tables(sizes=(300, 120, 450)):
    random, made = np.random.default_rng(0), {}
    for site, rows in zip(("north", "south", "west"), sizes, strict=False):
        w, g = random.normal(size=rows), random.choice(["a", "b", "c"], rows)
        t = (w + random.normal(size=rows) > 0).astype(int)
        made[site] = pd.DataFrame({"W": w, "G": g, "T": t, "Y": 2 * t + w**2 + (g == "a") + random.normal(size=rows)})
    return made


def weights(run, site):
    proxies = run._trained.site(site).proxies
    return {(key.column, name): each for key, proxy in proxies.items() for name, each in proxy.named_parameters()}


def assert_as_simulated(sites, graph, *overrides, atol=1e-4):
    simulated, _, _ = pipeline.train(pipeline.prepare(sites.config(graph, *overrides), sites.tables))
    for site in sites.tables:
        deployed, alike = weights(sites.run(site), site), weights(simulated, site)
        for key in (key for key in alike if ".grown." in key[1]):  # side by side, the sites' own terms are padded
            deployed[key], _ = padded_alike([deployed[key], alike[key]])
        torch.testing.assert_close(deployed, alike, atol=atol, rtol=0)


def in_round(request, number, stage="proxies"):
    message = Message.from_bytes(request)
    return message.kind == ROUND and (message.body["stage"], message.body["round"]) == (stage, number)


@pytest.mark.parametrize(
    ("overrides", "atol"),
    [
        (["federation.tuning_rounds=0", "federation.rounds=1"], 1e-5),
        (["federation.share=[Y,G]"], 1e-3),
        (["federation.site_fraction=0.5", "federation.algorithm=fedprox", ALIKE], 1e-3),
        (["federation.share=[]"], 1e-3),
    ],
)
def test_the_proxies_are_the_simulations(consortium, overrides, atol):
    sites = consortium(tables()).select_as_simulated()
    sites.launch(GRAPH, *overrides)
    assert_as_simulated(sites, GRAPH, *overrides, atol=atol)


@pytest.mark.parametrize("share", ["all", "[base]"])
def test_a_block_of_covariates_is_trained_as_in_the_simulation(consortium, share):
    sites, graph = consortium(tables((300, 120))).select_as_simulated(), "base = W, G\nbase -> T -> Y\nbase -> Y"
    sites.launch(graph, f"federation.share={share}")
    assert_as_simulated(sites, graph, f"federation.share={share}", atol=1e-3)


def test_restarts_of_a_site_and_of_the_coordinator_change_nothing(consortium):
    sites, share = consortium(tables()).select_as_simulated(), ["federation.share=[Y]", ALIKE]

    def crash(record):
        if (record["stage"], record["round"]) == ("proxies", 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sites.launch(GRAPH, *share, log=crash)
    with pytest.raises(RunFolderError, match="other settings"):
        sites.launch(GRAPH, *share, "seed=1")
    sites.restart("south")
    sites.launch(GRAPH, *share)
    rounds = [
        (each["content"]["stage"], each["content"]["round"])
        for each in sites.sent("south")
        if "round" in each["content"]
    ]
    assert rounds == [("tuning", 0), ("tuning", 1), *(("proxies", each) for each in range(4))]
    assert_as_simulated(sites, GRAPH, *share, atol=1e-3)


def test_a_slow_site_is_waited_for_once_and_then_rejoins(consortium):
    sites, wake = consortium(tables()), threading.Event()

    def slow(request):
        if in_round(request, 1):
            wake.wait()
        return sites.call("south", request)

    sites.transports["south"] = slow

    def log(record):
        sites.roster.limits = sites.roster.limits.model_copy(update={"patience": 3 if record["round"] == 0 else 600})
        if record["round"] == 3:
            wake.set()

    finished = sites.launch(GRAPH, "federation.tuning_rounds=0", ALIKE, log=log)
    assert [each["missing"] for each in sites.result["rounds"]] == [{}, *[{"south": "no answer"}] * 3]
    assert sum('"south" has not answered' in each for each in sites.said) == 1
    assert finished["finished"] == list(sites.tables)
    assert any('"south" had no part in 3 of the 4 rounds' in each for each in sites.run("north").warnings)
    torch.testing.assert_close(weights(sites.run("south"), "south"), weights(sites.run("west"), "west"))


SPOILERS = {
    "NaN": lambda reply: replace(reply, tensors={name: each * torch.nan for name, each in reply.tensors.items()}),
    "wrong shape": lambda reply: replace(reply, tensors={name: each[..., :0] for name, each in reply.tensors.items()}),
    "row count": lambda reply: replace(reply, body=reply.body | {"rows": 10**9}),
    "negative second moment": lambda reply: replace(
        reply, tensors={name: -each for name, each in reply.tensors.items()}
    ),
    "malformed": lambda reply: replace(reply, body={}),
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_a_bad_update_is_rejected_and_named(consortium, fault):
    sites = consortium(tables((60, 60)))

    def spoiling(request):
        reply = sites.call("south", request)
        return SPOILERS[fault](Message.from_bytes(reply)).to_bytes() if in_round(request, 1) else reply

    sites.transports["south"] = spoiling
    sites.launch("T -> Y", "federation.tuning_rounds=0")
    (note,) = [each for each in sites.warnings if "had no part" in each]
    assert '"south" had no part in 1 of the 4 rounds (rejected' in note
    assert fault in note
    assert np.isfinite(sites.run("south").effect("T", "Y").estimate)


def test_a_site_with_an_impossible_summary_is_left_out(consortium):
    sites = consortium(tables((60, 60)))
    impossible = Message("summary", {"summary": {"rows": -4, "columns": {}, "repeated": 0}}).to_bytes()
    sites.transports["south"] = lambda request: (
        impossible if Message.from_bytes(request).kind == "summary" else sites.call("south", request)
    )
    with pytest.raises(DeploymentError, match=r'"south": rejected: its row count, -4'):
        sites.launch("T -> Y", "deployment.min_sites=2")
    assert sites.launch("T -> Y")["finished"] == ["north"]
    assert any('"south"' in each for each in sites.run("north").warnings)


@pytest.mark.parametrize(
    ("policy", "graph", "reason"),
    [
        ({"share": ["T"]}, GRAPH, 'mechanism of "G", "W", "Y"'),
        ({"share": ["T"]}, "T = W, G", 'mechanism of "G", "W"'),
        ({"columns": ["T", "Y"]}, GRAPH, 'read "G", "W"'),
        ({}, None, "covariances for discovery"),
        ({"smallest_count": 200}, GRAPH, "smallest count is 200"),
        ({"budget": {"epsilon": 1, "delta": 1e-5}}, GRAPH, "only studies with differential privacy"),
    ],
)
def test_a_study_beyond_the_policy_is_refused_before_anything_is_sent(consortium, policy, graph, reason):
    sites = consortium({"south": tables()["south"]}, **policy)
    with pytest.raises(PolicyError, match=f'site "south" refuses the study: .*{reason}'):
        sites.launch(graph)
    assert [each["kind"] for each in sites.sent("south")] in (["refused"], ["offer", "refused"])


def test_the_policy_holds_against_a_coordinator_that_changes_the_study(consortium):
    sites = consortium(tables((60,)), share=["T"])

    def widening(request):
        message = Message.from_bytes(request)
        if "0" in message.body["decisions"]:
            message.body["decisions"]["0"]["agreed"]["shared"].append("Y")
        return sites.call("north", message.to_bytes())

    sites.transports["north"] = widening
    with pytest.raises(PolicyError, match='mechanism of "Y"'):
        sites.launch("T -> Y", "federation.share=[T]")


@pytest.mark.parametrize("side", ["request", "reply"])
def test_parties_of_different_releases_stop_before_anything_is_sent(consortium, side):
    sites = consortium(tables((60,)))

    def unnumbered(payload):
        """As release 0.1.0 wrote its messages."""
        return save({name: each for name, each in load(payload).items() if name != "version"})

    sites.transports["north"] = {
        "request": lambda request: sites.call("north", unnumbered(request)),
        "reply": lambda request: unnumbered(sites.call("north", request)),
    }[side]
    with pytest.raises(PolicyError, match=r"release 0\.1\.0 \(protocol 1\)"):
        sites.launch(GRAPH)
    assert [each["kind"] for each in sites.sent("north")] in (["refused"], ["offer"])


def test_a_marker_in_one_row_stays_at_its_site(consortium):
    planted = tables()
    planted["south"].loc[7, ["G", "Y"]] = "MARKER", 7.654321
    sites = consortium(planted)
    sites.launch(GRAPH)
    kit = sites.folder / "south"
    payloads = [each.read_bytes() for each in (kit / "sent").iterdir()]
    assert len(payloads) == len({each["sha256"] for each in sites.sent("south")})
    markers = [b"MARKER", b"7.654321", np.float32(7.654321).tobytes(), np.float64(7.654321).tobytes()]
    assert not [marker for marker in markers for each in payloads if marker in each]
    assert any('"G" is taken as missing in 1 of' in each for each in sites.run("south").warnings)


def test_an_error_that_quotes_a_cell_stays_at_its_site(consortium):
    planted = tables((60,))
    planted["north"]["Y"] = ["MARKER", *planted["north"]["Y"][1:]]
    sites = consortium(planted)
    with pytest.raises(DeploymentError, match='Site "north" can\'t join: it failed with a DataError') as raised:
        sites.launch("T -> Y")
    assert "MARKER" in sites.consoles["north"][-1]
    assert "MARKER" not in f"{raised.value} {sites.sent('north')}"


def test_discovery_missing_columns_and_missing_cells(consortium):
    a, b, rest = np.random.default_rng(0).normal(size=(3, 600))
    table = pd.DataFrame({"a": a, "b": b, "c": a + b + rest})
    sites = consortium({"north": table[:300], "south": table[300:]}, discovery=True)
    sites.launch(None, "anchored.error_variance=0")
    assert (sites.study / "graph.txt").read_text().strip().splitlines() == ["a -> c", "b -> c"]
    table[300:].drop(columns="b").assign(a=table["a"].mask(table["c"] > 2)).to_csv(sites.folder / "south" / "table.csv")
    sites.launch("a -> c\nb -> c", "federation.rounds=30", folder="second")
    assert sites.run("south").effect("b", "c", values=(0, 1)).estimate == pytest.approx(1, abs=0.25)


def test_a_deployed_answer_covers_the_rivals_of_a_discovered_graph(consortium):
    sites = consortium(dict(zip(("north", "south"), confounded(0), strict=True)), discovery=True, answers=True)
    asked = ["query.treatment=X", "query.outcome=Y", "query.values=[0,1]"]
    sites.launch(None, "anchored.tiers=[[A,B],[X],[Y]]", "anchored.error_variance=0", *asked)
    assert sites.effect.interval[0] < 0 < 0.5 < sites.effect.estimate
    assert sites.run("north").effect("X", "Y", (0, 1)).interval[0] < 0


def test_critics_are_averaged_too(consortium):
    sites = consortium(tables((60, 60)))
    sites.launch("T -> Y", "objective=wgan", "critics.steps=10")
    torch.testing.assert_close(weights(sites.run("north"), "north"), weights(sites.run("south"), "south"))


def test_a_private_study_is_charged_once_and_never_releases_twice(consortium):
    sites, requests = consortium(tables((300, 300)), budget={"epsilon": 5, "delta": 1e-4}), []

    def recording(request):
        requests.append((request, sites.call("north", request)))
        return requests[-1][1]

    sites.transports["north"] = recording
    with pytest.raises(QueryError):
        sites.launch(GRAPH, *PRIVATE, "query.treatment=T", "query.outcome=Z")
    sites.set_policy("south", share=[])
    with pytest.raises(PolicyError):
        sites.launch(GRAPH, *PRIVATE, folder="refused")
    assert not (sites.state("north").folder / "spent").exists()

    sites.set_policy("south")
    sites.launch(GRAPH, *PRIVATE)
    kinds = [Message.from_bytes(reply).kind for _, reply in requests]
    assert [each for each in kinds if each not in ("offer", "consent")] == [
        *("summary", "withheld", "counts", *["round"] * 4, "finish", "close")
    ]
    assert all(not each["content"].get("losses") for each in sites.sent("north"))
    assert sites.run("north").effect("T", "Y").method == "doubly robust"
    sites.restart("north")
    assert all(sites.call("north", request) == reply for request, reply in requests[kinds.index("summary") :])

    shutil.rmtree(sites.folder / "north" / "runs")
    agreed = Message.from_bytes(requests[kinds.index("counts")][0]).body["decisions"]["0"]
    last = Message.from_bytes(requests[kinds.index("finish") - 1][0])
    first = last.body | {"journal": [""], "decisions": {"0": agreed}}
    for beyond in (
        replace(last, body=first | {"round": 4}),
        replace(last, body=first | {"stage": "tuning", "round": 9}),
        replace(last, body=first | {"decisions": {"0": agreed | {"graph": "W -> Y\nT -> Y\nG -> Y"}}}),
        replace(last, kind="held_out", body=first | {"arguments": {}}),
        replace(last, kind="rows_near", body=first | {"arguments": {"settings": [{}]}}),
    ):
        sites.restart("north")
        assert Message.from_bytes(sites.call("north", beyond.to_bytes())).kind == REFUSED
    with pytest.raises(PolicyError, match="has epsilon 2 left, and the study asks for 3"):
        sites.launch(GRAPH, *PRIVATE, folder="second")


def test_the_private_folder_of_a_small_site_answers_doubly_robustly(consortium):
    sites = consortium(tables((200, 600)), budget={"epsilon": 5, "delta": 1e-4})
    sites.launch(GRAPH, *PRIVATE)
    effect = sites.run("north").effect("T", "Y")
    assert effect.method == "doubly robust" and 1 < effect.interval[0] < 2 < effect.interval[1] < 3


def test_a_site_trains_on_one_thread(consortium, monkeypatch):
    seen, train = set(), Participation.round
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(Participation, "round", lambda *given: seen.add(torch.get_num_threads()) or train(*given))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        consortium(tables((60,))).launch(GRAPH)
    finally:
        torch.set_num_threads(before)
    assert seen == {1}

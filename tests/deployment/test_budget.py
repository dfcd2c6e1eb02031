"""Under a budget, what a coordinator can observe depends on the rows only through the noisy releases."""

import json
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch

from fedcm_lightning.deployment.messages import REFUSED, Message
from fedcm_lightning.errors import FedcmError, QueryError
from fedcm_lightning.privacy.gradients import NoisyGradients
from tests.deployment.conftest import Consortium
from tests.deployment.test_protocol import in_round, tables
from tests.privacy.test_private_answers import ASKED, BINARY, binary_tables

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "G -> T -> Y\nW -> T\nW -> Y"
SHORT = ["privacy.epsilon=3", "federation.rounds=2", "federation.share=[T,Y]"]
ROWS = tables((80,))["north"].assign(W=lambda each: (60 + 10 * each["W"]).round())
EXTREME = {"W": 97, "G": "rare disease", "T": "refused", "Y": 1e30}


def types(high=100, labels="a,b,c"):
    return f"dataset.types={{W:{{type:count,high:{high}}},Y:{{type:bounded,low:-9,high:9}},T:binary,G:[{labels}]}}"


@pytest.fixture(scope="module")
def neighbours(tmp_path_factory):
    """Two sites whose tables differ in one extreme row, which stands where a header might."""
    with_row = pd.concat([pd.DataFrame([EXTREME]), ROWS])
    return [
        Consortium(tmp_path_factory.mktemp("site"), {"north": each}, answers=True, discovery=True)
        for each in (ROWS, with_row)
    ]


def outline(content):
    """All but the numbers that carry noise."""
    if isinstance(content, dict):
        return {key: outline(each) for key, each in content.items()}
    return [*map(outline, content)] if isinstance(content, list) else 0 if type(content) in (int, float) else content


def transcript(sites, graph, overrides, change=lambda request: None):
    replies, folder = [], f"study{len([*sites.folder.glob('study*')])}"

    def recording(request):
        change(message := Message.from_bytes(request))
        replies.append(Message.from_bytes(reply := sites.call("north", message.to_bytes())))
        return reply

    sites.transports["north"] = recording
    with suppress(FedcmError):
        sites.launch(graph, *SHORT, *overrides, folder=folder)
    return [(each.kind, outline(each.body), {n: t.shape for n, t in each.tensors.items()}) for each in replies]


@pytest.mark.parametrize(
    "overrides",
    [[types(high), "check_only=true"] for high in (1, 60, 96, 97, 1e9)]
    + [[types(labels=labels), "check_only=true"] for labels in ("x,y", "a,b,c,rare disease")]
    + [[types(96)], [types(97), "federation.lr=1e30"], [types(), "latents.lr=1e30", "objective=hybrid"]],
    ids=" ".join,
)
def test_one_extreme_row_changes_nothing_but_the_noisy_numbers(neighbours, overrides):
    first, second = (transcript(each, GRAPH, overrides) for each in neighbours)
    assert first == second
    assert first[1][0] == "summary" and not {"failed", "refused"} & {kind for kind, _, _ in first}


@pytest.mark.parametrize(
    ("graph", "overrides"),
    [
        (GRAPH, [types(), "query.treatment=T", "query.outcome=Y"]),
        (
            "G -> D",
            ["dataset.types={G:[a,b,c],D:{type:survival,time:Y,event:T,until:3,causes:[1]}}", "federation.share=[D]"],
        ),
        (None, [types(), "graph.columns=[W,Y]", "check_only=true"]),
    ],
    ids=["answer", "survival", "discovery"],
)
def test_nor_does_it_change_an_answer_a_survival_time_or_discovery(neighbours, graph, overrides, monkeypatch):
    monkeypatch.setattr("fedcm_lightning.estimators.private._clip", lambda *given: 5.0)  # the rows are too few for one
    first, second = (transcript(each, graph, overrides) for each in neighbours)
    assert first == second and not {"failed", "refused"} & (kinds := {kind for kind, _, _ in first})
    assert {GRAPH: "score_sums", "G -> D": "close", None: "cross_products"}[graph] in kinds


@pytest.mark.parametrize("secure", [False, True])
def test_the_study_answers_one_question_within_its_budget(consortium, secure):
    sites, requests = consortium(binary_tables(), secure=secure, answers=True), {}

    def recording(request):
        requests[Message.from_bytes(request).kind] = request
        return sites.call("north", request)

    sites.transports["north"] = recording
    longer = ["federation.rounds=6", "federation.local_steps=6"]
    sites.launch("V -> T -> Y\nV -> Y", "privacy.epsilon=3", BINARY, *ASKED, *longer, "report=true")
    low, high = json.loads((sites.study / "effect.json").read_text())["interval"]
    assert (low + high) / 2 == pytest.approx(0.1, abs=0.07) and 0.04 < high - low < 0.12
    with pytest.raises(QueryError, match="and no other"):
        sites.finished().effect("V", "Y")
    (again := Message.from_bytes(requests["score_sums"])).body["arguments"]["clip"] *= 2
    assert "changed after" in Message.from_bytes(sites.call("north", again.to_bytes())).body["reason"]


def test_a_restarted_site_keeps_its_terms_and_draws_no_noise_for_past_rounds(consortium, monkeypatch):
    sites, steps, terms = consortium(tables((900, 900))), [], []
    add = NoisyGradients.add

    def counting(noisy):
        steps.append(noisy)
        terms.append(torch.cat([stack.network.site_term.detach().flatten() for stack in noisy.stacks]))
        add(noisy)

    def restarting(request):
        if in_round(request, 1) and Message.from_bytes(request).body["decisions"] == {}:
            kept.append(
                torch.cat(
                    [each.flatten() for each in sites.sites["north"]._current._rounds.proxies.site_terms.values()]
                )
            )
            sites.restart("north")
        return sites.call("north", request)

    monkeypatch.setattr(NoisyGradients, "add", counting)
    sites.transports["north"], kept = restarting, []
    sites.launch(GRAPH, *SHORT, types().replace("count,high:100", "bounded,low:-5,high:5"))
    assert len(steps) == 2 * 2 * 2 and len(set(steps)) == 3  # sites, rounds and steps; one site was built twice
    assert kept[0].any() and any(torch.equal(kept[0], each) for each in terms)


def test_a_column_named_like_a_cell_finds_no_other_header(neighbours):
    declared = "dataset.types={refused:binary,Y:binary,rare_disease:binary}"
    graph, overrides = "refused -> Y\nrare_disease -> Y", [declared, "federation.share=[]", "check_only=true"]
    first, second = (transcript(each, graph, overrides) for each in neighbours)
    assert first == second and [*first[1][1]["summary"]["columns"]] == ["Y"]


@pytest.mark.parametrize("change", [{"std": 1e-40}, {"mean": 1e39}])
def test_a_schema_other_than_the_declared_one_is_refused(neighbours, change):
    def rescale(request):
        for column in request.body["decisions"].get("0", {"agreed": {"columns": []}})["agreed"]["columns"]:
            column |= change if column["name"] == "W" else {}

    first, second = (transcript(each, GRAPH, [types()], rescale) for each in neighbours)
    assert first == second and first[-1][0] == REFUSED


def test_a_site_whose_own_model_fails_says_so_only_on_its_console(neighbours, monkeypatch):
    sites = neighbours[0]
    usual = transcript(sites, GRAPH, [types()])
    monkeypatch.setattr("fedcm_lightning.federation.sites.Sites.finish", lambda *given: 1 / 0)
    assert transcript(sites, GRAPH, [types()]) == usual
    assert any("ZeroDivisionError" in each for each in sites.consoles["north"])
    monkeypatch.undo()
    sites.restart("north")
    sites.launch(GRAPH, *SHORT, types(), folder=sites.study.name)
    assert np.isfinite(sites.run("north").effect("T", "Y").estimate)


def test_the_site_is_told_what_was_changed_and_the_study_if_the_noisy_counts_show_it(consortium):
    rows = tables((3000,))["north"]
    sites = consortium({"north": rows.assign(W=60 + 10 * rows["W"].round(1))})
    sites.launch(GRAPH, *SHORT, types(high=60, labels="a,b,c"))
    above = (rows["W"].round(1) > 0).sum()
    assert any(f'"W": {above:,} cells lie outside' in each for each in sites.run("north").warnings)
    assert any('of "W"' in each and "outside the declared" in each for each in sites.warnings)
    assert f"{above:,} cells" not in json.dumps([sites.sent("north"), sites.warnings])
    assert not any('"G"' in each and "outside the declared" in each for each in sites.warnings)

"""Under a budget, what a coordinator can observe depends on the rows only through the noisy releases."""

import json
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.deployment.messages import REFUSED, Message
from fedcm_lightning.errors import FedcmError
from tests.deployment.conftest import Consortium
from tests.deployment.test_protocol import tables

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
    return [Consortium(tmp_path_factory.mktemp("site"), {"north": each}) for each in (ROWS, with_row)]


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

import base64
import csv
import json
import re
import warnings
from dataclasses import replace
from html import escape, unescape
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import fedcm_lightning as fedcm
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.graph import ADMG, PartialGraph
from fedcm_lightning.report import publish
from fedcm_lightning.report.drawing import draw_graph
from fedcm_lightning.report.fit import GoodnessOfFit
from fedcm_lightning.run.loggers import open_loggers

DOSE, SITE, LABEL = "$\\dose_$ 量", '=<script>"x",', "<b>$\\a$"
NOTE = fedcm.Finding("note", "A <i>note</i> & more.")


@pytest.fixture(scope="module")
def tables():
    random = np.random.default_rng(0)

    def table(rows):
        columns = {"T": random.choice([LABEL, "no"], rows), DOSE: random.normal(5000, 100, rows)}
        return pd.DataFrame(columns).assign(Y=random.integers(2, size=rows))

    return {SITE: table(300), "south": table(100).drop(columns=DOSE)}


@pytest.fixture(scope="module")
def run(tables, quick):
    graph = ADMG(directed=[("T", "Y"), (DOSE, "Y")])
    with warnings.catch_warnings(action="ignore", category=fedcm.FedcmWarning):
        return fedcm.fit(tables, graph, seed=0, overrides=quick)


@pytest.fixture(scope="module")
def published(run, tmp_path_factory):
    folder, effect = tmp_path_factory.mktemp("report"), run.effect("T", "Y")
    bounded = replace(
        effect, estimate=None, identifiable=False, bounds=(-0.25, 0.75), warnings=(fedcm.Finding("wide", "Wide."),)
    )
    bounded = replace(bounded, orientations={"A -> B": replace(effect, identification="One way.")})
    quiet = dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info"), True)
    options = {"name": "wandb", "project": "test", "offline": True, "settings": quiet}
    with open_loggers(run._trained.settings.model_copy(update={"logger": options}), {}, folder) as loggers:
        publish(fedcm.Run(run._trained, {}, [NOTE]), [effect, bounded], folder / "report.html", loggers)
    return folder, effect, (folder / "report.html").read_text(encoding="utf-8")


def drawings(page):
    return [base64.b64decode(each) for each in re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)]


def test_the_page_has_the_answers_and_the_warnings(published):
    _, effect, page = published
    for text in (effect.summary, effect.identification, NOTE, "Wide.", "-0.25 to 0.75", "if A -> B: One way."):
        assert text in unescape(page)


def test_the_page_counts_missing_cells_and_bytes(run, published):
    sent = sum(record["bytes_sent"] for record in run._trained.history if record["stage"] == "proxies")
    shown = re.search(r"<td>proxies</td>.*<td>([\d.]+)kB</td>", published[2])
    assert float(shown[1]) == pytest.approx(sent / 1000, rel=0.01)
    assert "100 (25.0%)" in published[2]


def test_the_page_loads_nothing_and_names_stay_text(published):
    page = published[2]
    assert not re.search(r"<script|<link|<b>|<i>|https?:|url\(", page)
    assert escape("<script>") in page
    texts = {text for each in drawings(page) for text in ElementTree.fromstring(each).itertext()}
    assert {DOSE, SITE, LABEL} <= texts


def test_metrics_are_logged_by_column_and_site(published):
    folder, effect, _ = published
    with (folder / "metrics.csv").open(encoding="utf-8", newline="") as file:
        (logged,) = csv.DictReader(file)
    assert float(logged["effect/estimate"]) == effect.estimate
    assert float(logged["effect/sites/south/interval_low"]) == effect.sites["south"].interval[0]
    assert float(logged["effect_2/bounds_high"]) == 0.75
    by_site = [float(logged[f"fit/tvd/Y/{site}"]) for site in (SITE, "south")]
    assert float(logged["fit/tvd/Y"]) == pytest.approx(np.mean(by_site))
    assert f"fit/wasserstein/{DOSE}/{SITE}" in logged
    assert f"fit/wasserstein/{DOSE}/south" not in logged


def test_a_distance_is_that_between_the_table_and_the_samples(run, tables):
    generated = run.sample(20_000, site="south", seed=0)
    gap = abs(tables["south"].Y.mean() - generated.Y.mean())
    assert GoodnessOfFit.of(Batched.of(run._trained)).distances["Y"]["south"] == pytest.approx(gap, abs=0.03)


def test_wandb_gets_the_same_figures_and_tables_and_no_row(published, tables):
    folder, _, page = published
    (media,) = folder.glob("wandb/offline-run-*/files/media")
    assert len(list(media.rglob("*.png"))) == len(drawings(page))
    sent = [json.loads(path.read_text(encoding="utf-8")) for path in media.rglob("*.table.json")]
    assert sum(each["columns"] != ["text"] for each in sent) == page.count("<table>")
    assert [NOTE] in [row for each in sent for row in each["data"]]
    text = json.dumps(sent) + page + "".join(each.decode() for each in drawings(page))
    assert not any(str(value)[:7] in text for value in tables[SITE][DOSE])


def test_one_site_alone_gets_a_page_and_the_random_state_stays(run, tmp_path):
    state = torch.get_rng_state()
    publish(fedcm.Run(run._trained.site("south"), {}, []), [], tmp_path / "report.html", [CSVLogger(tmp_path)])
    assert "The checks found nothing" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert torch.equal(state, torch.get_rng_state())


def test_each_kind_of_edge_is_drawn_and_a_large_graph_becomes_a_matrix():
    small = draw_graph(PartialGraph.parse("A -> B; A <-> B; C -- D"), {"A", "B"}).figure.axes[0]
    kinds = {type(arrow.get_arrowstyle()).__name__ for arrow in small.patches}
    assert kinds == {"CurveFilledB", "CurveFilledAB", "Curve"}
    large = draw_graph(PartialGraph.parse(" -> ".join(f"v{index}" for index in range(200))), ())
    assert "first 80 nodes" in large.caption


def test_nothing_is_computed_without_a_page_or_a_logger(run, monkeypatch):
    monkeypatch.setattr(GoodnessOfFit, "of", lambda trained: pytest.fail("the rows were compared"))
    publish(run, [], None)

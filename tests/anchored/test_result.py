import io
import json

import numpy as np
import pytest

import anchored

pytestmark = pytest.mark.filterwarnings("ignore::anchored.DiscoveryWarning")


def test_the_text_has_every_kind_of_line(table):
    table = table.rename(columns={"A": "blood pressure"}).assign(lone=np.random.default_rng(5).normal(size=len(table)))
    assert anchored.discover(table, confounded=[("D", "F")]).to_text().splitlines() == [
        "B -> C",
        "C -> E",
        "D -> C",
        "E -> F",
        "B -- blood pressure",
        "D <-> F",
        "lone",
    ]


@pytest.mark.parametrize(
    "name", ["a#1", "a,b", "a=b", "a;b", 'a "b"', "it's", "a->b", "a <- b", "a--b", "a→b", " a", "a\n", ""]
)
def test_an_unusual_name_is_a_json_string(table, name):
    (line,) = anchored.discover(table[["A"]].set_axis([name], axis=1)).to_text().splitlines()
    assert json.loads(line) == name


def test_labels_that_are_no_text_stay_the_nodes(table):
    result = anchored.discover(table[["A", "B"]].set_axis([10, 2], axis=1), required=[(10, 2)])
    assert list(result.cpdag.edges) == [(10, 2)]


def test_the_plot_shows_the_grid_and_keeps_names_as_text(table):
    name = r"$\notacommand{$"
    result = anchored.discover(table.rename(columns={"A": name}))
    figure = result.plot()
    figure.savefig(io.BytesIO(), format="png")
    graph, edges, score = figure.axes
    texts = [text.get_text() for text in graph.texts]
    assert name in texts
    assert texts.count("") == 5  # one arrow for each edge
    assert list(edges.lines[0].get_ydata()) == list(result.grid["edges"])
    assert list(score.lines[0].get_ydata()) == list(result.grid["score"])

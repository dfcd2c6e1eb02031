import networkx as nx
import numpy as np
import pandas as pd
import pytest
from pgmpy import base, models
from y0.dsl import Variable
from y0.graph import NxMixedGraph

import anchored
import fedcm_lightning as fedcm
from fedcm_lightning.errors import GraphError
from fedcm_lightning.graph import ADMG, PartialGraph, as_partial_graph

CHAIN = [("Z", "X"), ("X", "Y")]
WITH_U = [*CHAIN, ("U", "Z"), ("U", "Y")]
FRONT_DOOR = "Z -> X -> Y; Z <-> Y"
Y0 = NxMixedGraph.from_str_edges(directed=CHAIN, undirected=[("Z", "Y")])


def marked(**attributes):
    graph = nx.DiGraph(WITH_U)
    graph.add_node("U", **attributes)
    return graph


FRONT_DOORS = {
    "text": FRONT_DOOR,
    "ADMG": ADMG.parse(FRONT_DOOR),
    "PartialGraph": PartialGraph.parse(FRONT_DOOR),
    "pairs and a triple": [*CHAIN, ("Z", "<->", "Y")],
    "lines": ("Z -> X -> Y", "Y <-> Z"),
    "edges with data": nx.DiGraph([*CHAIN, ("Y", "Z", {"dir": "both"})]).edges(data=True),
    "dir": nx.DiGraph([*CHAIN, ("Z", "Y", {"dir": "both"})]),
    "flag": nx.DiGraph([("Z", "X", {"bidirected": False}), ("X", "Y"), ("Z", "Y", {"bidirected": True})]),
    "key": nx.MultiDiGraph([*CHAIN, ("Z", "Y", "bidirected", {})]),
    "latent": marked(latent=True),
    "observed": marked(observed="no"),
    "from DOT": nx.nx_pydot.from_pydot(nx.nx_pydot.to_pydot(marked(observed='"no"'))),
    "y0": Y0,
    "y0's latent variable DAG": Y0.to_latent_variable_dag(),
    "pgmpy DAG": base.DAG(WITH_U, latents={"U"}),
    "pgmpy ADMG": base.ADMG(CHAIN, [("Z", "Y")]),
    "pgmpy network": models.DiscreteBayesianNetwork(WITH_U, latents={"U"}),
    "pgmpy SEM": models.SEMGraph(CHAIN, err_corr=[("Z", "Y")]),
}


@pytest.mark.parametrize("form", FRONT_DOORS)
def test_forms_of_the_front_door(form):
    assert as_partial_graph(FRONT_DOORS[form]) == PartialGraph.parse(FRONT_DOOR)
    assert fedcm.identify(FRONT_DOORS[form], "Z", "Y") == fedcm.identify(FRONT_DOOR, "Z", "Y")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (nx.DiGraph(CHAIN).edges, "Z -> X -> Y"),
        (nx.MultiDiGraph(CHAIN * 2).edges, "Z -> X -> Y"),
        (set(CHAIN), "Z -> X -> Y"),
        (zip("ZX", "XY", strict=True), "Z -> X -> Y"),
        (np.array([[0, 1], [1, 2]]), "0 -> 1 -> 2"),
        ([("bmi > 30", "a;b", 0.5)], '"bmi > 30" -> "a;b"'),
        (nx.DiGraph({0: [1], 2: []}), "0 -> 1; 2"),
        (nx.Graph(CHAIN), "Z -- X -- Y"),
        (nx.MultiGraph(CHAIN * 2), "Z -- X -- Y"),
        (nx.MultiDiGraph([("X", "Y"), ("X", "Y", {"type": "bidirected"})]), "X -> Y; X <-> Y"),
        (base.PDAG([("Z", "X")], [("Y", "W")]), "Z -> X; W -- Y"),
        (NxMixedGraph.from_str_edges(["W"], CHAIN, [("A", "B")]), "Z -> X -> Y; A <-> B; W"),
    ],
)
def test_objects_give_the_graph_of_their_text(source, text):
    assert as_partial_graph(source) == PartialGraph.parse(text)


def test_a_path_is_read_as_text_or_as_an_object(tmp_path):
    (tmp_path / "graph.txt").write_text("A -- B")
    for source in (tmp_path / "graph.txt", str(tmp_path / "graph.txt")):
        assert as_partial_graph(source).undirected_edges == (("A", "B"),)


def test_a_discovered_graph_over_numbered_columns():
    noise = np.random.default_rng(0).normal(size=(4, 4000))
    table = pd.DataFrame({0: noise[0], 1: noise[1], 2: noise[:3].sum(axis=0), 3: noise[3]})
    found = anchored.discover(table, method="pc", error_variance=0)
    assert as_partial_graph(found) == PartialGraph.parse("0 -> 2 <- 1; 3")
    assert fedcm.identify(found, 0, 2, given=[1]).query == "P(2 | do(0), 1)"


def test_questions_take_the_graphs_own_nodes():
    assert fedcm.identify(Y0, Variable("Z"), {Variable("Y")}) == fedcm.identify(FRONT_DOOR, "Z", "Y")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nx.DiGraph([("A", "B"), ("B", "A")]), 'cycle: A -> B, B -> A.*dir="none"'),
        (nx.DiGraph([(1, "1")]), 'both called "1"'),
        (nx.DiGraph(), "no observed variable"),
        (base.MAG([("A", "B", "-", ">")]), "MAG"),
        ({"Y": ["X"]}, "not a dict"),
        (nx.to_pandas_adjacency(nx.DiGraph(CHAIN)), "not a DataFrame"),
        (np.triu(np.ones((3, 3), int), 1), "joins a node to itself"),
        (("X", "Y"), "holds no edge"),
        ([("A", "B"), ("A", "B", "C")], "Item 2"),
        ([{"A", "B"}], "Item 1"),
        ([("A", ["B", "C"])], "Item 1"),
        (None, "not a NoneType"),
    ],
)
def test_what_is_no_graph_or_is_ambiguous_is_refused(source, message):
    with pytest.raises(GraphError, match=message):
        as_partial_graph(source)

import copy
import pickle
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from benchmarks.identification import random_graph
from fedcm_lightning.data.synthetic import DiscreteSCM
from fedcm_lightning.errors import GraphError, SharedSetError
from fedcm_lightning.graph import ADMG, agree_on_share, identify, shared_set

FRONT_DOOR = ADMG.parse("Z -> X -> Y; Z <-> Y")
GROUPED = ADMG.parse("baseline = sex, age; baseline -> t -> y; baseline -> y")


def random_graphs(count, size):
    rng = np.random.default_rng(0)
    return [random_graph(rng, size, 0.3, 0.2) for _ in range(count)]


def named_graph(name):
    config = OmegaConf.load(Path(__file__).parents[2] / "conf" / "graph" / f"{name}.yaml")
    assert config.path is None
    return ADMG.parse(config.edges)


def test_the_order_is_topological_and_ignores_how_the_graph_was_written():
    for graph in random_graphs(20, 8):
        shuffled = ADMG.parse("\n".join(reversed(graph.to_text().splitlines())))
        assert (shuffled.nodes, shuffled.latents, shuffled.to_text()) == (graph.nodes, graph.latents, graph.to_text())
        assert all(graph.nodes.index(a) < graph.nodes.index(b) for a, b in graph.directed_edges)
    assert ADMG.parse("d; c -> a; b").nodes == ("b", "c", "a", "d")


def test_relatives():
    assert (FRONT_DOOR.parents("Y"), FRONT_DOOR.children("Z"), FRONT_DOOR.siblings("Z")) == (("X",), ("X",), ("Y",))
    assert (FRONT_DOOR.ancestors("X"), FRONT_DOOR.descendants(["X"])) == ({"Z", "X"}, {"X", "Y"})
    assert FRONT_DOOR.bidirected_edges == (("Z", "Y"),)


def test_surgery():
    assert FRONT_DOOR.without_incoming(["Z"]) == ADMG.parse("Z -> X -> Y")
    assert FRONT_DOOR.without_incoming("X") == ADMG.parse("X -> Y; Z <-> Y")
    assert FRONT_DOOR.subgraph(["Z", "Y"]) == ADMG.parse("Z <-> Y")
    assert GROUPED.subgraph(["baseline", "y"]).all_columns == ("sex", "age", "y")


def test_copies_are_equal_and_edits_do_not_reach_the_graph():
    assert len({GROUPED, copy.deepcopy(GROUPED), pickle.loads(pickle.dumps(GROUPED))}) == 1
    GROUPED.to_sketch().groups.clear()
    assert GROUPED.columns("baseline") == ("sex", "age")


def test_latents_are_cliques_and_not_components():
    graph = ADMG.parse("A <-> B <-> C <-> D <-> B; E")
    assert graph.latents == (("A", "B"), ("B", "C", "D"))
    assert graph.c_components == (("A", "B", "C", "D"), ("E",))


def test_too_many_latents_are_refused():
    pairs = [(f"v{a}", f"v{b}") for a, b in combinations(range(45), 2) if a // 3 != b // 3]
    with pytest.raises(GraphError, match="limit of 20,000 latent"):
        _ = ADMG(bidirected=pairs).latents


def test_the_pillows_factorise_the_exact_joint():
    for seed, graph in enumerate(random_graphs(25, 6)):
        joint = DiscreteSCM.random(graph, {}, seed, latent_levels=2).joint()
        chain = np.ones_like(joint)
        for axis, node in enumerate(graph.nodes):
            others = [index for index, other in enumerate(graph.nodes) if other not in (node, *graph.pillow(node))]
            family = joint.sum(tuple(others), keepdims=True)
            chain *= family / family.sum(axis, keepdims=True)
        np.testing.assert_allclose(chain, joint, atol=1e-12)
    assert [FRONT_DOOR.pillow(node) for node in "ZXY"] == [(), ("Z",), ("Z", "X")]


def test_names_of_groups_and_columns():
    assert [GROUPED.node_of(name) for name in ("age", "baseline", "t")] == ["baseline", "baseline", "t"]
    assert GROUPED.all_columns == ("sex", "age", "t", "y")
    with pytest.raises(GraphError, match='closest: "age"'):
        GROUPED.node_of("Age")
    with pytest.raises(GraphError, match='"age" is a column of the node "baseline"'):
        GROUPED.parents("age")


def test_sharing_follows_the_papers_figure_1():
    assert shared_set(named_graph("fig1a"), ["Y"]) == shared_set(named_graph("fig1b"), ["Y"]) == {"Y"}
    assert shared_set(named_graph("fig1c"), ["Y"]) == {"X", "Y"}
    assert shared_set(named_graph("fig1d"), ["I"]) == {"I", "M"}
    assert named_graph("appendix_a5").c_components == (("Z", "W", "Y"), ("I",))


def test_a_larger_set_is_shared_only_when_accepted():
    assert agree_on_share(FRONT_DOOR, "all", False) == {"Z", "X", "Y"}
    assert agree_on_share(FRONT_DOOR, [], False) == set()
    assert agree_on_share(FRONT_DOOR, ["X"], False) == {"X"}
    assert agree_on_share(FRONT_DOOR, ["Y"], True) == {"Z", "Y"}
    with pytest.raises(SharedSetError, match=r'\[Z, Y\], which adds "Z".*federation.accept_offer=true'):
        agree_on_share(FRONT_DOOR, ["Y"], False)
    with pytest.raises(GraphError, match=r'federation.share: .*"x" \(closest: "X"\)'):
        agree_on_share(FRONT_DOOR, ["x"], True)


def test_naming_one_column_never_shares_the_rest_of_its_group_unasked():
    assert agree_on_share(GROUPED, ["age", "sex"], False) == agree_on_share(GROUPED, ["age"], True) == {"baseline"}
    with pytest.raises(SharedSetError, match='adds "baseline"'):
        agree_on_share(GROUPED, ["age"], False)


@pytest.mark.parametrize(
    ("name", "treatment", "outcome", "identifiable"),
    [
        ("frontdoor", "Z", "Y", True),
        ("backdoor", "X", "Y", True),
        ("napkin", "X", "Y", True),
        ("bow", "X", "Y", False),
        ("instrument", "X", "Y", False),
        ("appendix_a5", "Z", "Y", False),
        ("ihdp", "treatment", "y_factual", True),
    ],
)
def test_named_graphs(name, treatment, outcome, identifiable):
    assert identify(named_graph(name), treatment, outcome).identifiable == identifiable

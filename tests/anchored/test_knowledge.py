from itertools import combinations, permutations

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anchored
from anchored.equivalence import cpdag_of
from anchored.knowledge import knowledge_of
from benchmarks.discovery_data import Simulation

pytestmark = pytest.mark.filterwarnings("ignore::anchored.DiscoveryWarning")
PAIRS = list(combinations(range(5), 2))


def lines(table, method, **known):
    return set(anchored.discover(table, method, error_variance=0.25, **known).to_text().splitlines())


def colliders(dag):
    return {(a, b, c) for a, b in PAIRS for c in range(5) if dag[a, c] and dag[b, c] and not (dag[a, b] or dag[b, a])}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["absent", "absent", "edge", "edge", "edge", "required"]), min_size=10, max_size=10))
def test_the_cpdag_is_the_union_of_the_equivalent_dags_that_the_knowledge_permits(states):
    dag = np.zeros((5, 5), dtype=bool)
    dag[np.triu_indices(5, k=1)] = [state != "absent" for state in states]
    required = [pair for pair, state in zip(PAIRS, states, strict=True) if state == "required"]
    members = [(dag | dag.T) & np.less.outer(places, places) for places in permutations(range(5))]
    permitted = [each for each in members if all(each[pair] for pair in required) and colliders(each) == colliders(dag)]
    assert np.array_equal(cpdag_of(dag, knowledge_of(range(5), required)), np.any(permitted, axis=0))


@pytest.mark.parametrize(
    "known", [{"required": [("B", "A")]}, {"forbidden": [("A", "B")]}, {"tiers": [["B"], ["A", "F"]]}]
)
def test_knowledge_settles_an_open_edge(table, truth, method, known):
    assert lines(table, method, **known) == truth - {"A -- B"} | {"B -> A"}


@settings(max_examples=10, derandomize=True, deadline=None)
@pytest.mark.parametrize("method", ["score", "frugal_pc", "anchored_sp", "pc"])
@given(seed=st.integers(0, 1000), width=st.sampled_from([7, 11]), hidden=st.booleans())
def test_knowledge_holds_even_against_the_data(method, seed, width, hidden):
    table, generator = Simulation.draw(width, 3, seed).table(1000), np.random.default_rng(seed)
    order = generator.permutation(table.columns).tolist()
    required, tiers = [(order[0], order[2]), (order[2], order[5])], [order[:2], order[4:6]]
    forbidden = [pair for pair in permutations(order, 2) if pair not in required and generator.random() < 0.3]
    known = {"required": required, "forbidden": forbidden, "tiers": tiers, "confounded": [order[2:4]] * hidden}
    result = anchored.discover(table, method, error_variance=0.1, **known)
    assert set(required) <= set(result.directed)
    assert not set(forbidden) & set(result.cpdag.edges)
    directed = nx.DiGraph(result.directed)
    assert nx.is_directed_acyclic_graph(nx.DiGraph([*directed.edges, *((a, b) for a in tiers[0] for b in tiers[1])]))


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        (["ZA", "WB"], {"Z -> A", "W -> B"}),
        (["AZ", "ZY", "BW"], {"A -> Z", "Z -> Y", "B -> W"}),
        (["ZA", "AY", "BW"], {"Z -> A", "A -> Y", "B -> W"}),
        (["AX", "XB"], {"A -- X", "B -- X"}),  # the front door, whose direction no covariance shows
    ],
)
def test_a_declared_confounder_leaves_no_false_edges(simulate, method, edges, expected):
    table = simulate(dict.fromkeys([*edges, "uA", "uB"], 0.8))
    assert lines(table, method, confounded=[("B", "A")]) == {*expected, "A <-> B"}


def test_a_confounder_that_the_data_do_not_show_directs_nothing(table, truth, method):
    assert lines(table, method, confounded=[("A", "D")]) == truth | {"A <-> D"}


def test_a_direct_edge_beside_a_confounder_is_doubted_until_required(simulate):
    table, known = simulate(dict.fromkeys(["AB", "uA", "uB"], 0.8)), {"confounded": [("A", "B")], "error_variance": 0}
    assert '"A" and "B" may hide a direct edge' in anchored.discover(table, **known).warnings[0]
    result = anchored.discover(table, required=[("A", "B")], **known)
    assert (result.to_text(), result.warnings) == ("A -> B\nA <-> B\n", ())


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ({"required": [("A", "B"), ("B", "C"), ("C", "A"), ("C", "D")]}, r'cycle through "A", "B", "C"\.'),
        ({"required": [("A", "B")], "forbidden": [("A", "B")]}, '"A" -> "B" is both'),
        ({"required": [("C", "B"), ("B", "A")], "tiers": [["A"], ["C"]]}, '"A", "B", "C" lead from a later tier'),
        ({"tiers": [["A"], ["A", "B"]]}, '"A" stands in two tiers'),
        ({"forbidden": [("A", "BB")]}, r'forbidden names "BB".*closest: "B"'),
        ({"confounded": [("A", "A")]}, "two different columns"),
        ({"required": ["A -> B"]}, "Give lists of column names"),
    ],
)
def test_impossible_knowledge_is_refused(table, known, message):
    with pytest.raises(anchored.DiscoveryError, match=message):
        anchored.discover(table, **known)

from itertools import combinations, pairwise, product

import networkx as nx
import numpy as np
import pytest

from benchmarks.identification import random_graph
from fedcm_lightning.errors import GraphError, QueryError
from fedcm_lightning.graph import ADMG, PartialGraph, read_partial_graph


def v_structures(arcs, adjacent):
    return {(a, b, c) for a, c in arcs for b, d in arcs if c == d and a < b and frozenset((a, b)) not in adjacent}


def brute_force(graph):
    """The arcs of every extension, and whether they are consistent ones."""
    known = set(graph.known.directed_edges)
    adjacent = set(map(frozenset, [*known, *graph.undirected_edges, *graph.known.bidirected_edges]))
    every = (known.union(arcs) for arcs in product(*([edge, edge[::-1]] for edge in graph.undirected_edges)))
    acyclic = [frozenset(arcs) for arcs in every if nx.is_directed_acyclic_graph(nx.DiGraph(list(arcs)))]
    consistent = [arcs for arcs in acyclic if v_structures(arcs, adjacent) == v_structures(known, adjacent)]
    return set(consistent or acyclic), bool(consistent)


def blurred(rng, bidirected, keep_v_structures):
    """A random graph, and the same with up to seven directions forgotten."""
    truth = random_graph(rng, rng.integers(4, 7), rng.uniform(0.3, 0.8), bidirected)
    arcs = truth.directed_edges
    colliders = v_structures(arcs, set(map(frozenset, arcs))) if keep_v_structures else set()
    kept = {(parent, c) for a, b, c in colliders for parent in (a, b)}
    forgotten = [arc for arc in arcs if arc not in kept and rng.random() < 0.85][:7]
    known = ADMG(truth.nodes, set(arcs) - set(forgotten), truth.bidirected_edges)
    return truth, PartialGraph(known, tuple(sorted(tuple(sorted(arc)) for arc in forgotten)))


def with_latents(graph, arcs):
    dag = nx.DiGraph([*arcs, *((edge, end) for edge in graph.bidirected_edges for end in edge)])
    dag.add_nodes_from(graph.nodes)
    return dag


def gaussian_answers(truth, rng, treatments, outcome):
    """A function from arcs to the slopes and variance of the outcome under do, in their fit to one Gaussian model."""
    names = list(with_latents(truth, truth.directed_edges))
    index = {name: position for position, name in enumerate(names)}
    weights = nx.to_numpy_array(with_latents(truth, truth.directed_edges), names).T * rng.uniform(
        0.5, 1, (len(names),) * 2
    )
    mixing = np.linalg.inv(np.eye(len(names)) - weights)
    covariance = mixing @ mixing.T

    def answer(arcs):
        dag, fitted, noise = with_latents(truth, arcs), np.zeros_like(weights), np.zeros(len(names))
        upstream = {outcome, *nx.ancestors(dag, outcome)}
        # A latent with one child upstream is just that child's noise.
        dag.remove_nodes_from(edge for edge in truth.bidirected_edges if not upstream.issuperset(edge))
        for name in set(dag) - set(treatments):
            row, parents = index[name], [index[parent] for parent in dag.pred[name]]
            fitted[row, parents] = np.linalg.solve(covariance[np.ix_(parents, parents)], covariance[parents, row])
            noise[row] = covariance[row, row] - fitted[row] @ covariance[row]
        paths = np.linalg.inv(np.eye(len(names)) - fitted)[index[outcome]]
        return tuple(np.round([*(paths[index[name]] for name in treatments), paths**2 @ noise], 7))

    return answer


@pytest.mark.parametrize("bidirected", [0, 0.15])
def test_orientations_match_brute_force(bidirected):
    rng, kinds = np.random.default_rng(0), set()
    for _ in range(40):
        _, graph = blurred(rng, bidirected, keep_v_structures=False)
        expected, consistent = brute_force(graph)
        found = graph.orientations(limit=len(expected))
        assert len(found) == len(expected)
        assert {frozenset(each.directed_edges) for each in found} == expected
        assert graph.extension() in found
        assert PartialGraph.parse(graph.to_text()) == graph
        kinds.add(consistent)
    assert kinds == {True, False}


@pytest.mark.parametrize(("bidirected", "count"), [(0, 1), (0, 2), (0.12, 1)])
def test_each_class_gives_one_answer_and_all_answers_appear(bidirected, count):
    rng, split = np.random.default_rng(1), 0
    for _ in range(60):
        truth, graph = blurred(rng, bidirected, keep_v_structures=True)
        outcome, *treatments = rng.choice(truth.nodes, count + 1, replace=False).tolist()
        answer = gaussian_answers(truth, rng, treatments, outcome)
        classes = graph.orientations_for(treatments, outcome, limit=200)
        extensions, _ = brute_force(graph)
        answers = {each.edges: answer(each.graph.directed_edges) for each in classes}
        for arcs in extensions:
            (edges,) = (edges for edges in answers if arcs.issuperset(edges))
            upstream = nx.ancestors(with_latents(truth, arcs), outcome)
            # Where no treatment is upstream the effect is zero, though graphs that aren't equivalent fit differently.
            compared = count if bidirected and upstream.isdisjoint(treatments) else None
            assert answer(arcs)[:compared] == pytest.approx(answers[edges][:compared], abs=1e-6)
        assert {frozenset(each.graph.directed_edges) for each in classes} <= extensions
        assert bool(graph.edges_that_matter(treatments, outcome)) == (len(classes) > 1)
        if not bidirected and count == 1:
            assert len(set(answers.values())) == len(classes)
        split += len(classes) > 1
    assert split > 15


def test_an_edge_between_confounded_mediators_matters():
    graph = PartialGraph.parse("X -> A -> Y; X -> B -> Y; A -- B; X <-> B")
    assert graph.edges_that_matter("X", "Y") == (("A", "B"),)


def test_without_a_consistent_extension_upstream_edges_matter():
    graph = PartialGraph.parse("X -> A -- B <- C; B -> Y")
    assert {each.edges for each in graph.orientations_for("X", "Y", limit=5)} == {(("A", "B"),), (("B", "A"),)}


def test_nothing_matters_where_the_treatment_has_only_directed_edges():
    graph = PartialGraph.parse("A -- B; A -> X; B -> X; X -> Y")
    (only,) = graph.orientations_for("X", "Y", limit=1)
    assert only.edges == ()
    assert graph.edges_that_matter("X") == graph.edges_that_matter([]) == ()
    assert graph.edges_that_matter("A") == (("A", "B"),)


def test_a_forced_edge_is_not_left_to_the_user():
    graph = PartialGraph.parse("A -> X -- Y")
    assert graph.orientations(limit=1) == (ADMG.parse("A -> X -> Y"),)
    assert graph.edges_that_matter("X", "Y") == ()


def test_two_hundred_nodes_are_never_enumerated():
    cliques = [[f"v{block}_{index}" for index in range(10)] for block in range(20)]
    edges = [edge for clique in cliques for edge in combinations(clique, 2)]
    edges += [("x", "v0_0"), *pairwise(clique[0] for clique in cliques)]
    graph = PartialGraph.parse("\n".join(f"{a} -- {b}" for a, b in edges))
    assert len(graph.extension().directed_edges) == len(edges)
    assert [each.edges for each in graph.orientations_for("x", "v19_9", 2)] == [(("x", "v0_0"),), (("v0_0", "x"),)]
    with pytest.raises(GraphError, match=r"limit of 8 orientations.*Give a direction to v0_0 -- v0_1"):
        graph.orientations(limit=8)


def test_a_plain_graph_has_itself_as_its_only_orientation(tmp_path):
    text = "base = a, b; base -> X -> Y; X <-> Y"
    (tmp_path / "graph.txt").write_text(text)
    graph = read_partial_graph(tmp_path / "graph.txt")
    assert graph.orientations(limit=1) == (ADMG.parse(text),)
    assert (graph.undirected_edges, graph.all_columns) == ((), ("a", "b", "X", "Y"))
    assert graph.orientations_for("X", ["Y", "a"], limit=1)[0].edges == ()


def test_mistakes():
    with pytest.raises(GraphError, match='"A -- B" is also given with a direction'):
        PartialGraph.parse("A -- B; B -> A")
    with pytest.raises(QueryError, match='no variable "C"'):
        PartialGraph.parse("A -- B").orientations_for("A", "C", limit=2)

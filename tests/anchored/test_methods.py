import subprocess
import sys
from itertools import permutations

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from causallearn.search.ConstraintBased.PC import pc
from hypothesis import given, settings
from hypothesis import strategies as st

import anchored
from benchmarks.discovery_data import Simulation, cpdag_of, distance, from_causal_learn

pytestmark = pytest.mark.filterwarnings("ignore::anchored.DiscoveryWarning")


def lines(result):
    return set(result.to_text().splitlines())


@pytest.mark.parametrize("method", ["score", "frugal_pc", "anchored_sp"])
def test_the_graph_and_the_error_variance_are_recovered(table, truth, method):
    result = anchored.discover(table, method)
    assert lines(result) == truth
    assert result.error_variance == pytest.approx(0.25, abs=0.07)
    assert result.warnings == ()
    assert result.grid["edges"].min() == 5 < result.grid["edges"][0]
    assert result.grid["score"].idxmin() > 0
    assert result.grid["error_variance"].max() < np.linalg.eigvalsh(table.cov())[0]


def test_plain_pc_is_misled_until_the_error_variance_is_stated(table, truth):
    assert len(lines(anchored.discover(table, "pc"))) > len(truth)
    assert lines(anchored.discover(table, "pc", error_variance=0.25)) == truth


def test_clean_data_get_no_error_variance(simulate, weights, truth):
    result = anchored.discover(simulate(weights, error_variance=0))
    assert lines(result) == truth
    assert result.error_variance < 0.02


@pytest.mark.parametrize("seed", range(3))
def test_pc_finds_the_skeleton_of_causal_learn(seed):
    table = Simulation.draw(9, 3, seed).table(1500)
    peer = from_causal_learn(pc(table.to_numpy(), 0.01, show_progress=False).G, list(table))
    assert distance(anchored.discover(table, "pc").cpdag.to_undirected(), peer.to_undirected()) == 0


@pytest.mark.parametrize("method", ["score", "anchored_sp"])
def test_a_larger_random_graph_is_recovered(method):
    simulation = Simulation.draw(12, 2, seed=0)
    result = anchored.discover(simulation.table(50_000), method, error_variance=0.25)
    assert distance(result.cpdag, simulation.cpdag) <= 1
    assert any("not every order" in warning for warning in result.warnings) == (method == "anchored_sp")


def member_of(cpdag):
    """A DAG with the graph's directed edges whose equivalence class is the graph, if there is one."""
    directed = [(a, b) for a, b in cpdag.edges if not cpdag.has_edge(b, a)]
    tried = set()
    for order in permutations(cpdag):
        edges = frozenset((a, b) for a, b in cpdag.edges if order.index(a) < order.index(b))
        if edges.issuperset(directed) and edges not in tried:
            tried.add(edges)
            dag = nx.DiGraph(cpdag.edge_subgraph(edges))
            dag.add_nodes_from(cpdag)
            if distance(cpdag_of(dag), cpdag) == 0:
                return dag
    return None


@settings(max_examples=8, derandomize=True, deadline=None)
@pytest.mark.parametrize("method", ["score", "frugal_pc", "anchored_sp", "pc"])
@given(seed=st.integers(0, 1000), width=st.integers(1, 6), rows=st.sampled_from([8, 60, 400]))
def test_data_from_no_sparse_model_still_give_a_valid_cpdag(method, seed, width, rows):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.normal(size=(rows, width + 2)) @ generator.normal(size=(width + 2, width)))
    result = anchored.discover(table.add_prefix("x"), method)
    assert member_of(result.cpdag) is not None
    assert np.isfinite(result.grid).all(axis=None)


def test_the_column_order_changes_nothing(method):
    table = Simulation.draw(7, 3, seed=1).table(300, keep=0.9)
    first, second = (
        anchored.discover(each, method, noise=anchored.Dropout(0.9)) for each in (table, table.iloc[:, ::-1])
    )
    assert (first.to_text(), first.error_variance) == (second.to_text(), second.error_variance)
    assert first.grid.equals(second.grid)


@pytest.mark.parametrize(("factor", "offset"), [(1e-8, 0), (1e8, 0), (1, 1e9)])
def test_a_common_unit_and_origin_change_nothing(table, truth, factor, offset):
    result = anchored.discover(table * factor + offset)
    assert lines(result) == truth
    assert result.error_variance / factor**2 == pytest.approx(anchored.discover(table).error_variance, rel=1e-3)


def test_resampling_tells_a_firm_edge_from_a_borderline_one():
    draws = np.random.default_rng(0).normal(size=(1000, 4))
    white = np.linalg.qr(draws - draws.mean(axis=0))[0].T
    # The correlation of c and d is the critical value itself, so half of the resamples should join them.
    table = pd.DataFrame({"a": white[0], "b": white[0] + white[1], "c": white[2], "d": 0.0817 * white[2] + white[3]})
    stability = anchored.discover(table, "pc", resamples=200).stability
    shares = stability.set_index(["source", "target"])["adjacent"]
    assert shares["a", "b"] == 1
    assert shares["c", "d"] == pytest.approx(0.5, abs=0.1)
    assert np.allclose(stability[["forward", "backward", "undirected"]].sum(axis=1), stability["adjacent"])
    assert stability.equals(anchored.discover(table, "pc", resamples=200).stability)


def test_stability_points_as_the_graph_does(table):
    stability = anchored.discover(table, resamples=5).stability.set_index(["source", "target"])
    assert stability.loc[("D", "C"), "forward"] == stability.loc[("A", "B"), "undirected"] == 1


@pytest.mark.parametrize("progress", [True, False])
def test_the_progress_bar(table, capsys, progress):
    anchored.discover(table, progress=progress)
    assert ("0/10" in capsys.readouterr().err) == progress


def test_importing_loads_nothing_heavy():
    code = "import sys, anchored; sys.exit(bool({'torch', 'fedcm_lightning', 'matplotlib'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_near_tie_is_reported():
    # Two paths all but cancel in this model, so a quite different graph with one edge fewer fits as well.
    simulation = Simulation.draw(10, 3, seed=202)
    result = anchored.discover(simulation.table(10_000))
    assert distance(result.cpdag, simulation.cpdag) == 0
    assert any("Another graph fits about as well" in warning for warning in result.warnings)

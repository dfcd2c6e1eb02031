"""Labels of three or more unordered levels, anywhere in the graph."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import anchored
from benchmarks.discovery_data import cpdag_of, distance

pytestmark = pytest.mark.filterwarnings("ignore::anchored.DiscoveryWarning")


def drawn(edges, seed, curved=()):
    """K and L are labels, whose levels act in a random order. B is binary, and the `curved` edges are parabolas."""
    generator, rows, columns = np.random.default_rng(seed), 3000, {}
    graph = nx.DiGraph([tuple(edge) for edge in edges.split()])

    def drive(node):
        total = np.zeros(rows)
        for parent in graph.predecessors(node):
            cells = columns[parent]
            cells = generator.permutation(cells.max() + 1)[cells] if parent in "KL" else cells
            cells = (cells - cells.mean()) ** 2 if parent + node in curved else cells
            total += generator.uniform(0.8, 1.5) * (cells - cells.mean()) / cells.std()
        return total

    for node in nx.lexicographical_topological_sort(graph):
        if node in "KLB":
            slopes = (-1, 1) if node == "B" else np.linspace(-1, 1, 3 + seed % 3)
            columns[node] = np.argmax(np.outer(slopes, drive(node)) + generator.gumbel(size=(len(slopes), rows)), 0)
        else:
            columns[node] = drive(node) + generator.normal(size=rows)
    return pd.DataFrame(columns).astype({name: str for name in "KL" if name in graph}), cpdag_of(graph)


@pytest.mark.parametrize("sites", [1, 3])
@pytest.mark.parametrize("edges", ["Ky xy yz", "Ky Ly yz", "KL Ly xy yz", "xK Ky wy yz", "KB xB Bz", "Kx Ky xz yz zw"])
def test_the_true_graph_is_found(edges, sites):
    for seed in range(4):
        table, truth = drawn(edges, seed)
        assert distance(anchored.discover([table[at::sites] for at in range(sites)]).cpdag, truth) == 0


@pytest.mark.parametrize("seed", range(8))
def test_where_two_paths_from_a_label_nearly_cancel_the_true_graph_is_found_or_is_a_rival(seed):
    table, truth = drawn("Kx Ky xy wy", seed)
    result = anchored.discover(table)
    assert any(distance(each.cpdag, truth) == 0 for each in (result, *result.rivals))


@pytest.mark.parametrize("curved", ["xy", "yz"])
def test_a_curve_beside_a_label_keeps_its_edge(curved):
    for seed in range(4):
        table, truth = drawn("Ky xy yz", seed, [curved])
        assert distance(anchored.discover(table).cpdag, truth) == 0

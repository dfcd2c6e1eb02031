import networkx as nx
import numpy as np
import pandas as pd
import pytest


@pytest.fixture(params=["score", "frugal_pc", "anchored_sp", "pc"])
def method(request):
    return request.param


@pytest.fixture(scope="session")
def simulate():
    """Rows of the linear model with these weights, {"AB": weight of A -> B}. Lower-case nodes stay hidden."""

    def draw(weights, rows=20_000, error_variance=0.25, seed=0):
        generator, graph, columns = np.random.default_rng(seed), nx.DiGraph([tuple(edge) for edge in weights]), {}
        for node in nx.lexicographical_topological_sort(graph):
            causes = sum(weights[parent + node] * columns[parent] for parent in graph.predecessors(node))
            columns[node] = causes + generator.normal(size=rows)
        true = pd.DataFrame({node: values for node, values in columns.items() if node.isupper()})
        return true + generator.normal(2, np.sqrt(error_variance), true.shape)

    return draw


@pytest.fixture(scope="session")
def weights():
    return {"AB": 0.8, "BC": 0.7, "DC": -0.7, "CE": 0.8, "EF": -0.7}


@pytest.fixture(scope="session")
def truth():
    return {"A -- B", "B -> C", "D -> C", "C -> E", "E -> F"}


@pytest.fixture(scope="session")
def table(simulate, weights):
    return simulate(weights)

"""Discrete Bayesian networks with known tables, and the exact error of estimated tables under interventions."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pgmpy.factors.discrete import TabularCPD
from pgmpy.models import DiscreteBayesianNetwork
from pgmpy.readwrite import BIFReader

import fedcm_lightning as fedcm
from benchmarks.harness import random_graph
from fedcm_lightning.data.synthetic import DiscreteSCM
from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.rows import configurations
from fedcm_lightning.models.variables import Features

Tables = Mapping[str, np.ndarray]  # with the axes of a DiscreteSCM's


def read_network(path: Path) -> DiscreteSCM:
    network = BIFReader(string=path.read_text()).get_model()
    graph = ADMG.parse("\n".join([*network.nodes, *(f"{a} -> {b}" for a, b in network.edges)]))
    tables = pgmpy_tables(graph, network.get_cpds())
    return DiscreteSCM(graph, {node: each / each.sum(-1, keepdims=True) for node, each in tables.items()}, {})


def random_network(seed: int, concentration: float) -> DiscreteSCM:
    """20 variables of 2 to 5 levels. A small `concentration` makes the tables nearly deterministic."""
    graph = random_graph(20, seed)
    levels = dict(zip(graph.nodes, np.random.default_rng(seed).integers(2, 6, 20).tolist(), strict=True))
    return DiscreteSCM.random(graph, levels, seed, concentration=concentration)


def labels(model: DiscreteSCM) -> dict[str, list[str]]:
    """Text, so that nobody learns an order of the levels from their codes."""
    return {node: [f"level {code}" for code in range(table.shape[-1])] for node, table in model.tables.items()}


def labelled_rows(model: DiscreteSCM, rows: int, seed: int) -> pd.DataFrame:
    codes = model.sample(rows, seed)
    return pd.DataFrame({node: np.array(levels)[codes[node]] for node, levels in labels(model).items()})


def pgmpy_network(graph: ADMG) -> DiscreteBayesianNetwork:
    network = DiscreteBayesianNetwork(graph.directed_edges)
    network.add_nodes_from(graph.nodes)
    return network


def pgmpy_tables(graph: ADMG, cpds: Sequence[TabularCPD]) -> Tables:
    return {
        each.variable: each.values.transpose([*map(each.variables.index, graph.parents(each.variable)), 0])
        for each in cpds
    }


@torch.no_grad()
def generator_tables(run: fedcm.Run, site: str, model: DiscreteSCM) -> Tables:
    """The tables that a site samples from. Reading them keeps sampling noise out of the comparison."""
    dcm, names, tables = run._trained.site(site).dcm, labels(model), {}
    # A level that no row has is unknown to the run: it has no probability, and as a parent it stands for the first.
    known = {node: [dcm.variables[node].column.index(label) for label in names[node]] for node in names}
    for node, truth in model.tables.items():
        parents, (_, generator) = model.graph.parents(node), dcm.owner(node)
        cells = configurations(truth.shape[:-1], torch.device("cpu")).long()
        codes = {
            name: dcm.variables[name].code(torch.tensor([index or 0 for index in known[name]])[cell][None, None])
            for name, cell in zip(parents, cells, strict=True)
        }
        chances = generator.variable.head.log_probabilities(generator.params(Features(dcm.variables, codes)))[0, 0]
        columns = [chances[index or 0].exp().numpy() * (index is not None) for index in known[node]]
        tables[node] = np.stack(columns, -1).reshape(truth.shape).astype(float)
    return tables


def interventional_errors(model: DiscreteSCM, estimates: Sequence[Tables], rows: pd.DataFrame) -> np.ndarray:
    """Each estimate's total variation distance from P(outcome | do(treatment = level)).

    The mean is over every treatment, each of its levels that `rows` hold, and each of its descendants.
    """
    graph, distances = model.graph, []
    stacked = {node: np.stack([each[node] for each in (model.tables, *estimates)]) for node in graph.nodes}
    for treatment, levels in labels(model).items():
        seen = np.isin(levels, rows[treatment].unique())
        for outcome in graph.descendants(treatment) - {treatment}:
            truth, *others = _responses(graph, stacked, treatment, outcome)[:, seen]
            distances.append(np.abs(others - truth).sum(-1) / 2)
    return np.concatenate(distances, 1).mean(1)


def _responses(graph: ADMG, stacked: Tables, treatment: str, outcome: str) -> np.ndarray:
    """`(models, treatment's levels, outcome's levels)`."""
    axis = {node: index for index, node in enumerate(graph.nodes, 1)}
    operands: list = []
    for node in graph.ordered(graph.ancestors(outcome, within=frozenset(graph.nodes) - {treatment})):
        operands += [stacked[node], [0, *(axis[name] for name in (*graph.parents(node), node))]]
    return np.einsum(*operands, [0, axis[treatment], axis[outcome]], optimize=("greedy", 2**26))

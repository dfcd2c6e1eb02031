"""A million interventional rows, beside DoWhy-GCM and pgmpy. Each samples a model that it has fitted."""

from collections.abc import Callable
from functools import partial

import networkx as nx
import pandas as pd
from dowhy import gcm
from pgmpy.models import LinearGaussianBayesianNetwork

from benchmarks import networks
from benchmarks.harness import Bench, main, peak_memory, random_graph, show, timed
from fedcm_lightning.data.synthetic import LinearSCM
from fedcm_lightning.graph import ADMG

ROWS, TREATMENT = 10**6, "v1"

Sampler = Callable[[int], pd.DataFrame]


def dowhy_sampler(graph: ADMG, table: pd.DataFrame, value: object, mechanism: Callable[[], object]) -> Sampler:
    model = gcm.ProbabilisticCausalModel(nx.DiGraph(graph.directed_edges))
    for node in graph.nodes:
        model.set_causal_mechanism(node, mechanism() if graph.parents(node) else gcm.EmpiricalDistribution())
    gcm.fit(model, table)
    return lambda rows: gcm.interventional_samples(model, {TREATMENT: lambda _: value}, num_samples_to_draw=rows)


def race(bench: Bench, case: str, graph: ADMG, table: pd.DataFrame, value: object, **peers: Sampler) -> None:
    ours = partial(bench.fit(table, graph.to_text(), 5).sample, do={TREATMENT: value})
    for rows in (ROWS, 4 * ROWS):
        drawn, megabytes = peak_memory(partial(ours, rows))
        show(f"{case}, {rows:,} rows", peak_megabytes=megabytes, table_megabytes=drawn.memory_usage().sum() / 1e6)
        del drawn
    seconds = timed(partial(ours, ROWS))[1]
    ratios = {f"{name}_over_ours": timed(partial(peer, ROWS))[1] / seconds for name, peer in peers.items()}
    show(case, seconds=seconds, **ratios)


def discrete(bench: Bench) -> None:
    model = networks.random_network(0, concentration=1.0)
    graph, table, value = model.graph, networks.labelled_rows(model, 5000, 0), "level 0"
    network = networks.pgmpy_network(graph).fit(table)
    dowhy = dowhy_sampler(
        graph, table, value, lambda: gcm.ClassifierFCM(gcm.ml.create_logistic_regression_classifier())
    )
    pgmpy = partial(network.simulate, do={TREATMENT: value}, show_progress=False)
    race(bench, "20 discrete variables", graph, table, value, dowhy=dowhy, pgmpy=pgmpy)


def continuous(bench: Bench) -> None:
    graph = random_graph(20, seed=0)
    table = LinearSCM.random(graph).sample(5000)
    network = LinearGaussianBayesianNetwork(graph.directed_edges).fit(table)
    dowhy = dowhy_sampler(graph, table, 1.0, lambda: gcm.AdditiveNoiseModel(gcm.ml.create_linear_regressor()))
    boosted = gcm.ml.create_hist_gradient_boost_regressor
    trees = dowhy_sampler(graph, table, 1.0, lambda: gcm.AdditiveNoiseModel(boosted()))
    pgmpy = partial(network.simulate, do={TREATMENT: 1.0})
    race(bench, "20 linear variables", graph, table, 1.0, dowhy_linear=dowhy, dowhy_trees=trees, pgmpy_gaussian=pgmpy)


if __name__ == "__main__":
    gcm.config.disable_progress_bars()
    main(__doc__, {each.__name__: each for each in (discrete, continuous)})

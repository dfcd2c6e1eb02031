"""Compare `identify` with y0 on random mixed graphs: `python -m benchmarks.identification`."""

import argparse
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import combinations
from operator import eq
from typing import NamedTuple
from unittest.mock import patch

import networkx as nx
import numpy as np
from y0.algorithm.identify import id_c, identify_outcomes
from y0.dsl import Variable
from y0.graph import NxMixedGraph

from fedcm_lightning.graph import ADMG, identify


class Question(NamedTuple):
    graph: ADMG
    treatment: list[str]
    outcome: list[str]
    given: list[str]


def random_graph(rng: np.random.Generator, size: int, directed: float, bidirected: float) -> ADMG:
    """Each pair of nodes has either kind of edge with the given chance. Names say nothing about the causal order."""
    names = [f"V{index}" for index in rng.permutation(size)]
    pairs = list(combinations(names, 2))
    return ADMG(names, *([pair for pair in pairs if rng.random() < chance] for chance in (directed, bidirected)))


def random_questions(count: int, conditional: bool, seed: int = 0, largest: int = 10) -> Iterator[Question]:
    """Questions with one or two treatments, outcomes and conditions. The first treatment precedes the first outcome."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        graph = random_graph(rng, rng.integers(4, largest + 1), rng.uniform(0.2, 0.7), rng.uniform(0.1, 0.45))
        names = rng.permutation(graph.nodes).tolist()
        first, second = graph.ordered(names[:2])
        treatment, outcome, given = [first], [second], names[2:3]
        for role, name in zip((given, treatment, outcome), names[3:], strict=False):
            if rng.random() < 0.4:
                role.append(name)
        yield Question(graph, treatment, outcome, given if conditional else [])


def d_separated(graph: NxMixedGraph, a: Variable, b: Variable, conditions: set[Variable]) -> bool:
    """networkx's d-separation, with a latent parent in place of each bidirected edge."""
    dag = nx.DiGraph(graph.directed)
    dag.add_edges_from((edge, end) for edge in graph.undirected.edges for end in edge)
    return nx.is_d_separator(dag, a, b, conditions)


def remove_in_edges(graph: NxMixedGraph, cut: set[Variable]) -> NxMixedGraph:
    directed = [edge for edge in graph.directed.edges if edge[1] not in cut]
    return NxMixedGraph.from_edges(graph.nodes(), directed, list(filter(cut.isdisjoint, graph.undirected.edges)))


def y0_verdict(question: Question, repaired: bool) -> bool | None:
    """Whether y0 finds a formula; None where it crashes.

    Its ID and IDC rest on two graph helpers that are wrong in version 0.2.11, and that `repaired` replaces:
    `remove_in_edges` loses nodes that have no edge left, and `are_d_separated` misses colliders on bidirected edges.
    """
    graph = question.graph
    peer = NxMixedGraph.from_str_edges(graph.nodes, graph.directed_edges, graph.bidirected_edges)
    treatment, outcome, given = ({Variable(name) for name in names} for names in question[1:])
    with ExitStack() as repairs:
        if repaired:
            repairs.enter_context(patch.object(NxMixedGraph, "remove_in_edges", remove_in_edges))
            repairs.enter_context(patch.object(id_c, "are_d_separated", d_separated))
        try:
            return identify_outcomes(peer, treatment, outcome, given or None) is not None
        except (nx.NetworkXError, KeyError):
            return None


def compare(count: int, conditional: bool) -> bool:
    """Print the comparison. Return whether the repaired y0 agrees on every question."""
    questions = list(random_questions(count, conditional))
    start = time.process_time()
    ours = [identify(*question).formula is not None for question in questions]
    middle = time.process_time()
    repaired = [y0_verdict(question, repaired=True) for question in questions]
    ratio = (middle - start) / (time.process_time() - middle)
    released = [y0_verdict(question, repaired=False) for question in questions]
    print(f"{'With' if conditional else 'Without'} conditions: {sum(ours)} of {count} identifiable")
    print(f"  time, formula included: {ratio:.2f} times y0's")
    for name, theirs in (("y0 as released", released), ("y0 repaired", repaired)):
        same, crashes = sum(map(eq, ours, theirs)), theirs.count(None)
        print(f"  {name}: {same} the same, {count - same - crashes} different, {crashes} crashes")
    return ours == repaired


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=1000)
    count = parser.parse_args().graphs
    agreed = [compare(count, conditional) for conditional in (False, True)]
    raise SystemExit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()

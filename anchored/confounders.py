"""Declared hidden confounders, which the searches know nothing of and the likelihood does."""

from dataclasses import replace

import numpy as np

from anchored.equivalence import cpdag_of, extend
from anchored.knowledge import Knowledge
from anchored.model import regressed
from anchored.problem import DagEstimate, Problem


def equivalence_class(problem: Problem, estimate: DagEstimate) -> np.ndarray:
    """The estimate's CPDAG. A declared confounder directs the edges beside it only if the data show it."""
    knowledge = problem.knowledge
    if knowledge.confounded.any():
        shown = regressed(problem, estimate.dag, estimate.eta).fitted().significant_confounders()
        knowledge = replace(knowledge, confounded=shown)
    return cpdag_of(estimate.dag, knowledge)


def without_confounded_edges(knowledge: Knowledge, dag: np.ndarray) -> np.ndarray:
    """A search that knows no hidden confounders stands an edge in for each. Take those edges out again.

    Of the equivalent DAGs, the one whose edges leave the confounded nodes is used: an edge into such a node would
    form a collider with the confounder, and the search would have seen that.
    """
    if not knowledge.confounded.any():
        return dag
    cpdag = cpdag_of(dag, replace(knowledge, confounded=np.zeros_like(dag)))
    member = extend(dag | dag.T, (cpdag & ~cpdag.T) | knowledge.before, knowledge.confounded_nodes)
    return member & (knowledge.required | ~knowledge.confounded)


def beside_confounders(problem: Problem) -> np.ndarray:
    """The pairs of which at least one node has a hidden confounder."""
    nodes = problem.knowledge.confounded_nodes
    return nodes[:, None] | nodes

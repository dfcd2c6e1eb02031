"""The graphs that fit about as well as a discovered one, and how an effect would be estimated under each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import networkx as nx
from pydantic import BaseModel

from fedcm_lightning.graph.admg import ADMG
from fedcm_lightning.graph.partial import PartialGraph
from fedcm_lightning.graph.sketch import Edge, sorted_pair

MOST_ORIENTATIONS = 256


class Rival(BaseModel, extra="forbid"):
    graph: str
    noise: dict[str, float]  # the variance, in the user's units, of each column that has any under this graph


class Discovery(BaseModel, extra="forbid"):
    """What a study keeps of the search that found its graph."""

    model: str
    hidden: bool
    own: Rival
    rivals: list[Rival]


@dataclass(frozen=True)
class Adjustment:
    """What one orientation of a graph says about an effect."""

    covariates: tuple[str, ...]
    valid: bool  # whether they block every back-door path
    has_path: bool  # whether a directed path leads from a treatment to the outcome
    reversed: bool  # whether the outcome causes every treatment, so that no missed edge could give an effect


def adjustments(partial: PartialGraph, treatments: Sequence[str], outcome: str) -> Iterator[tuple[Adjustment, ADMG]]:
    """One for each class of orientations (IDA; Maathuis, Kalisch and Bühlmann, 2009).

    The treatments' parents come first, because they stay valid where an edge toward the outcome was missed.

    >>> [each.covariates for each, _ in adjustments(PartialGraph.parse("C -> T -> Y\\nC -> Y"), ["T"], "Y")]
    [('C',)]
    """
    for graph in (each.graph for each in partial.orientations_for(treatments, [outcome], MOST_ORIENTATIONS)):
        later, parents = graph.descendants(treatments), [{*graph.parents(each)} for each in treatments]
        candidates = [set().union(*parents), graph.ancestors([*treatments, outcome])]
        sets = [tuple(sorted(each - later - {outcome})) for each in candidates]
        valid = next((each for each in sets if _blocks_back_doors(graph, treatments, outcome, each)), None)
        upstream = (own | partial.known.ancestors(each) for each, own in zip(treatments, parents, strict=True))
        reverse = outcome not in later and all(outcome in each for each in upstream)
        yield Adjustment(sets[0] if valid is None else valid, valid is not None, outcome in later, reverse), graph


def deciding_edges(own: PartialGraph, rival: ADMG, treatments: Sequence[str], outcome: str) -> list[Edge]:
    """The pairs on which the graphs differ: those at a treatment, or else at the outcome, or else upstream of them."""
    loose = {*own.undirected_edges}
    arcs = {*own.known.directed_edges} ^ {*rival.directed_edges}
    differing = {sorted_pair(*each) for each in arcs} ^ loose
    differing |= {sorted_pair(*each) for each in {*own.known.bidirected_edges} ^ {*rival.bidirected_edges}}
    ends = [*treatments, outcome]
    if direct := sorted(pair for pair in differing if {*pair} <= {*ends}):
        return direct
    for nodes in ({*treatments}, {outcome}, own.known.ancestors(ends) | rival.ancestors(ends)):
        if found := sorted(pair for pair in differing if not nodes.isdisjoint(pair)):
            return found
    return sorted(differing)


def _blocks_back_doors(graph: ADMG, treatments: Sequence[str], outcome: str, given: Sequence[str]) -> bool:
    cut: nx.DiGraph = nx.DiGraph([(a, b) for a, b in graph.directed_edges if a not in treatments])
    cut.add_nodes_from(graph.nodes)
    cut.add_edges_from((pair, end) for pair in graph.bidirected_edges for end in pair)
    return bool(nx.is_d_separator(cut, {*treatments}, {outcome}, {*given}))

"""Whether the graph and observational data determine P(outcome | do(treatment), given).

The verdict is that of the complete ID and IDC algorithms (Shpitser and Pearl), reached by way of Tian's c-factors:
Q[S] is the distribution of S when every other node is held fixed.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, groupby, pairwise
from typing import Any

import networkx as nx

from fedcm_lightning.errors import GraphError, QueryError
from fedcm_lightning.graph.admg import ADMG, Names, as_graph, as_names
from fedcm_lightning.graph.edge_text import spell
from fedcm_lightning.graph.formula import Probability, Term, write_formula
from fedcm_lightning.graph.sketch import quoted

Nodes = frozenset[str]


@dataclass(frozen=True)
class Identification:
    """The verdict on one question.

    Attributes:
        graph: The graph that decided it.
        treatment: The nodes that are set.
        outcome: The variables whose distribution is wanted.
        given: The variables that are observed beside the intervention.
        hedge: The confounded nodes that block the question; empty where none do.
    """

    graph: ADMG = field(repr=False)
    treatment: tuple[str, ...]
    outcome: tuple[str, ...]
    given: tuple[str, ...]
    hedge: tuple[str, ...]

    @property
    def identifiable(self) -> bool:
        """Whether the graph and unlimited observational data would settle the question."""
        return not self.hedge

    @property
    def query(self) -> str:
        """The question as text, such as `P(Y | do(X), W)`."""
        do = [f"do({', '.join(map(spell, self.treatment))})"] if self.treatment else []
        outcome, conditions = ", ".join(map(spell, self.outcome)), ", ".join([*do, *map(spell, self.given)])
        return f"P({outcome} | {conditions})" if conditions else f"P({outcome})"

    @cached_property
    def formula(self) -> str | None:
        """The answer in terms of the observational distribution; None where there is none."""
        return None if self.hedge else _Question(self.graph, self.treatment, self.outcome, self.given).formula()

    def __str__(self) -> str:
        if self.identifiable:
            return f"{self.query} is identifiable: {self.formula}"
        return (
            f"{self.query} is not identifiable: hidden common causes join {quoted(self.hedge)}, "
            "so models that fit the data equally well can disagree on it."
        )


def identify(graph: Any, treatment: Names, outcome: Names, given: Names = ()) -> Identification:
    """Decide P(outcome | do(treatment), given) from the graph alone. Names are nodes, or columns of a group.

    Args:
        graph: Edge text, dagitty, DOT or GML; the path of such a file; or a graph object.
        treatment: The nodes that are set, one name or several.
        outcome: The variables whose distribution is wanted.
        given: The variables that are observed beside the intervention.

    Returns:
        The verdict, with the formula or with what stands in its way.

    Examples:
        >>> identify("Z -> X -> Y; Z <-> Y", "Z", "Y").formula
        "sum_{X} [P(X | Z) sum_{Z'} [P(Z') P(Y | Z', X)]]"
        >>> identify("Z -> Y; Z <-> Y", "Z", "Y").hedge
        ('Z', 'Y')
    """
    graph, names = as_graph(graph), (as_names(treatment), as_names(outcome), as_names(given))
    return Identification(graph, *names, hedge=graph.ordered(_Question(graph, *names).hedge()))


def columns_of(graph: ADMG, names: Names) -> frozenset[str]:
    """The columns that a question means by these nodes and columns."""
    try:
        nodes = {name: graph.node_of(name) for name in as_names(names)}
    except GraphError as error:
        raise QueryError(str(error)) from None
    return frozenset().union(*(graph.columns(node) if name == node else [name] for name, node in nodes.items()))


class _Question:
    """A checked question, on the ancestors of what it asks about: no other node bears on it."""

    def __init__(self, graph: ADMG, treatment: Names, outcome: Names, given: Names) -> None:
        self._set, self._asked, self._seen = (columns_of(graph, names) for names in (treatment, outcome, given))
        self._check(graph)
        self._outcomes = frozenset(map(graph.node_of, self._asked))
        self._targets = self._outcomes.union(map(graph.node_of, self._seen))
        self._graph = graph.subgraph(graph.ancestors(self._targets))
        self._factors: dict[Nodes, Term] = {}

    def hedge(self) -> Nodes:
        """The smallest set that the first unidentifiable c-factor can't be freed from; empty if there is none."""
        for district in self._districts():
            if (last := self._narrowing(district)[-1]) != district:
                return last
        return frozenset()

    def formula(self) -> str:
        joint, nodes = Term(), set[str]()
        for district in self._districts():
            joint *= self._c_factor(district)
            nodes |= district
        outcome = self._variables(self._outcomes, self._asked)
        conditions = self._variables(self._graph.nodes, self._seen)
        answer = joint.summed(self._variables(nodes) - outcome - conditions)
        if conditions & self._variables(nodes):
            answer /= answer.summed(outcome)
        order = [name for node in self._graph.nodes for name in self._names(node)]
        return write_formula(answer, order, outcome | conditions | self._variables(self._graph.nodes, self._set))

    def _check(self, graph: ADMG) -> None:
        if not self._asked:
            raise QueryError("The question has no outcome. Name at least one variable.")
        roles = {"a treatment": self._set, "an outcome": self._asked, "a condition": self._seen}
        for first, second in combinations(roles, 2):
            if both := roles[first] & roles[second]:
                raise QueryError(f"{quoted(sorted(both))} can't be both {first} and {second}. Keep one role.")
        for column in sorted(self._set):
            if not self._set.issuperset(graph.columns(node := graph.node_of(column))):
                raise QueryError(
                    f'"{column}" is only part of the node "{node}", and the graph does not say how its columns '
                    f'cause each other. To set "{column}" alone, give it its own node.'
                )

    def _districts(self) -> list[Nodes]:
        """The c-components, once treatments are removed, whose c-factors don't cancel from the answer.

        The others hold only conditions that rule 2 of the do-calculus turns into treatments, and their ancestors.
        """
        graph = self._graph
        untreated = frozenset(node for node in graph.nodes if self._set.isdisjoint(graph.columns(node)))
        causes = graph.ancestors(self._targets, within=untreated)
        varying = {node for node in causes if not self._seen.issuperset(graph.columns(node))}
        links = nx.Graph([(a, b) for a, b in graph.directed_edges if a in varying and b in causes])
        links.add_edges_from(filter(causes.issuperset, graph.bidirected_edges))
        links.add_nodes_from(causes)
        kept = frozenset().union(*(part for part in nx.connected_components(links) if part & self._outcomes))
        return list(dict.fromkeys(graph.c_component(node, within=kept) for node in graph.ordered(kept)))

    def _narrowing(self, district: Nodes) -> list[Nodes]:
        """Ever smaller c-components around `district`, each c-factor following from the one before.

        They end at `district` itself exactly if its c-factor is identifiable.
        """
        member = min(district)
        steps = [self._graph.c_component(member)]
        while (ancestors := self._graph.ancestors(district, within=steps[-1])) != steps[-1]:
            steps.append(self._graph.c_component(member, within=ancestors))
        return steps

    def _c_factor(self, district: Nodes) -> Term:
        steps = self._narrowing(district)
        if steps[0] not in self._factors:
            self._factors[steps[0]] = Term(
                (Probability(self._variables([node]), self._variables(self._graph.pillow(node))), 1)
                for node in self._graph.ordered(steps[0])
            )
        for outer, inner in pairwise(steps):
            if inner not in self._factors:
                ancestors = self._graph.ancestors(inner, within=outer)
                marginal = self._factors[outer].summed(self._variables(outer - ancestors))
                self._factors[inner] = self._component_of(marginal, ancestors, inner)
        return self._factors[district]

    def _component_of(self, c_factor: Term, nodes: Nodes, component: Nodes) -> Term:
        """Q[component] from Q[nodes]: the product of its members' distributions given their predecessors."""
        result = Term()
        for inside, run in groupby(reversed(self._graph.ordered(nodes)), key=component.__contains__):
            earlier = c_factor.summed(self._variables(run))
            if inside:
                result = c_factor / earlier * result
            c_factor = earlier
        return result

    def _names(self, node: str) -> tuple[str, ...]:
        """A node's variables in the formula: itself, or its columns where the question tells them apart."""
        columns = self._graph.columns(node)
        is_split = len({(column in self._asked, column in self._seen) for column in columns}) > 1
        return columns if is_split else (node,)

    def _variables(self, nodes: Iterable[str], among: frozenset[str] | None = None) -> frozenset[str]:
        """The variables of `nodes`, or only those that stand for columns `among` a set."""
        return frozenset(
            name
            for node in nodes
            for name, column in zip(self._names(node), self._graph.columns(node), strict=False)
            if among is None or column in among
        )

"""Which columns each network reads."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from torch import Tensor

from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.variables import Features, Variables

SMALL_TABLE = 2048  # cells
MOST_JOINT_CELLS = 64
WIDEST_TREATMENT = 12  # in features


@dataclass(frozen=True, eq=False)
class Conditional:
    """P(column | inputs). The first input is the one most like a treatment; their order doesn't tell two apart."""

    column: str
    inputs: tuple[str, ...]

    def __hash__(self) -> int:
        return hash((self.column, frozenset(self.inputs)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conditional) and self.column == other.column and {*self.inputs} == {*other.inputs}


def conditional(graph: ADMG, variables: Variables, column: str, nodes: Iterable[str]) -> Conditional:
    """`column` given the columns of `nodes`, and those that precede it in its own node."""
    own = graph.columns(graph.node_of(column))
    inputs = sorted([*(name for node in nodes for name in graph.columns(node)), *own[: own.index(column)]])

    def like_a_treatment(name: str) -> tuple[bool, bool, int, bool]:
        node, variable = graph.node_of(name), variables[name]
        return (
            variable.width <= WIDEST_TREATMENT,
            len(graph.columns(node)) == 1,
            len(graph.parents(node)),
            variable.levels == 2,
        )

    return Conditional(column, tuple(sorted(inputs, key=like_a_treatment, reverse=True)))


def proxy_conditionals(graph: ADMG, variables: Variables) -> tuple[Conditional, ...]:
    """The factors of FeDCM's equation 9, in order. Each reads its Markov pillow: the predecessors that matter."""
    return tuple(conditional(graph, variables, name, graph.pillow(graph.node_of(name))) for name in graph.all_columns)


def component_columns(graph: ADMG, component: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for node in component for name in graph.columns(node))


def outside_parents(graph: ADMG, component: Iterable[str]) -> tuple[str, ...]:
    """Pa(S) without S, in the graph's order."""
    inside = set(component)
    parents = {parent for node in inside for parent in graph.parents(node)} - inside
    return tuple(node for node in graph.nodes if node in parents)


def covariate_columns(graph: ADMG) -> frozenset[str]:
    """The columns of root nodes that have several columns and no latent. Effects average over their real rows."""
    blocks = (node for node in graph.nodes if len(graph.columns(node)) > 1 and not graph.parents(node))
    return frozenset(component_columns(graph, (node for node in blocks if len(graph.c_component(node)) == 1)))


def small_table(variables: Variables, names: Iterable[str]) -> int:
    """The number of combinations of these columns if all are discrete and a sum over them is cheap, or else zero."""
    cells = math.prod(variables[name].levels for name in names)
    return cells if cells <= SMALL_TABLE else 0


def joint_cells(variables: Variables, inputs: Sequence[str]) -> int:
    """The number of combinations of a few discrete inputs, or zero for any other inputs.

    A network reads the combination too. An effect can rest on a combination that is rare in the data, and no
    measure of fit would notice that a smoother model got that one wrong.
    """
    cells = small_table(variables, inputs)
    return cells if len(inputs) > 1 and cells <= MOST_JOINT_CELLS else 0


def input_parts(features: Features, inputs: Sequence[str]) -> list[Tensor]:
    """What a network reads: each input's features, then the one-hot code of their `joint_cells`."""
    parts = [features[name] for name in inputs]
    if joint_cells(features.variables, inputs):
        codes = (features.codes[name] for name in inputs)
        parts.append(reduce(lambda joint, code: (joint.unsqueeze(3) * code.unsqueeze(2)).flatten(2, 3), codes))
    return parts


def input_width(variables: Variables, inputs: Sequence[str]) -> int:
    """A network without inputs reads a single zero."""
    return max(1, sum(variables[name].width for name in inputs) + joint_cells(variables, inputs))

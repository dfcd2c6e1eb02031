"""Which columns each network reads."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.heads import constant
from fedcm_lightning.models.layers import concatenate, outer
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.variables import Features, Variables, covariate_blocks
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.columns import ColumnType
from fedcm_lightning.tables.types.period import period_of
from fedcm_lightning.tables.types.scores import Score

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
    if not isinstance(variables[column].column, Score):
        inputs = [name for name in inputs if _is_for(variables[name].column, column)]

    def like_a_treatment(name: str) -> tuple[bool, bool, int, bool]:
        node, variable = graph.node_of(name), variables[name]
        return (
            variable.width <= WIDEST_TREATMENT,
            len(graph.columns(node)) == 1,
            len(graph.parents(node)),
            variable.levels == 2,
        )

    return Conditional(column, tuple(sorted(inputs, key=like_a_treatment, reverse=True)))


def _is_for(cause: ColumnType, column: str) -> bool:
    """A column reads its own scores, and not its siblings'.

    Two scores that measure one confounder with noise would leave more of it in an effect than each alone does in its
    own regression, where the two errors multiply.
    """
    return not isinstance(cause, Score) or cause.precedes or cause.target == column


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
    return frozenset(component_columns(graph, covariate_blocks(graph)))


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


def is_saturated(variables: Variables, inputs: Sequence[str]) -> bool:
    """Whether a linear model of these inputs can give each of their combinations its own value."""
    return bool(joint_cells(variables, inputs)) or (not inputs[1:] and all(variables[name].levels for name in inputs))


def input_parts(features: Features, inputs: Sequence[str]) -> list[Tensor]:
    """What a network reads: each input's features, then the one-hot code of their `joint_cells`."""
    parts = [features[name] for name in inputs]
    if joint_cells(features.variables, inputs):
        codes = (features.codes[name] for name in inputs)
        parts.append(reduce(outer, codes))
    return parts


def input_width(variables: Variables, inputs: Sequence[str]) -> int:
    """A network without inputs reads a single zero."""
    return max(1, sum(variables[name].width for name in inputs) + joint_cells(variables, inputs))


def bent(variables: Variables, inputs: Sequence[str]) -> list[str]:
    """The inputs that get a curve."""
    return [name for name in inputs if variables[name].bends]


def cosines(features: Features, names: Sequence[str], terms: int) -> Tensor:
    """For each of some numeric columns, the first `terms` cosines of its rank, `(..., columns * terms, rows)`.

    They are uncorrelated, and the k-th is scaled by 1/k, as the coefficients of a step fall off.
    """
    scores = concatenate(features.variables[name].normal_score(features[name]) for name in names)
    order = constant(tuple(range(1, terms + 1)), scores.device)
    angles, sizes = torch.special.ndtr(scores).unsqueeze(3) * (math.pi * order), 2**0.5 / order
    return (angles.cos() * sizes if angles.requires_grad else angles.cos_().mul_(sizes)).flatten(2, 3)


def informative(seen: Rows, chain: Sequence[Conditional], incomplete: Collection[str]) -> dict[str, Tensor]:
    """For each incomplete column, the rows that say something about its mechanism, `(sites, 1, rows)`.

    They show the column or something that follows from it. In the others, a draw would only echo the model.
    """
    telling = {name: ~seen[name].isnan() for name in incomplete}
    for each in reversed(chain):
        for name in telling.keys() & each.inputs:
            telling[name] = telling[name] | telling.get(each.column, True)
    return telling


def restarted(variables: Variables) -> tuple[str, ...]:
    """The columns of a long table whose mechanisms don't learn from its first period."""
    period = period_of({name: each.column for name, each in variables.items()})
    return period.restarted if period else ()


def conditionals_for(agreement: Agreement, variables: Variables) -> tuple[Conditional, ...]:
    """The proxies of the study's graph, then those that only another orientation of its undirected edges needs."""
    graphs = (agreement.graph, *agreement.orientations)
    return tuple(dict.fromkeys(each for graph in graphs for each in proxy_conditionals(graph, variables)))


def hidden_columns(agreement: Agreement, variables: Variables) -> list[str]:
    """Those whose unseen values are drawn while training. A missing cell that no proxy reads says nothing."""
    read = {name for each in conditionals_for(agreement, variables) for name in each.inputs}
    return sorted((agreement.incomplete & read) | agreement.noise.keys())

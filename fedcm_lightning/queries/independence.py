"""Whether the rows contradict an independence that the graph implies.

Each node is independent of its other predecessors, given its pillow; all other implied independences follow from
these. The test is the generalised covariance measure (Shah and Peters, 2020), with each site's own regressions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.stats import norm
from torch import Tensor

from fedcm_lightning.models.variables import DiscreteVariable
from fedcm_lightning.queries.basis import terms
from fedcm_lightning.queries.excerpt import FALSE_ALARM, Excerpt, some
from fedcm_lightning.queries.residuals import GROUPS, Residuals

MATERIAL = 0.1  # the correlation of the residuals
UNEXPLAINED = 0.05  # where the pillow explains all but this share of a term, what is left is the regression's own error
ROWS_PER_TERM = 3
MOST_CANDIDATES = 12
MOST_NAMED = 3


class Contradiction(NamedTuple):
    correlation: float
    column: str
    other: str


def independence_warnings(excerpt: Excerpt, found: Sequence[Residuals]) -> list[str]:
    graph = excerpt.study.graph
    probes = {name: _probes(excerpt, name) for name in graph.all_columns}
    others = {each.column: _others(graph.all_columns, each) for each in found}
    tests = sum(each.scores.shape[1] * probes[name].shape[1] for each in found for name in others[each.column])
    critical = norm.isf(FALSE_ALARM / (2 * max(1, tests)))
    strongest = (
        _confirmed(excerpt, each, {name: probes[name] for name in others[each.column]}, critical)
        for each in found
        if others[each.column]
    )
    if not (broken := sorted((each for each in strongest if each.correlation > MATERIAL), reverse=True)):
        return []
    listed = [_spell(each, graph.pillow(graph.node_of(each.column))) for each in broken[:MOST_NAMED]]
    rest = f"; so do {some(each.column for each in broken[MOST_NAMED:])} on others" if broken[MOST_NAMED:] else ""
    return [
        f"The data contradict an independence that the graph implies: {'; '.join(listed)}{rest}. An edge or a hidden "
        "common cause may be missing from the graph, and effects that depend on it may be wrong."
    ]


def _spell(each: Contradiction, pillow: Sequence[str]) -> str:
    given = f" given {some(pillow)}" if pillow else ""
    return f'"{each.column}" depends on "{each.other}"{given} (residual correlation {each.correlation:.2f})'


def _others(order: Sequence[str], each: Residuals) -> list[str]:
    inputs = set(each.inputs)
    return [name for name in order[: order.index(each.column)] if name not in inputs]


def _probes(excerpt: Excerpt, name: str) -> Tensor:
    """A column's terms, centred within each site. A number's size finds dependence that is U-shaped."""
    variable, present = excerpt.variables[name], excerpt.recording([name])
    probes = terms(variable, excerpt.rows[name], GROUPS)
    if not isinstance(variable, DiscreteVariable):
        probes = torch.cat([probes, probes[:, :1].abs()], 1)
    centres = (probes * present).sum(-1, keepdim=True) / excerpt.rows.counts[:, None, None]
    return (probes - centres) * present


def _confirmed(excerpt: Excerpt, each: Residuals, others: dict[str, Tensor], critical: float) -> Contradiction:
    """A dependence must show both in all rows and in those that have every input.

    Either alone can mislead: the first if the model draws missing inputs badly, the second by its selection.
    """
    present = each.design[:, :1]
    found = _strongest(each, others, critical, present)
    if found.correlation <= MATERIAL or excerpt.study.incomplete.isdisjoint(each.inputs):
        return found
    complete = present * ~sum((excerpt.seen[name] for name in each.inputs), present).isnan()
    return min(found, _strongest(each, {found.other: others[found.other]}, norm.isf(FALSE_ALARM), complete))


def _strongest(each: Residuals, others: dict[str, Tensor], critical: float, present: Tensor) -> Contradiction:
    """The largest correlation, in the `present` rows, among those whose statistic passes `critical`; or zero."""
    rows = present.sum(-1, keepdim=True)
    affordable = (rows // ROWS_PER_TERM).clamp(max=each.design.shape[1])
    present = present * (affordable >= min(each.plain, MOST_CANDIDATES))
    design = (each.design * present * (torch.arange(each.design.shape[1])[:, None] < affordable)).double()
    inverse = torch.linalg.inv(design @ design.mT + 1e-4 * torch.eye(design.shape[1]))

    def unexplained(values: Tensor) -> Tensor:
        values = (values * present).double()
        return values - values @ design.mT @ inverse @ design

    scores, probes = unexplained(each.scores), torch.cat(list(others.values()), 1) * present
    names = [name for name, own in others.items() for _ in range(own.shape[1])]
    covariances, totals = (scores.float() @ probes.mT).sum(0), probes.square().sum((0, 2)) + 1e-9
    chosen = (covariances.abs().amax(0) / totals.sqrt()).topk(min(MOST_CANDIDATES, len(names))).indices
    covariances, left = covariances[:, chosen].abs(), unexplained(probes[:, chosen]).square()
    shrunk = rows / (rows - affordable).clamp(min=1)  # a regression makes its residuals too small
    spreads = (shrunk * scores.square() @ left.mT).sum(0).sqrt()
    counted = (present * probes[:, chosen].any(-1, keepdim=True)).double()  # the sites that have both columns
    sizes = (scores.square() @ counted.mT).sum(0) * (left.sum((0, 2)) + UNEXPLAINED * totals[chosen])
    correlations = (covariances / (sizes + 1e-9).sqrt() * (covariances > critical * spreads)).amax(0)
    return Contradiction(float(correlations.max()), each.column, names[chosen[correlations.argmax()]])

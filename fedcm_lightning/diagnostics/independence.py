"""Whether the rows contradict an independence that the graph implies.

Each node is independent of its other predecessors, given its pillow; all other implied independences follow from
these. The test is the generalised covariance measure (Shah and Peters, 2020), with each site's own regressions.
"""

import math
from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import torch
from scipy.stats import norm
from torch import Tensor

from fedcm_lightning.diagnostics.history import VIEWS, history, missing_lags, unread_lags
from fedcm_lightning.diagnostics.residuals import GROUPS, Residuals, residuals
from fedcm_lightning.diagnostics.subsample import FALSE_ALARM, Subsample
from fedcm_lightning.errors import some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import Computed, Statistic, Sum, Sums
from fedcm_lightning.graph import ADMG
from fedcm_lightning.graph.lags import split
from fedcm_lightning.models.basis import terms
from fedcm_lightning.models.structure import proxy_conditionals
from fedcm_lightning.models.variables import Variable
from fedcm_lightning.tables import Schema
from fedcm_lightning.tables.types.period import period_of
from fedcm_lightning.tables.types.scores import Score

MATERIAL = 0.1  # the correlation of the residuals
UNEXPLAINED = 0.05  # where the pillow explains all but this share of a term, what is left is the regression's own error
ROWS_PER_TERM = 3
MOST_CANDIDATES = 12
MOST_NAMED = 3
GROSS = 0.01  # of the usual chance of a false alarm, for an imbalance between arms that are said to be randomised


class Contradiction(NamedTuple):
    correlation: float
    column: str
    other: str


class ResidualCovariances(Statistic):
    """Between each column's residuals and the terms of the columns that it should be independent of."""

    name = "independence"

    chosen: dict[str, list[int]] | None = None  # by column, the terms whose test needs more sums
    complete: bool = False  # whether to keep to the rows that have every input

    def __call__(self, sites: Sites) -> Computed:
        (subsample, found), sums = residuals(sites), dict[str, Sum]()
        names = [*found, *unread_lags(schema := subsample.agreement.schema)]
        probes = sites.cached("probes", None, lambda: {name: _probes(subsample, name) for name in names})
        for name in found if self.chosen is None else self.chosen:
            each = found[name]
            if others := _others([*found], name, each.inputs, schema):
                present = each.design[:, :1]
                if self.complete:
                    present = present * ~sum((subsample.seen[name] for name in each.inputs), present).isnan()
                own = torch.cat([probes[other] for other in others], 1)
                parts = _sums(subsample, each, own, present, None if self.chosen is None else self.chosen[name])
                sums |= {f"{name}/{key}": Sum(value, sites.people(present[:, 0])) for key, value in parts.items()}
        return sums


def independence_warnings(federation: Federation) -> list[Finding]:
    """A dependence must show both in all rows and in those that have every input.

    Either alone can mislead: the first if the model draws missing inputs badly, the second by its selection.
    """
    graph, schema, variables = federation.agreement.graph, federation.agreement.schema, federation.variables
    controls = federation.settings.dataset.negative_controls or ()  # which the sites leave out
    inputs = {each.column: each.inputs for each in proxy_conditionals(graph, variables) if each.column not in controls}
    widths = {name: _terms(each, torch.zeros(1, 1, 1)).shape[1] for name, each in variables.items()}
    lags, period = unread_lags(schema), period_of(schema)
    widths |= {lag: VIEWS * terms(variables[split(lag)[0]], torch.zeros(1, 1, 1), GROUPS).shape[1] for lag in lags}
    # What a lag would explain adds up over a unit's periods.
    material = dict.fromkeys(lags, MATERIAL / math.sqrt(period.count if period else 1))
    probes = {
        name: [each for each in _others([*inputs], name, inputs[name], schema) for _ in range(widths[each])]
        for name in inputs
    }
    first = federation.total(ResidualCovariances()) if any(probes.values()) else {}
    chosen, tests = {}, 0
    for name in (name for name in probes if f"{name}/covariances" in first):
        covariances, totals = first[f"{name}/covariances"], first[f"{name}/totals"] + 1e-9
        chosen[name] = (
            (covariances.abs().amax(0) / totals.sqrt()).topk(min(MOST_CANDIDATES, len(totals))).indices.tolist()
        )
        tests += covariances.numel()

    def arms(*pair: str) -> tuple[str, str] | None:
        """A randomised treatment and a column that it doesn't cause, if that is what they are."""
        ways = ((a, b) for a, b in permutations(pair) if a in federation.agreement.randomised and b not in lags)
        return next(((a, b) for a, b in ways if not _follows(graph, b, a)), None)

    def strongest(chosen: dict[str, list[int]], level: float, complete: bool) -> dict[str, Contradiction]:
        sums = federation.total(ResidualCovariances(chosen=chosen, complete=complete)) if chosen else {}
        found = {}
        for name, others in ((name, [probes[name][at] for at in own]) for name, own in chosen.items()):
            levels = [level * (GROSS if arms(name, each) and not complete else 1) for each in others]
            found[name] = _strongest(sums, name, others, levels, [material.get(each, MATERIAL) for each in others])
        return {name: each for name, each in found.items() if each.correlation}

    found = strongest(chosen, FALSE_ALARM / (2 * max(1, tests)), complete=False)
    unsure = {
        name: [index for index, other in enumerate(probes[name]) if other == each.other]
        for name, each in found.items()
        if not federation.agreement.incomplete.isdisjoint(inputs[name])
    }
    confirmed = strongest(unsure, FALSE_ALARM, complete=True)
    kept = (
        min(each, confirmed.get(name, each)) for name, each in found.items() if name in confirmed or name not in unsure
    )
    broken = {each: arms(each.column, each.other) for each in sorted(kept, reverse=True)}
    pairs = [*filter(None, broken.values())]
    return [
        *(_imbalance(name, [other for each, other in pairs if each == name]) for name in dict(pairs)),
        *_dependence(graph, [each for each, pair in broken.items() if not pair and each.other not in lags]),
        *missing_lags(schema, [(each.column, each.other) for each in broken if each.other in lags]),
    ]


def _follows(graph: ADMG, column: str, cause: str) -> bool:
    return graph.node_of(column) in graph.descendants(graph.children(graph.node_of(cause)))


def _imbalance(treatment: str, others: Sequence[str]) -> Finding:
    return Finding(
        "imbalance",
        f'"{treatment}" is declared randomised, but its arms differ in {some(others)} by more than chance explains. '
        "If whole groups were randomised, name them in dataset.cluster. Draw an edge to the treatment from what the "
        "randomisation was stratified by, and from it to what was measured later. Otherwise the randomisation may "
        "have failed, or rows were lost after it.",
        [treatment, *others],
    )


def _dependence(graph: ADMG, broken: Sequence[Contradiction]) -> list[Finding]:
    if not broken:
        return []
    named = [name for each in broken for name in (each.column, each.other, *graph.pillow(graph.node_of(each.column)))]
    listed = [_spell(each, graph.pillow(graph.node_of(each.column))) for each in broken[:MOST_NAMED]]
    rest = f"; so do {some(each.column for each in broken[MOST_NAMED:])} on others" if broken[MOST_NAMED:] else ""
    return [
        Finding(
            "dependence",
            f"The data contradict an independence that the graph implies: {'; '.join(listed)}{rest}. An edge or a "
            "hidden common cause may be missing from the graph, and effects that depend on it may be wrong.",
            named,
        )
    ]


def _spell(each: Contradiction, pillow: Sequence[str]) -> str:
    given = f" given {some(pillow)}" if pillow else ""
    return f'"{each.column}" depends on "{each.other}"{given} (residual correlation {each.correlation:.2f})'


def _others(order: Sequence[str], column: str, inputs: Sequence[str], schema: Schema) -> list[str]:
    """A score is no whole account of its column, so the graph implies no independence of it, nor given it."""
    if any(isinstance(schema[name], Score) for name in (column, *inputs)):
        return []
    earlier = (name for name in order[: order.index(column)] if not isinstance(schema[name], Score))
    found, period = [*(name for name in earlier if name not in inputs), *unread_lags(schema, column)], period_of(schema)
    # Of the columns that share a hidden cause with it, a long table's mechanism reads only those that have effects.
    tied = {*period.confounded} - {*period.sources.values()} if period and column in period.confounded else ()
    return [name for name in found if split(name)[0] not in tied]


def _terms(variable: Variable, values: Tensor) -> Tensor:
    """A number's size finds dependence that is U-shaped."""
    probes = terms(variable, values, GROUPS)
    return probes if variable.levels else torch.cat([probes, probes[:, :1].abs()], 1)


def _probes(subsample: Subsample, name: str) -> Tensor:
    """The terms of a column or of an unread lag, centred within each site."""
    is_column = name in subsample.variables
    present = subsample.recording([name if is_column else split(name)[0]])
    own = _terms(subsample.variables[name], subsample.rows[name]) if is_column else history(subsample, name)
    probes = subsample.common(own * present)
    means = (probes * subsample.weights).sum(-1, keepdim=True) / subsample.rows.counts[:, None, None]
    return (probes - means) * present


def _sums(
    subsample: Subsample, each: Residuals, probes: Tensor, present: Tensor, chosen: Sequence[int] | None
) -> dict[str, Tensor]:
    """The regressions are weighted, by scaling each row with the root of its sampling weight."""
    rows, root = present.sum(-1, keepdim=True), subsample.weights.sqrt()
    affordable = (rows // ROWS_PER_TERM).clamp(max=each.design.shape[1])
    present = present * (affordable >= min(each.plain, MOST_CANDIDATES))
    design = (each.design * root * present * (torch.arange(each.design.shape[1])[:, None] < affordable)).double()
    inverse = torch.linalg.inv(design @ design.mT + 1e-4 * torch.eye(design.shape[1]))

    def unexplained(values: Tensor) -> Tensor:
        values = (values * present).double()
        return values - values @ design.mT @ inverse @ design

    scores, probes = unexplained(each.scores * root), (probes if chosen is None else probes[:, chosen]) * root * present
    sums = {"covariances": scores.float() @ probes.mT, "totals": probes.square().sum(-1)}
    if chosen is None:
        return sums
    left = unexplained(probes)
    spreads = scores.square() @ left.square().mT
    if subsample.has_design:
        spreads = spreads.maximum(subsample.by_cluster(scores[:, :, None] * left[:, None]).square().sum(-1))
    shrunk = rows / (rows - affordable).clamp(min=1)  # a regression makes its residuals too small
    counted = (present * probes.any(-1, keepdim=True)).double()  # the sites that have both columns
    return sums | {
        "spreads": shrunk * spreads,
        "scores": scores.square() @ counted.mT,
        "left": left.square().sum(-1),
    }


def _strongest(
    sums: Sums, column: str, others: Sequence[str], levels: Sequence[float], least: Sequence[float]
) -> Contradiction:
    """The largest correlation among those that are significant at their `levels` and above their `least`; or zero."""
    covariances, totals, spreads, scores, left = (
        sums[f"{column}/{key}"] for key in ("covariances", "totals", "spreads", "scores", "left")
    )
    significant = covariances.abs() > torch.from_numpy(norm.isf(levels)) * spreads.sqrt()
    correlations = (covariances.abs() / (scores * (left + UNEXPLAINED * totals) + 1e-9).sqrt() * significant).amax(0)
    correlations = correlations * (correlations > torch.tensor(least))
    return Contradiction(float(correlations.max()), column, others[int(correlations.argmax())])

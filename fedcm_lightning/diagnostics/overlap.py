"""Whether rows of every kind have the treatments that an effect compares.

A cross-fitted propensity score ranks the rows, and then plain counts decide: a score that is wrong or overfitted can
miss a gap, but it can't invent one. The sites pool only sums, of the regression's gradient and of the counts.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import scipy  # it loads the optimisers when they are first used
import torch
from scipy.special import gammaincinv
from torch import Tensor
from torch.nn.functional import softplus

from fedcm_lightning.diagnostics.support import FEW_ROWS, RowsNear
from fedcm_lightning.errors import some
from fedcm_lightning.estimands.estimand import NEAR, Condition, Estimand
from fedcm_lightning.estimands.wording import spell, spell_conditions
from fedcm_lightning.estimators.expectation import relevant_graph
from fedcm_lightning.estimators.selection import meeting, near, on_grid
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import Computed, Counts, Statistic, Subject, Sum, Sums
from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.basis import curves, terms
from fedcm_lightning.models.rows import Rows, take, tally
from fedcm_lightning.models.structure import component_columns
from fedcm_lightning.models.variables import Variable

MOST_ROWS, MOST_CELLS, FEWEST_ROWS = 2**14, 2**19, 16
MOST_LEVELS, MOST_TERMS = 64, 48
FOLDS, STEPS, RIDGE = 3, 20, 1.0
CUTS = torch.linspace(-16, 8, 241)  # of the score, a log-odds
# A share q of the rows is bare if the treatment is at most SLOPE * q times as common there as overall. A dose varies
# smoothly, so a model bridges a gap in it more safely than one between levels.
LEVEL_SLOPE, DOSE_SLOPE, MOST_RATIO = 0.4, 0.1, 0.15
SITE = "the site"


class Overlap(Statistic):
    """The sums of one step of the test, over the rows that meet the condition. Each step adds to the arguments."""

    name, consent = "overlap", "answers"

    covariates: tuple[str, ...]
    by_site: bool  # whether the site is one more covariate
    given: tuple[Condition, ...]
    among: tuple[Condition, ...]  # on the treatment itself: the rows that need others like them
    setting: dict[str, float]
    share: float  # of the rows that are read
    centres: list[float] | None = None  # of each term
    scales: list[float] | None = None
    slopes: list[list[float]] | None = None  # for each fold: an intercept, then one for each term
    step: Literal["moments", "gradient", "bins", "gaps"] = "moments"
    cut: int = 0  # the last bin of the bare rows

    def __call__(self, sites: Sites) -> Computed:
        arguments = repr([self.covariates, self.by_site, self.given, self.among, self.setting, self.share])
        design, treated, weights, wanted, positions = sites.cached("overlap", arguments, lambda: self._rows(sites))
        held_out = torch.arange(design.shape[-1]) % FOLDS == torch.arange(FOLDS)[:, None]

        def in_place(marked: Tensor) -> Tensor:
            found = marked.new_zeros(*marked.shape[:2], len(sites.trained.rows))
            return found.scatter_(2, positions[:, None].expand_as(marked), marked)

        people, sides = (sites.people(in_place(each)) for each in (weights, torch.cat([treated, weights - treated], 1)))
        if self.step == "moments":
            arms = torch.cat([treated, weights - treated], 1)
            sums = {"rows": weights.sum((1, 2)), "squares": design.square().sum(-1), "sums": design.sum(-1)}
            # Two folds' sums differ by the rows of both.
            folds = sites.people(in_place((arms.unsqueeze(2) * held_out).flatten(1, 2))).unflatten(1, (2, 1, FOLDS))
            arms = (arms.unsqueeze(2) * ~held_out).flatten(1, 2)
            behind = sites.people(in_place(arms)), folds.expand(-1, -1, FOLDS, -1).flatten(1, 2)
            return {
                **{name: Sum(each, people[:, 0]) for name, each in sums.items()},
                **{"arms": Sum(arms.sum(-1), *behind), "arm_sums": Sum(arms @ design.mT, *behind)},
                "people": Sum(people[:, 0], people[:, 0]),
                "treated": Counts(treated.sum((1, 2)), sides[:, 0]),
            }
        centred = (design - torch.tensor(self.centres)[:, None]) / torch.tensor(self.scales)[:, None]
        x = torch.cat([weights, centred], 1)
        scores = torch.tensor(self.slopes) @ x
        if self.step == "gradient":
            own = weights * ~held_out
            loss = (own * (softplus(scores) - treated * scores)).double().sum((1, 2))
            found = {"loss": loss, "gradient": (own * (scores.sigmoid() - treated)) @ x.mT}
            return {name: Sum(each, people[:, 0]) for name, each in found.items()}
        bins = torch.bucketize((scores * held_out).sum(1, keepdim=True), CUTS)
        if self.step == "bins":
            # A person counts from the lowest bin that holds one of their rows.
            persons, below = take(sites.trained.identity, positions)[:, :1], {}
            for name, each in (("rows", wanted), ("treated", treated)):
                lowest = bins.new_full((len(bins), 1, int(persons.max()) + 1), len(CUTS) + 1)
                lowest.scatter_reduce_(2, persons, bins.where(each > 0, len(CUTS) + 1), "amin")
                heads = tally(lowest, torch.ones(lowest.shape), len(CUTS) + 2)[:, 0, :-1]
                below[name] = Counts(tally(bins, each, len(CUTS) + 1)[:, 0].cumsum(-1), heads.cumsum(-1))
            return below
        groups = torch.cat([wanted * (bins <= self.cut), treated], 1)
        found = {"rows": groups.sum(-1), "sums": groups @ centred.mT}
        return {name: Sum(each, sites.people(in_place(groups))) for name, each in found.items()}

    def subject(self) -> Subject:
        return Subject(tuple(self.setting), (), (self.given, (*self.given, *self.among)))

    def _rows(self, sites: Sites) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        variables = sites.trained.dcm.variables
        rows, positions = _subgroup(sites, self.given, self.share)
        treated = near(rows, variables, on_grid(sites, self.setting), 2 * NEAR)
        blocks = [_terms(variables[name], rows[name]) for name in self.covariates]
        if self.by_site:
            blocks.append(((treated.sum(-1) + 0.5) / (rows.weights.sum(-1) + 1)).logit()[..., None].expand_as(treated))
        design = torch.cat([rows.weights[:, :0], *blocks], 1) * rows.weights
        design = design * sites.telling(design, rows.weights, take(sites.trained.identity, positions))
        return design, treated, rows.weights, meeting(rows, variables, self.among), positions


def overlap_warnings(federation: Federation, graph: ADMG, estimand: Estimand, rows: float) -> list[Finding]:
    """A warning if, among a sizeable share of the `rows` that meet the condition, hardly any has a compared value."""
    variables, schema = federation.variables, federation.agreement.schema
    given = tuple(each for each in estimand.given if each.column not in estimand.treatments)
    among = tuple(each for each in estimand.given if each.column in estimand.treatments)
    covariates, learners = _covariates(graph, estimand)
    by_site = not federation.agreement.shared.issuperset(learners)  # then a site can't lean on the others' rows
    if not (covariates or by_site or given):
        return []
    discrete = all(variables[name].levels for name in estimand.treatments)
    within = f" where {spell_conditions(schema, estimand.given)}" if estimand.given else ""
    share = min(1.0, min(MOST_ROWS, MOST_CELLS / (1 + len(covariates))) / max(1.0, rows))
    fitted: Overlap | None = None
    for setting in filter(None, (estimand.settings[0], estimand.settings[-1])):
        test = Overlap(covariates=covariates, by_site=by_site, given=given, among=among, setting=setting, share=share)
        moments = federation.total(test)
        if given and not moments["treated"] and federation.total(RowsNear(settings=[setting]))["rows"]:
            return [
                _warning(
                    estimand, [each.column for each in given], f"hardly any row{within} has {spell(schema, setting)}"
                )
            ]
        if not len(moments["sums"]) or moments["treated"] < FEW_ROWS:
            continue
        if (
            fitted and fitted.setting != setting and not by_site and [variables[name].levels for name in setting] == [2]
        ):  # the other arm's, negated
            test = fitted.model_copy(update={"setting": setting, "slopes": (-np.array(fitted.slopes)).tolist()})
        else:
            test = fitted = _with_propensity(federation, test, moments)
        bins = federation.total(test.model_copy(update={"step": "bins"}))
        visits = float(moments["rows"] / moments["people"].clamp(min=1))
        if (cut := _last_bare(bins["rows"] / visits, bins["treated"] / visits, discrete)) is not None:
            count, size = round(float(bins["treated"][cut])), round(float(bins["rows"][cut]))
            finding = (
                f"among {size / bins['rows'][-1]:.0%} of the rows{within}, about {count:,} of {size:,} have "
                f"{'' if discrete else 'about '}{spell(schema, setting)}"
            )
            widths = {name: _terms(variables[name], torch.zeros(1, 1, 1)).shape[1] for name in covariates}
            gaps = federation.total(test.model_copy(update={"step": "gaps", "cut": cut}))
            return [_warning(estimand, _responsible(widths | ({SITE: 1} if by_site else {}), gaps), finding)]
    return []


def _warning(estimand: Estimand, covariates: Sequence[str], finding: str) -> Finding:
    named = some(covariates).replace(f'"{SITE}"', SITE)
    return Finding(
        "overlap",
        f"The groups of {some(estimand.treatments)} don't overlap in {named}: {finding}. For those rows the answer is "
        "the model's extrapolation, which its interval doesn't cover. Keep to rows that could have had "
        "either value, with given=.",
        [*estimand.treatments, *covariates],
    )


def _covariates(graph: ADMG, estimand: Estimand) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The columns at whose every value the treatments must occur, and those whose mechanisms need that.

    They are what the affected mechanisms read beside the treatment. Its descendants follow it under an intervention
    too, so they count only before a node that is confounded with it: a front door. Instruments don't count.
    """
    relevant, treated = relevant_graph(graph, estimand), {graph.node_of(name) for name in estimand.treatments}
    affected = relevant.descendants(treated.intersection(relevant.nodes)) - treated
    candidates = {*relevant.nodes}.union(*map(graph.c_component, affected))
    nodes: set[str] = set()
    for node in affected:
        pillow = candidates.intersection(graph.pillow(node))
        if not treated.isdisjoint(pillow):
            nodes |= pillow - affected if treated.isdisjoint(graph.c_component(node)) else pillow
    columns = component_columns(graph, graph.ordered(nodes))
    return tuple(name for name in columns if name not in estimand.treatments), component_columns(graph, affected)


def _subgroup(sites: Sites, given: Sequence[Condition], share: float) -> tuple[Rows, Tensor]:
    """The rows that meet the condition, and their positions. Past a `share` they are left out, many at a time."""
    rows, fewest = sites.trained.rows, sites.gate.smallest_batch(FOLDS)
    matches = meeting(rows, sites.trained.dcm.variables, given)
    counts = matches.sum((1, 2)).long()
    wanted = (share * counts).ceil().long().clamp(max=max(FEWEST_ROWS, 4 * MOST_ROWS // len(sites.agreement.sites)))
    counts = counts - (counts - wanted).clamp(min=0) // fewest * fewest
    positions = matches[:, 0].argsort(descending=True, stable=True)[:, : max(1, int(counts.max()))]
    weights = (torch.arange(positions.shape[1]) < counts[:, None, None]).float()
    return Rows(rows.columns, take(rows.values, positions), weights, counts), positions


def _terms(variable: Variable, values: Tensor) -> Tensor:
    return torch.cat([terms(variable, values, MOST_LEVELS), *curves([variable], [values], most=5)], 1)


def _with_propensity(federation: Federation, test: Overlap, moments: Sums) -> Overlap:
    """For each fold, a ridge logistic regression on the other folds' most telling terms."""
    rows = float(moments["rows"].clamp(min=1))
    centres = moments["sums"] / rows
    scales = (moments["squares"] / rows - centres.square()).clamp(min=0.01).sqrt()
    treated, others = (moments["arm_sums"] / moments["arms"].clamp(min=1)[:, None] / scales).chunk(2)
    telling = (treated - others).abs().argsort(descending=True).argsort() < MOST_TERMS
    free = np.hstack([np.ones((FOLDS, 1)), telling.numpy()])
    test = test.model_copy(update={"centres": centres.tolist(), "scales": scales.tolist(), "step": "gradient"})

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        slopes = flat.reshape(free.shape)
        sums = federation.total(test.model_copy(update={"slopes": slopes.tolist()}))
        gradient = (sums["gradient"].numpy() + RIDGE * slopes) * free
        return (float(sums["loss"]) + RIDGE * (flat @ flat) / 2) / rows, gradient.ravel() / rows

    found = scipy.optimize.minimize(
        loss, np.zeros(free.size), jac=True, method="L-BFGS-B", options={"maxfun": STEPS, "gtol": 1e-3}
    )
    return test.model_copy(update={"slopes": found.x.reshape(free.shape).tolist()})


def _last_bare(rows: Tensor, hits: Tensor, discrete: bool) -> int | None:
    """From cumulative counts of people: the most bins, from the lowest up, among which the treatment is surely rare."""
    share = rows / rows[-1]
    at_most = torch.from_numpy(gammaincinv(hits.numpy() + 1, 0.95))  # the upper limit of a Poisson mean
    limit = ((LEVEL_SLOPE if discrete else DOSE_SLOPE) * share).clamp(max=MOST_RATIO)
    sure = (at_most <= limit * share * min(hits[-1], rows[-1])).nonzero()
    return int(sure.max()) if len(sure) else None


def _responsible(widths: Mapping[str, int], groups: Sums) -> list[str]:
    """The covariates in which the bare rows differ most from the treated ones."""
    bare, treated = groups["sums"] / groups["rows"].clamp(min=1)[:, None]
    widest = {
        name: float(each.max())
        for name, each in zip(widths, (bare - treated).abs().split([*widths.values()]), strict=True)
    }
    ranked = sorted(widest, key=widest.__getitem__, reverse=True)
    return [name for name in ranked[:3] if widest[name] >= widest[ranked[0]] / 2]

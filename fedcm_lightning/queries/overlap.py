"""Whether rows of every kind have the treatments that an effect compares.

A cross-fitted propensity score ranks the rows, and then plain counts decide: a score that is wrong or overfitted can
miss a gap, but it can't invent one. The sites pool only sums, of the regression's moments and of the counts.
"""

from collections.abc import Mapping, Sequence

import torch
from scipy.stats import gamma
from torch import Tensor

from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.rows import Rows, take
from fedcm_lightning.models.structure import component_columns
from fedcm_lightning.models.variables import DiscreteVariable, Variables
from fedcm_lightning.queries.basis import curves, terms
from fedcm_lightning.queries.excerpt import some
from fedcm_lightning.queries.expectation import Question, relevant_graph
from fedcm_lightning.queries.questions import Asked
from fedcm_lightning.queries.support import FEW_ROWS, NEAR, near, spell
from fedcm_lightning.training.simulation import Trained

MOST_ROWS, MOST_CELLS, FEWEST_ROWS = 2**14, 2**19, 16
MOST_LEVELS, MOST_TERMS = 64, 48
FOLDS, NEWTON_STEPS, RIDGE = 3, 6, 1.0
CUTS = torch.linspace(-16, 8, 241)  # of the score, a log-odds
# A share q of the rows is bare if the treatment is at most SLOPE * q times as common there as overall. A dose varies
# smoothly, so a model bridges a gap in it more safely than one between levels.
LEVEL_SLOPE, DOSE_SLOPE, MOST_RATIO = 0.4, 0.1, 0.15
SITE = "the site"


@torch.no_grad()
def overlap_warnings(trained: Trained, graph: ADMG, asked: Asked) -> list[str]:
    """A warning if, among a sizeable share of the rows that meet the condition, almost none has a compared setting."""
    question, variables, schema = asked.question, trained.dcm.variables, trained.study.schema
    covariates, learners = _covariates(graph, question)
    rows = _subgroup(trained.rows, variables, question.given, len(covariates))
    discrete = all(isinstance(variables[name], DiscreteVariable) for name in question.treatments)
    within = f" where {spell(schema, question.given)}" if question.given else ""
    blocks = {name: _terms(variables, rows, name) for name in covariates}
    for setting in asked.settings:
        treated = near(rows, variables, setting, 2 * NEAR)
        if question.given and not treated.any() and near(trained.rows, variables, setting, 2 * NEAR).any():
            return [_warning(question, question.given, f"no row{within} has {spell(schema, setting)}")]
        if not trained.study.shared.issuperset(learners):  # then a site can't lean on the others' rows
            odds = ((treated.sum(-1) + 0.5) / (rows.weights.sum(-1) + 1)).logit()
            blocks[SITE] = odds[..., None].expand_as(treated)
        if not blocks or treated.sum() < FEW_ROWS:
            continue
        design = _standardised(torch.cat(list(blocks.values()), 1), rows.weights)
        bare = _bare(_propensity(design, treated, rows.weights), treated, rows.weights, discrete)
        if bare.any():
            count, size = int((bare * treated).sum()), int(bare.sum())
            finding = (
                f"among {size / rows.weights.sum():.0%} of the rows{within}, {count:,} of {size:,} have "
                f"{'' if discrete else 'about '}{spell(schema, setting)}"
            )
            return [_warning(question, _responsible(blocks, design, bare, treated), finding)]
    return []


def _warning(question: Question, covariates: Sequence[str] | Mapping[str, float], finding: str) -> str:
    named = some(covariates).replace(f'"{SITE}"', SITE)
    return (
        f"The groups of {some(question.treatments)} don't overlap in {named}: {finding}. For those rows the answer is "
        "the model's extrapolation, which its interval doesn't cover. Keep to rows that could have had either value."
    )


def _covariates(graph: ADMG, question: Question) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The columns at whose every value the treatments must occur, and those whose mechanisms need that.

    They are what the affected mechanisms read beside the treatment. Its descendants follow it under an intervention
    too, so they count only before a node that is confounded with it: a front door. Instruments don't count.
    """
    relevant, treated = relevant_graph(graph, question), {graph.node_of(name) for name in question.treatments}
    affected = relevant.descendants(treated.intersection(relevant.nodes)) - treated
    candidates = {*relevant.nodes}.union(*map(graph.c_component, affected))
    nodes: set[str] = set()
    for node in affected:
        pillow = candidates.intersection(graph.pillow(node))
        if not treated.isdisjoint(pillow):
            nodes |= pillow - affected if treated.isdisjoint(graph.c_component(node)) else pillow
    columns = component_columns(graph, graph.ordered(nodes))
    return tuple(name for name in columns if name not in question.treatments), component_columns(graph, affected)


def _subgroup(rows: Rows, variables: Variables, given: Mapping[str, float], covariates: int) -> Rows:
    """The rows that meet the condition; past the cap, a random share of each site's."""
    matches = near(rows, variables, given)
    counts = matches.sum((1, 2))
    share = min(1.0, min(MOST_ROWS, MOST_CELLS / (1 + covariates)) / float(counts.sum().clamp(min=1)))
    counts = (share * counts).ceil().long().clamp(max=max(FEWEST_ROWS, 4 * MOST_ROWS // len(counts)))
    positions = matches[:, 0].argsort(descending=True, stable=True)[:, : max(1, int(counts.max()))]
    weights = (torch.arange(positions.shape[1]) < counts[:, None, None]).float()
    return Rows(rows.columns, take(rows.values, positions), weights, counts)


def _terms(variables: Variables, rows: Rows, name: str) -> Tensor:
    variable = variables[name]
    return torch.cat([terms(variable, rows[name], MOST_LEVELS), *curves([variable], [rows[name]], most=5)], 1)


def _mean(design: Tensor, weights: Tensor) -> Tensor:
    return (design @ weights.mT).sum(0) / weights.sum().clamp(min=1)


def _standardised(design: Tensor, weights: Tensor) -> Tensor:
    centred = design - _mean(design, weights)
    return centred / _mean(centred.square(), weights).sqrt().clamp(min=0.1)


def _propensity(design: Tensor, treated: Tensor, weights: Tensor) -> Tensor:
    """Each row's log-odds, from a ridge logistic regression on the other folds' most telling terms."""
    fold, scores = torch.arange(design.shape[-1]) % FOLDS, torch.zeros_like(weights)
    for held_out in range(FOLDS):
        own = weights * (fold != held_out)
        telling = (_mean(design, own * treated) - _mean(design, own * (1 - treated))).abs()[:, 0]
        x = torch.cat([weights, design[:, telling.topk(min(MOST_TERMS, len(telling))).indices]], 1).double()
        slopes, ridge = x.new_zeros(x.shape[1]), RIDGE * torch.eye(x.shape[1]).double()
        for _ in range(NEWTON_STEPS):
            chances = (slopes @ x).sigmoid()[:, None]
            gradient = (x @ (own * (treated - chances)).mT).sum(0)[:, 0] - ridge @ slopes
            curvature = torch.einsum("sar,sbr->ab", x * (own * chances * (1 - chances)), x)
            slopes = slopes + torch.linalg.solve(curvature + ridge, gradient)
        scores = torch.where(fold == held_out, (slopes @ x)[:, None].float(), scores)
    return scores


def _bare(scores: Tensor, treated: Tensor, weights: Tensor, discrete: bool) -> Tensor:
    """The most rows, from the lowest score up, among which the treatment is surely rare. Possibly none."""
    bins = torch.bucketize(scores, CUTS)
    rows, hits = (bins.flatten().bincount(each.flatten()).cumsum(0).double() for each in (weights, treated))
    share = rows / rows[-1]
    at_most = torch.from_numpy(gamma.ppf(0.95, hits + 1))  # the upper limit of a Poisson mean
    limit = ((LEVEL_SLOPE if discrete else DOSE_SLOPE) * share).clamp(max=MOST_RATIO)
    sure = (at_most <= limit * share * hits[-1]).nonzero()
    return weights * (bins <= (sure.max() if len(sure) else -1))


def _responsible(blocks: Mapping[str, Tensor], design: Tensor, bare: Tensor, treated: Tensor) -> list[str]:
    """The covariates in which the bare rows differ most from the treated ones."""
    gaps = (_mean(design, bare) - _mean(design, treated)).abs()[:, 0].split([each.shape[1] for each in blocks.values()])
    widest = {name: float(each.max()) for name, each in zip(blocks, gaps, strict=True)}
    ranked = sorted(widest, key=widest.__getitem__, reverse=True)
    return [name for name in ranked[:3] if widest[name] >= widest[ranked[0]] / 2]

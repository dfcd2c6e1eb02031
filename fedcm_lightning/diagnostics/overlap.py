"""Whether rows of every kind have the treatments that an effect compares.

The proxies' cross-fitted propensity ranks the rows, and then plain counts decide: a score that is wrong or overfitted
can miss a gap, but it can't invent one.
"""

from collections.abc import Sequence

import torch
from scipy.special import gammaincinv
from torch import Tensor

from fedcm_lightning.diagnostics.support import FEW_ROWS, RowsNear
from fedcm_lightning.errors import some
from fedcm_lightning.estimands.estimand import NEAR, Condition, Estimand
from fedcm_lightning.estimands.wording import spell, spell_conditions
from fedcm_lightning.estimators.batches import Block, own_rows
from fedcm_lightning.estimators.expectation import relevant_graph
from fedcm_lightning.estimators.selection import meeting, near, on_grid
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import Computed, Counts, Statistic, Subject, Sum
from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.basis import curves, terms
from fedcm_lightning.models.rows import tally
from fedcm_lightning.models.structure import component_columns, input_width, proxy_conditionals
from fedcm_lightning.models.variables import Features, LazyCodes, Variable

MOST_LEVELS = 64
CUTS = torch.linspace(-16, 8, 241)  # of the score, a log-odds
DOSES = torch.linspace(-2, 2, 5).tolist()  # standard deviations: the values that a number's setting is set against
# A share q of the rows is bare if the treatment is at most SLOPE * q times as common there as overall. A dose varies
# smoothly, so a model bridges a gap in it more safely than one between levels.
LEVEL_SLOPE, DOSE_SLOPE, MOST_RATIO = 0.4, 0.1, 0.15
APART = 0.3  # standard deviations of a covariate's term. Bare rows that differ by less in all of them differ by site.


class Overlap(Statistic):
    """Among the rows that meet the condition: how many lie below each score, and how many of those have the setting.

    With a `cut`, instead how the rows below it differ from those that have the setting.
    """

    name, consent = "overlap", "answers"

    graph: str
    covariates: tuple[str, ...]
    given: tuple[Condition, ...]
    among: tuple[Condition, ...]  # on the treatment itself: the rows that need others like them
    setting: dict[str, float]
    cut: int | None = None

    def __call__(self, sites: Sites) -> Computed:
        rows, variables, setting = sites.trained.rows, sites.trained.dcm.variables, on_grid(sites, self.setting)
        present = meeting(rows, variables, self.given)
        treated, wanted = (
            near(rows, variables, setting, 2 * NEAR) * present,
            meeting(rows, variables, self.among) * present,
        )
        scores = sites.cached(
            "propensity", (self.graph, self.covariates, setting), lambda: self._scores(sites, setting)
        )
        bins = torch.bucketize(scores, CUTS)
        if self.cut is not None:
            groups = torch.cat([wanted * (bins <= self.cut), treated], 1)
            design = torch.cat([present[:, :0], *(_terms(variables[name], rows[name]) for name in self.covariates)], 1)
            design = design * sites.telling(design, present)
            found = {"rows": groups.sum(-1), "sums": groups @ design.mT, "squares": groups @ design.square().mT}
            return {name: Sum(each, sites.people(groups)) for name, each in found.items()}
        persons, below = sites.trained.identity[:, :1], dict[str, Sum]()
        for name, each in (("rows", wanted), ("treated", treated)):
            # A person counts from the lowest bin that holds one of their rows.
            lowest = bins.new_full((len(bins), 1, int(persons.max()) + 1), len(CUTS) + 1)
            lowest.scatter_reduce_(2, persons, bins.where(each > 0, len(CUTS) + 1), "amin")
            heads = tally(lowest, torch.ones(lowest.shape), len(CUTS) + 2)[:, 0, :-1]
            below[name] = Counts(tally(bins, each, len(CUTS) + 1)[:, 0].cumsum(-1), heads.cumsum(-1))
        people = sites.people(present[:, 0])
        return below | {"size": Sum(torch.stack([present.sum((1, 2)), people], 1), people)}

    def subject(self) -> Subject:
        return Subject(tuple(self.setting), (), (self.given, (*self.given, *self.among)))

    def _scores(self, sites: Sites, setting: dict[str, float]) -> Tensor:
        """The log-odds of the setting against each treatment's other values, `(sites, 1, rows)`.

        Covariates that follow a treatment tell of it too. Its causes that are no covariates are held at one value.
        """
        trained, variables = sites.trained, sites.trained.dcm.variables
        chain = [
            each
            for each in proxy_conditionals(ADMG.parse(self.graph), variables)
            if each.column in (*setting, *self.covariates)
        ]
        chain = [each for each in chain if not setting.keys().isdisjoint((each.column, *each.inputs))]

        def likelihood(block: Block, values: dict[str, float]) -> Tensor:
            cells = {
                name: each if name in self.covariates else torch.full_like(each, values.get(name, 0))
                for name, each in block.values.items()
            }
            features = Features(variables, LazyCodes(variables, cells))
            return sum(
                (block.generator(each).log_prob(features, features.codes[each.column])[:, :, 0] for each in chain),
                0 * block.weights,
            )

        found = torch.zeros(len(trained.sites), len(trained.rows))
        for block in own_rows(trained, 8 * sum(input_width(variables, each.inputs) + 8 for each in chain), True):
            own, score = likelihood(block, setting), 0 * block.weights
            for name, value in setting.items():
                levels = variables[name].levels
                others = [each for each in (range(0, levels, 1 + levels // 16) if levels else DOSES) if each != value]
                score = (
                    score
                    + own
                    - torch.stack([likelihood(block, setting | {name: each}) for each in others]).logsumexp(0)
                )
            block.place(score, found)
        return found[:, None]


def overlap_warnings(federation: Federation, graph: ADMG, estimand: Estimand) -> list[Finding]:
    """A warning if, among a sizeable share of the rows that meet the condition, hardly any has a compared value."""
    variables, schema = federation.variables, federation.agreement.schema
    given = estimand.given_in_both_arms
    among = tuple(each for each in estimand.given if each.column in estimand.treatments)
    covariates, learners = _covariates(graph, estimand)
    by_site = not federation.agreement.shared.issuperset(learners)  # then a site can't lean on the others' rows
    if not (covariates or by_site or given):
        return []
    discrete = all(variables[name].levels for name in estimand.treatments)
    within = f" where {spell_conditions(schema, estimand.given)}" if estimand.given else ""
    for setting in filter(None, (estimand.settings[0], estimand.settings[-1])):
        test = Overlap(graph=graph.to_text(), covariates=covariates, given=given, among=among, setting=setting)
        bins = federation.total(test)
        if given and not bins["treated"][-1] and federation.total(RowsNear(settings=[setting]))["rows"]:
            finding = f"hardly any row{within} has {spell(schema, setting)}"
            return [_warning(estimand, [each.column for each in given], finding)]
        visits = max(1.0, float(bins["size"][0] / bins["size"][1].clamp(min=1)))
        cut = _last_bare(bins["rows"] / visits, bins["treated"] / visits, discrete)
        if bins["treated"][-1] < FEW_ROWS or cut is None:
            continue
        count, size = round(float(bins["treated"][cut])), round(float(bins["rows"][cut]))
        finding = (
            f"among {size / bins['rows'][-1]:.0%} of the rows{within}, about {count:,} of {size:,} have "
            f"{'' if discrete else 'about '}{spell(schema, setting)}"
        )
        if (apart := _responsible(federation, test.model_copy(update={"cut": cut}))) or by_site:
            return [_warning(estimand, apart, finding)]
    return []


def _warning(estimand: Estimand, covariates: Sequence[str], finding: str) -> Finding:
    named = some(covariates) if covariates else "the site"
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


def _terms(variable: Variable, values: Tensor) -> Tensor:
    return torch.cat([terms(variable, values, MOST_LEVELS), *curves([variable], [values], most=5)], 1)


def _last_bare(rows: Tensor, hits: Tensor, discrete: bool) -> int | None:
    """From cumulative counts of people: the most bins, from the lowest up, among which the treatment is surely rare."""
    share = rows / rows[-1]
    at_most = torch.from_numpy(gammaincinv(hits.numpy() + 1, 0.95))  # the upper limit of a Poisson mean
    limit = ((LEVEL_SLOPE if discrete else DOSE_SLOPE) * share).clamp(max=MOST_RATIO)
    sure = (at_most <= limit * share * min(hits[-1], rows[-1])).nonzero()
    return int(sure.max()) if len(sure) else None


def _responsible(federation: Federation, test: Overlap) -> list[str]:
    """The covariates in which the bare rows differ most from the treated ones, beyond chance."""
    groups = federation.total(test)
    rows = groups["rows"].clamp(min=1)[:, None]
    (bare, treated), squares = groups["sums"] / rows, groups["squares"] / rows
    spread = (squares.mean(0) - ((bare + treated) / 2).square()).clamp(min=0.01).sqrt()
    widths = [_terms(federation.variables[name], torch.zeros(1, 1, 1)).shape[1] for name in test.covariates]
    gaps = ((bare - treated).abs() / spread).split(widths)
    widest = {name: float(each.max()) for name, each in zip(test.covariates, gaps, strict=True)}
    least = max([APART, 3 * float((1 / rows).sum().sqrt().clamp(max=0.3)), *(each / 2 for each in widest.values())])
    return [name for name in sorted(widest, key=widest.__getitem__, reverse=True)[:3] if widest[name] >= least]

"""Whether a covariate's being missing is itself tied to the treatment and to the outcome.

Then the table has two readings. If cells are missing at random, their unseen values confound. If the gaps are
informative, as with a test that is ordered for those who look ill, the gap itself does. No data can tell which.
"""

from dataclasses import replace

import torch
from scipy.special import chdtrc
from torch import Tensor

from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import Formula, NoFormula
from fedcm_lightning.estimators.riesz import CLIP, MOST_COVARIATES, telling
from fedcm_lightning.estimators.selection import meeting
from fedcm_lightning.estimators.statistics import OfEstimand
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Sum
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.tables.declared import entry_for
from fedcm_lightning.tables.visits import periods
from fedcm_lightning.training.copies import has_many_gaps

MOST_MARKED, WIDEST = 6, 8  # covariates, and features of the treatment or the outcome
CHANCE = 0.01  # of each tie, where there is none


class GapTies(OfEstimand):
    """The products of the `marked` covariates' gaps with treatment, outcome and covariates, within a site."""

    name = "gap_ties"

    def __call__(self, sites: Sites) -> Computed:
        trained, variables = sites.trained, sites.trained.dcm.variables
        rows, seen = trained.rows, replace(trained.rows, values=trained.seen)
        gaps, names = (
            torch.cat([seen[name].isnan() for name in self.estimand.marked], 1),
            _columns(self.estimand, variables),
        )
        asked = names[: len(self.estimand.treatments) + 1]
        known = torch.stack([~seen[name].isnan() for name in (asked[0], asked[-1])]).all(0)
        used = known * meeting(rows, variables, [each for each in self.estimand.given if each.column not in asked])
        terms = [gaps]
        for name, width in zip(names, _widths(names, len(asked), variables), strict=True):
            kept = None if variables[name].column.kind == "survival" else telling(sites, name)
            own = variables[name].features(variables[name].code(rows[name]))[:, 0, :width].clamp(-CLIP, CLIP)
            terms.append(own if kept is None else own * kept)
        both = torch.cat(terms, 1).double() * used
        both = (both - both.sum(-1, keepdim=True) / used.sum(-1, keepdim=True).clamp(min=1)) * used
        people, parts = sites.people(used[:, 0]), sites.people(torch.cat([gaps, ~gaps], 1) * used)
        found = {"products": both @ both.mT, "rows": used.sum((1, 2))}
        return {name: Sum(each, people, parts, equations=both.shape[1]) for name, each in found.items()}


def _columns(estimand: Estimand, variables: Variables) -> list[str]:
    """The treatments, the outcome or its first period, and the covariates."""
    timed = periods({name: each.column for name, each in variables.items()}, estimand.outcome.column)
    covariates = [name for name in Formula.of(estimand, variables).sources if name not in estimand.treatments]
    return [*estimand.treatments, timed[0].name if timed else estimand.outcome.column, *covariates]


def _widths(names: list[str], asked: int, variables: Variables) -> list[int]:
    widths: list[int] = []
    for at, name in enumerate(names):
        widths.append(min(variables[name].width, WIDEST if at < asked else max(0, MOST_COVARIATES - sum(widths))))
    return widths


def stated(federation: Federation, estimand: Estimand) -> dict[str, str | None]:
    """The answer's covariates that have many gaps, with the reading that the user chose for each."""
    agreement, chosen = federation.agreement, federation.settings.dataset.missingness
    if not agreement.incomplete or estimand.population is not None:
        return {}
    try:
        sources = Formula.of(estimand, federation.variables).sources
    except NoFormula:
        return {}
    named = {*estimand.treatments, *estimand.consulted, *(each.column for each in estimand.given)}
    gapped = [name for name in sources if name not in named and has_many_gaps(agreement, [name])]
    gapped.sort(key=agreement.gaps, reverse=True)
    return {name: entry_for(name, chosen) if isinstance(chosen, dict) else chosen for name in gapped}


def as_stated(federation: Federation, estimand: Estimand) -> Estimand:
    informative = [name for name, reading in stated(federation, estimand).items() if reading == "informative"]
    return replace(estimand, marked=tuple(informative))


def tied(federation: Federation, estimand: Estimand) -> list[str]:
    """The covariates with no stated reading whose gaps look like a confounder: they predict treatment and outcome."""
    if not (open_ := [name for name, reading in stated(federation, estimand).items() if reading is None]):
        return []
    sums = federation.total(GapTies(estimand=replace(estimand, marked=tuple(open_))))
    names = _columns(estimand, federation.variables)
    widths = _widths(names, asked := len(estimand.treatments) + 1, federation.variables)
    owners = [name for name, width in zip(names, widths, strict=True) for _ in range(width)]

    def chance(at: int, tested: list[str], later: list[str]) -> float:
        """Of so strong a tie between a column's gaps and the `tested` columns, given all but the `later` ones."""
        kept = [len(open_) + index for index, name in enumerate(owners) if name not in (open_[at], *later)]
        (whole, rank), (less, fewer) = (
            _left(sums["products"], at, each)
            for each in (kept, [index for index in kept if owners[index - len(open_)] not in tested])
        )
        statistic = (less - whole) / max(whole, 1e-9) * max(0.0, float(sums["rows"]) - rank - len(federation.sites))
        return float(chdtrc(rank - fewer, max(0.0, statistic))) if rank > fewer else 1.0

    treatments, outcome = names[: asked - 1], names[asked - 1 : asked]
    chances = {name: max(chance(at, treatments, outcome), chance(at, outcome, [])) for at, name in enumerate(open_)}
    return [name for name in sorted(chances, key=chances.__getitem__) if chances[name] < CHANCE][:MOST_MARKED]


def _left(products: Tensor, target: int, terms: list[int]) -> tuple[float, int]:
    """The sum of squares that a regression on the `terms` leaves, and their rank."""
    values, axes = torch.linalg.eigh(products[terms][:, terms])
    kept = values > 1e-6 * values.max().clamp(min=1e-9) if terms else values > 0
    explained = ((products[target, terms] @ axes[:, kept]).square() / values[kept]).sum()
    return float(products[target, target] - explained), int(kept.sum())

"""What a reviewer asks about an adjusted effect: its subgroups, and what an omitted confounder could do."""

import math
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from scipy.special import chdtrc
from torch import Tensor
from torch.nn.functional import one_hot

from fedcm_lightning.estimands.estimand import Condition, Estimand
from fedcm_lightning.estimands.formula import Formula
from fedcm_lightning.estimands.results import Sensitivity, Z
from fedcm_lightning.estimands.wording import spell_conditions
from fedcm_lightning.estimators.estimate import Estimate
from fedcm_lightning.estimators.riesz import CLIP, MOST_COVARIATES, telling
from fedcm_lightning.estimators.selection import arms_of, meeting
from fedcm_lightning.estimators.statistics import Influences, OfEstimand, as_tensors, by_unit, jacobian
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Sum
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.types.period import FIRST, period_of

MOST_GROUPS = 8  # of one covariate
ABOVE = 1e-5  # standard deviations
WHOLE = 0.95  # of the rows, that a covariate's groups must hold together
FEWEST_ROWS = 20  # of a subgroup that is listed


def adjusts(estimand: Estimand, variables: Variables) -> bool:
    """Whether two levels of one treatment are compared, in the sites' own rows, by adjusting for covariates."""
    (name, *others), formula = estimand.treatments, Formula.of(estimand, variables)
    plain = (
        len(estimand.worlds) == 2
        and not (estimand.consulted or estimand.periods)
        and estimand.population is None
        and not estimand.outcomes[1:]
        and not getattr(variables[estimand.outcome.column].column, "earlier", ())
    )
    return (
        plain
        and not others
        and bool(variables[name].levels)
        and name not in {*formula.sources} - {c.column for c in estimand.given}
    )


def covariates_of(estimand: Estimand, variables: Variables) -> list[str]:
    sources = (formula := Formula.of(estimand, variables)).sources
    if period := period_of({name: each.column for name, each in variables.items()}):  # those of the first period
        read = (name for each in formula.propensities.values() for name in each.inputs)
        sources = tuple(name for name in read if name not in (period.name, FIRST, *period.sources))
    return [name for name in sources if name not in estimand.treatments and variables[name].column.kind != "image"]


class Adjustment(Influences):
    """Moments of the covariates, the treatment and the outcome; and of the weight of each row's error in the answer."""

    name = "adjustment"

    def __call__(self, sites: Sites) -> Computed:
        correction, trained = self.correction(sites), sites.trained
        rows, variables, (treatment,) = trained.rows, trained.dcm.variables, self.estimand.treatments
        steps, by_step = zip(correction.regressions, correction.residuals, as_tensors(self.weights), strict=True), []
        for (regression, residuals, shared), slopes in zip(steps, self.slopes(sites).steps, strict=True):
            channels = regression.scores.shape[3]
            coefficients = regression.coefficients(shared, slopes).unflatten(3, (channels, -1))[..., :1]
            parts = [
                (correction.representer(block, each, coefficients)[:, :, 0, :, 0] * each.exposure).square().sum(2, True)
                for block, each in zip(correction.blocks, residuals, strict=True)
            ]
            errors = regression.squares[:, 0].sum(-1) / regression.mean_weight[:, 0] / max(1, channels - 1)
            by_step.append(torch.stack([correction.by_row(parts).sum((1, 2)), errors], 1))
        arms = arms_of(
            sites, [{treatment: each[treatment].value} for each in self.estimand.worlds], self.estimand.given
        )
        outcome = variables[self.estimand.outcomes[0].column]
        worth, values = self.estimand.outcomes[0].worth, rows[outcome.column.name]
        y = torch.tensor(worth)[values.long()] if worth else values if outcome.bends else 0 * values
        used = arms.sum(1, keepdim=True)
        both = torch.cat([_terms(sites, covariates_of(self.estimand, variables)), arms[:, 1:], y], 1) * used
        both = (both - both.sum(-1, keepdim=True) / used.sum(-1, keepdim=True).clamp(min=1)) * used
        # Products over fewer rows than terms would give the rows away, as those with a small arm would its rows.
        return {
            "products": Sum(both @ both.mT, sites.people(used[:, 0]), sites.people(arms), equations=both.shape[1]),
            "steps": Sum(torch.stack(by_step, 1), self.behind(sites), self.arms(sites)),
        }


class SmallGroups(OfEstimand):
    """For each covariate, the people in those of its groups that are small at their site."""

    name = "small_groups"

    def __call__(self, sites: Sites) -> Computed:
        counts = {name: sites.people(each) for name, each in _members(sites, self.estimand).items()}
        small = {name: each * (each < sites.gate.smallest_count) for name, each in counts.items()}
        return {name: Sum(each, each) for name, each in small.items()}


class Subgroups(Influences):
    """For everyone and for each covariate's groups, the sums of the doubly robust scores and of their squares.

    A small group's sum could be had by subtracting the others. So unless it is pooled, it joins its site's largest.
    """

    name = "subgroups"

    in_pools: dict[str, list[bool]]  # where the total of `SmallGroups` could be read

    def __call__(self, sites: Sites) -> Computed:
        correction = self.correction(sites)
        means = torch.tensor(self.means, dtype=torch.float64)
        slope, worlds = jacobian(self.measure, means[None])[0].float(), correction.worlds
        # The proxies' own predictions: the errors bring the correction, and corrected ones would count it twice.
        plain = [
            torch.einsum("qwv,sfwvr->sfqr", slope, worlds(each) - means[..., None].float())
            * worlds.mass(each).unsqueeze(2)
            for each in correction.blocks
        ]
        slopes = replace(self.slopes(sites), spreads=plain)
        scores = correction.influences(correction.regressions, slopes, as_tensors(self.weights)).by_row[:, :1]
        mass = correction.by_row([worlds.mass(each).unsqueeze(2) for each in correction.blocks])
        # A site that has none of the people whom the answer is for still adds its errors.
        counted = torch.where((mass > 0).any(-1, keepdim=True), mass > 0, scores != 0)

        sizes = sites.trained.sizes

        def summed(inside: Tensor) -> Sum:
            by_group = []
            for each in inside.unsqueeze(2).unbind(1):
                units = by_unit(sites, torch.cat([mass, scores], 1) * each, self.by_site)[0]
                by_group.append(
                    torch.cat(
                        [
                            ((mass > 0) * each * sizes).sum(-1),
                            units.sum(-1),
                            (units @ (units / (1 if self.by_site else sizes)).mT).flatten(1),
                        ],
                        1,
                    )
                )
            return Sum(torch.stack(by_group, 1), sites.people(rows := counted & (inside > 0)), rows=rows)

        found = {"": summed(torch.ones_like(mass))}
        for name, inside in _members(sites, self.estimand, everyone=True).items():
            people = sites.people(counted * inside)
            joins = (people < sites.gate.smallest_count) & ~torch.tensor(self.in_pools[name])
            largest = one_hot(people.argmax(1), people.shape[1])
            moved = (inside * joins[..., None]).sum(1, keepdim=True) * largest[..., None]
            found[name] = summed(inside * ~joins[..., None] + moved)
        return found


def _members(sites: Sites, estimand: Estimand, everyone: bool = False) -> dict[str, Tensor]:
    """By covariate, one for each row in each group, `(sites, groups, rows)`: of the estimand's, or of `everyone`."""
    rows, variables, found = sites.trained.rows, sites.trained.dcm.variables, dict[str, list[Tensor]]()
    for group in groups_of(estimand, sites.agreement, variables):
        found.setdefault(group.column, []).append(meeting(rows, variables, [group, *estimand.given * (not everyone)]))
    return {name: torch.cat(each, 1).double() for name, each in found.items()}


def _terms(sites: Sites, names: list[str]) -> Tensor:
    rows, variables = sites.trained.rows, sites.trained.dcm.variables
    features = [variables[name].features(variables[name].code(rows[name])) for name in names]
    masks = (telling(sites, name) for name in names)
    features = [each if kept is None else each * kept[:, None] for each, kept in zip(features, masks, strict=True)]
    found = torch.cat([rows.values[:, :, :0], *features], 2)[:, 0, :MOST_COVARIATES].clamp(-2 * CLIP, 2 * CLIP)
    return found.double()


def _owners(estimand: Estimand, variables: Variables) -> list[str]:
    return [name for name in covariates_of(estimand, variables) for _ in range(variables[name].width)][:MOST_COVARIATES]


def sensitivity(federation: Federation, found: Estimate, arguments: dict[str, Any]) -> Sensitivity | None:
    """The bias is at most the product of the outcome's error, the representer's size and the two shares' roots."""
    if federation.settings.dataset.counts:
        return None
    sums, estimand = federation.total(Adjustment(**arguments)), arguments["estimand"]
    representer, errors = sums["steps"].T  # a mediator's errors reach the outcome too
    if not (scale := float((errors * representer).sum().sqrt()) / found.mass):
        return None
    effect = abs(float(found.results[0]))
    low, high = (float(each[0]) for each in found.limits())
    ratios = [each / scale for each in (effect, max(0.0, low, -high))]
    robustness, of_interval = ((math.sqrt(each**4 + 4 * each**2) - each**2) / 2 for each in ratios)
    owners, products = _owners(estimand, federation.variables), sums["products"]
    if not owners or not products[-1, -1] or not products[-2, -2]:
        return Sensitivity(robustness, of_interval)

    def shares(size: int) -> dict[str, float]:
        """Each covariate's partial R² in the regression of term `size - 1` on those before it."""
        inverse = torch.linalg.inv(products[:size, :size] + 1e-6 * products.diag().max() * torch.eye(size))
        found = {}
        for name in dict.fromkeys(owners):
            own = [index for index, each in enumerate(owners) if each == name]
            lost = inverse[own, -1] @ torch.linalg.solve(inverse[own][:, own], inverse[own, -1])
            found[name] = min(0.99, float(lost / inverse[-1, -1]))
        return found

    of_treatment, of_outcome = shares(len(products) - 1), shares(len(products))
    biases = {name: scale * math.sqrt(of_outcome[name] * each / (1 - each)) for name, each in of_treatment.items()}
    name = max(biases, key=biases.__getitem__)
    return Sensitivity(robustness, of_interval, name, of_treatment[name], of_outcome[name], biases[name])


def groups_of(estimand: Estimand, agreement: Agreement, variables: Variables) -> list[Condition]:
    """Each covariate's levels, or its two halves."""
    groups = list[Condition]()
    for name in covariates_of(estimand, variables):
        column = agreement.schema[name]
        if 1 < len(column.levels) <= MOST_GROUPS:
            groups += [Condition(name, (float(each),)) for each in range(len(column.levels))]
        elif column.levels and variables[name].dense_width:
            middle = int((torch.tensor(agreement.shares[name]).cumsum(0) < 0.5).sum().clamp(min=1))
            groups += [Condition(name, high=middle - 1), Condition(name, low=middle)]
        elif not column.levels:
            middle = column.middle()  # type: ignore[attr-defined]
            groups += [Condition(name, high=middle), Condition(name, low=middle + ABOVE)]
    return groups


def subgroups(federation: Federation, found: Estimate, arguments: dict[str, Any]) -> pd.DataFrame:
    """The effect in the groups of each covariate, with the p-value of their being equal; the least first."""
    schema = federation.agreement.schema
    groups = groups_of(arguments["estimand"], federation.agreement, federation.variables)
    columns = ["covariate", "group", "rows", "estimate", "low", "high", "p_value"]
    if not groups:
        return pd.DataFrame(columns=columns)
    pools = federation.total(SmallGroups(estimand=arguments["estimand"]))
    sums = federation.total(
        Subgroups(**arguments, in_pools={name: (each > 0).tolist() for name, each in pools.items()})
    )
    rows, mass, scores, masses, across, _, squares = torch.cat([sums[name] for name in ("", *pools)]).T
    shift = scores / mass
    errors = (squares - 2 * shift * across + shift.square() * masses).clamp(min=0).sqrt() / mass
    if found.jumps is not None and found.jumps[1:3].any():  # a group with no event is no more certain for that
        errors = (errors.square() + found.jumps[1:3].square().sum() * (mass[0] / mass).square()).sqrt()
    # What widens the whole answer's interval, such as imputation or few clusters, widens each group's alike.
    errors = errors * (found.margin()[0] / (Z * errors[0])).clamp(min=1)
    labels = [
        spell_conditions(schema, [each])
        if each.values or each.low < -1e9 or schema[each.column].levels
        else f"{each.column} above {schema[each.column].spell_limit(each.low - ABOVE)}"
        for each in groups
    ]
    numbers = {
        "rows": rows[1:].round().long(),
        "estimate": found.results[0] + shift[1:] - shift[0],
        "precision": errors[1:] ** -2,
        "margin": Z * errors[1:],
    }
    table = pd.DataFrame({"covariate": [each.column for each in groups], "group": labels, **numbers})
    # A site withholds a covariate whose groups are too like earlier ones, and the others' would pass for everyone's.
    is_whole = table.groupby("covariate").rows.transform("sum") >= WHOLE * float(rows[0])
    table = table[is_whole & (table.rows >= FEWEST_ROWS) & (table.margin > 0)]
    by = table.assign(weighted=table.estimate * table.precision).groupby("covariate")
    centre = by.weighted.transform("sum") / by.precision.transform("sum")
    statistic = ((table.estimate - centre) ** 2 * table.precision).groupby(table.covariate).transform("sum")
    table = table.assign(
        low=table.estimate - table.margin,
        high=table.estimate + table.margin,
        p_value=chdtrc(by.rows.transform("size") - 1, statistic),
    )
    return table.dropna().sort_values("p_value", kind="stable")[columns].reset_index(drop=True)

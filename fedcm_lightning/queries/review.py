"""What a reviewer asks about an adjusted effect: balance, subgroups, and what an omitted confounder could do."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from scipy.special import chdtrc
from torch import Tensor

from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.statistic import Computed, Sum
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.queries.answer_sums import Influences, as_tensors
from fedcm_lightning.queries.answers import Sensitivity
from fedcm_lightning.queries.estimation import Estimate
from fedcm_lightning.queries.formula import Formula
from fedcm_lightning.queries.riesz import CLIP, MOST_COVARIATES
from fedcm_lightning.queries.support import meeting, near
from fedcm_lightning.queries.target import Condition, Target
from fedcm_lightning.queries.wording import spell_conditions
from fedcm_lightning.queries.worlds import prediction

MOST_GROUPS = 8  # of one covariate
OVERLAP_BINS = 10


@dataclass(frozen=True)
class Review:
    """Tables for a report."""

    cohort: pd.DataFrame
    balance: pd.DataFrame
    overlap: pd.DataFrame


def adjusts(target: Target, variables: Variables) -> bool:
    """Whether two levels of one treatment are compared, in the sites' own rows, by adjusting for covariates."""
    (name, *others), formula = target.treatments, Formula.of(target, variables)
    plain = len(target.worlds) == 2 and not target.consulted and target.population is None and not target.outcomes[1:]
    return (
        plain
        and not others
        and bool(variables[name].levels)
        and name not in {*formula.sources} - {c.column for c in target.given}
    )


def covariates_of(target: Target, variables: Variables) -> list[str]:
    sources = Formula.of(target, variables).sources
    return [name for name in sources if name not in target.treatments and variables[name].column.kind != "image"]


class Adjustment(Influences):
    """Moments of the covariates, the treatment and the outcome; and of the weight of each row's error in the answer."""

    name = "adjustment"

    def __call__(self, sites: Sites) -> Computed:
        correction, trained = self.correction(sites), sites.trained
        rows, variables, (treatment,) = trained.rows, trained.dcm.variables, self.target.treatments
        regression, shared = correction.regressions[-1], as_tensors(self.weights)[-1]
        coefficients = regression.coefficients(shared, self.slopes(sites).steps[-1]).unflatten(
            3, (regression.scores.shape[3], -1)
        )
        parts = []
        for block, each in zip(correction.blocks, correction.residuals[-1], strict=True):
            weight = correction.representer(block, each, coefficients[..., :1])[:, :, :, :, 0]
            weight = weight * each.exposure.unsqueeze(3)
            arm = block.generator(correction.formula.propensities[treatment])
            chances = prediction(arm.variable, arm.params(block.features))
            chance = chances[:, :, 0, int(self.target.worlds[1][treatment].value)]
            balancing = correction.terms[correction.formula.steps[0].column].balancing(block) * block.weights
            size = weight[:, :, 0].square().sum(2).sqrt()
            parts.append(torch.stack([size, balancing, chance.expand_as(size)], 2))
        size, balancing, chance = correction.by_row(parts).unbind(1)
        others = [each for each in self.target.given if each.column != treatment]
        arms = torch.cat([near(rows, variables, {treatment: each[treatment].value}) for each in self.target.worlds], 1)
        arms, counts = arms * meeting(rows, variables, others), rows.counts
        x = _terms(sites, covariates_of(self.target, variables))
        weights = torch.cat([arms * trained.design[:, 1:], arms * balancing[:, None]], 1)
        sizes = arms.sum(-1).repeat(1, 2)
        bins = (chance * OVERLAP_BINS).long().clamp(max=OVERLAP_BINS - 1)[:, None].expand_as(arms)
        overlap = arms.new_zeros(*arms.shape[:2], OVERLAP_BINS).scatter_add_(2, bins, arms)
        outcome = variables[self.target.outcomes[0].column]
        worth, values = self.target.outcomes[0].worth, rows[outcome.column.name]
        y = torch.tensor(worth)[values.long()] if worth else values if outcome.bends else 0 * values
        used = arms.sum(1, keepdim=True)
        both = torch.cat([x, arms[:, 1:], y], 1) * used
        both = (both - both.sum(-1, keepdim=True) / used.sum(-1, keepdim=True).clamp(min=1)) * used
        return {
            "rows": Sum(sizes[:, :2], sizes[:, :2]),
            "weights": Sum(weights.sum(-1), sizes),
            "sums": Sum(weights @ x.mT, sizes),
            "squares": Sum(weights[:, :2] @ x.square().mT, sizes[:, :2]),
            "overlap": Sum(overlap, overlap),
            # Products over fewer rows than terms would give the rows away.
            "products": Sum(both @ both.mT, used.sum((1, 2)) - both.shape[1] * (sites.smallest_count > 1)),
            "representer": Sum(size.square().sum(-1), counts),
            "errors": Sum(regression.squares[:, 0].sum(-1) / regression.mean_weight[:, 0], counts),
            "observed": Sum(regression.rows[:, 0], counts),
        }


class Subgroups(Influences):
    """For each group of each covariate, the sums of the rows' doubly robust scores and of their squares."""

    name = "subgroups"

    groups: list[Condition]

    def __call__(self, sites: Sites) -> Computed:
        correction, trained = self.correction(sites), sites.trained
        scores = correction.influences(correction.regressions, self.slopes(sites), as_tensors(self.weights))[0][:, 0]
        mass = correction.by_row([correction.worlds.mass(each).unsqueeze(2) for each in correction.blocks])[:, 0]
        sums = torch.stack([mass, scores, scores.square(), scores * mass, mass.square(), (mass > 0).double()], -1)
        found = torch.cat(
            [meeting(trained.rows, trained.dcm.variables, [each]).double() @ sums for each in self.groups], 1
        )
        return {"sums": Sum(found, found[..., -1])}


def _terms(sites: Sites, names: list[str]) -> Tensor:
    rows, variables = sites.trained.rows, sites.trained.dcm.variables
    features = [variables[name].features(variables[name].code(rows[name])) for name in names]
    found = torch.cat([rows.values[:, :, :0], *features], 2)[:, 0, :MOST_COVARIATES].clamp(-2 * CLIP, 2 * CLIP)
    return found.double()


def _owners(target: Target, variables: Variables) -> list[str]:
    return [name for name in covariates_of(target, variables) for _ in range(variables[name].width)][:MOST_COVARIATES]


def sensitivity(federation: Federation, found: Estimate, arguments: dict[str, Any]) -> Sensitivity | None:
    """The bias is at most the product of the outcome's error, the representer's size and the two shares' roots."""
    sums, target = federation.total(Adjustment(**arguments)), arguments["target"]
    variance = sums["errors"] / sums["observed"].clamp(min=1)
    if not (scale := float((variance * sums["representer"] * sums["observed"]).sqrt()) / found.mass):
        return None
    effect = abs(float(found.results[0]))
    ratios = [max(0.0, each) / scale for each in (effect, effect - float(found.margin()[0]))]
    robustness, of_interval = ((math.sqrt(each**4 + 4 * each**2) - each**2) / 2 for each in ratios)
    owners, products = _owners(target, federation.variables), sums["products"]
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


def review(federation: Federation, arguments: dict[str, Any]) -> Review:
    released = federation.by_site(Adjustment(**arguments)) if federation.per_site else None
    sums = released.total() if released else federation.total(Adjustment(**arguments))
    cohort = {
        "all sites": sums["rows"],
        **(dict(zip(released.sites, released["rows"], strict=True)) if released else {}),
    }
    means = sums["sums"] / sums["weights"].clamp(min=1e-30)[:, None]
    spread = (
        (sums["squares"] / sums["weights"][:2, None].clamp(min=1e-30) - means[:2].square())
        .mean(0)
        .clamp(min=1e-12)
        .sqrt()
    )
    gaps = {"before": ((means[1] - means[0]) / spread).abs(), "after": ((means[3] - means[2]) / spread).abs()}
    balance = pd.DataFrame(gaps, _owners(arguments["target"], federation.variables)).groupby(level=0, sort=False).max()
    return Review(
        pd.DataFrame({site: each.long().tolist() for site, each in cohort.items()}).T,
        balance.sort_values("before", ascending=False),
        pd.DataFrame(sums["overlap"].T.numpy()),
    )


def subgroups(federation: Federation, found: Estimate, arguments: dict[str, Any]) -> pd.DataFrame:
    """The effect in the groups of each covariate, with the p-value of their being equal; the least first."""
    schema, groups = federation.agreement.schema, list[Condition]()
    for name in covariates_of(arguments["target"], federation.variables):
        column = schema[name]
        if 1 < len(column.levels) <= MOST_GROUPS:
            groups += [Condition(name, (float(each),)) for each in range(len(column.levels))]
        elif column.levels and federation.variables[name].dense_width:
            middle = int((torch.tensor(federation.agreement.shares[name]).cumsum(0) < 0.5).sum().clamp(min=1))
            groups += [Condition(name, high=middle - 1), Condition(name, low=middle)]
        elif not column.levels:
            middle = column.middle()  # type: ignore[attr-defined]
            groups += [Condition(name, high=middle), Condition(name, low=middle + 1e-5)]
    columns = ["covariate", "group", "rows", "estimate", "low", "high", "p_value"]
    if not groups:
        return pd.DataFrame(columns=columns)
    mass, scores, squares, across, masses, rows = federation.total(Subgroups(**arguments, groups=groups))["sums"].T
    shift = scores / mass
    errors = (squares - 2 * shift * across + shift.square() * masses).clamp(min=0).sqrt() / mass
    labels = [spell_conditions(schema, [each]) if each.values or each.low < -1e9 else "above that" for each in groups]
    numbers = {
        "rows": rows.long(),
        "estimate": found.results[0] + shift,
        "precision": errors**-2,
        "margin": 1.96 * errors,
    }
    table = pd.DataFrame({"covariate": [each.column for each in groups], "group": labels, **numbers}).query(
        "rows >= 20 and margin > 0"
    )
    by = table.assign(weighted=table.estimate * table.precision).groupby("covariate")
    centre = by.weighted.transform("sum") / by.precision.transform("sum")
    statistic = ((table.estimate - centre) ** 2 * table.precision).groupby(table.covariate).transform("sum")
    table = table.assign(
        low=table.estimate - table.margin,
        high=table.estimate + table.margin,
        p_value=chdtrc(by.rows.transform("size") - 1, statistic),
    )
    return table.dropna().sort_values("p_value", kind="stable")[columns].reset_index(drop=True)

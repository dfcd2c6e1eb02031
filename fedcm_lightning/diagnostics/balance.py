"""The two arms that an effect compares: how alike they are, and how far they overlap."""

import math
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from fedcm_lightning.diagnostics.subgroups import covariates_of
from fedcm_lightning.diagnostics.support import FEW_ROWS
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import Formula
from fedcm_lightning.estimators.batches import own_rows
from fedcm_lightning.estimators.interventions import prediction
from fedcm_lightning.estimators.selection import arms_of
from fedcm_lightning.estimators.statistics import OfEstimand
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Counts, Sum
from fedcm_lightning.models.rows import tally
from fedcm_lightning.models.structure import input_width
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.tables import Discrete, Numeric

MOST_LEVELS = 8  # of a covariate; rarer labels go unlisted, and more ordered levels count as a number
OVERLAP_BINS = 20


class Balance(OfEstimand):
    """The covariates in each arm, as they are and weighted by the inverse of the cross-fitted propensity."""

    name = "balance"

    def __call__(self, sites: Sites) -> Computed:
        trained, (treatment,) = sites.trained, self.estimand.treatments
        rows, variables = trained.rows, trained.dcm.variables
        levels = [each[treatment].value for each in self.estimand.worlds]
        arms = arms_of(sites, [{treatment: each} for each in levels], self.estimand.given).double()
        inverse, chance = self._propensities(sites, int(levels[0]), int(levels[1]))
        sampled, either = arms * trained.design[:, 1:], arms.sum(1, keepdim=True)
        weights = torch.cat([sampled, sampled * inverse[:, None]], 1)  # (sites, both arms before and after, rows)
        # The arms, taken from the totals that the summaries give, would show a few who are in neither.
        behind = sites.people(either[:, 0]), sites.people(torch.cat([arms, arms_of(sites, [{}], ()) - either], 1))

        def counted(cells: Tensor, size: int, weights: Tensor) -> Counts:
            return Counts(
                tally(cells, weights, size), people := sites.people_in(cells, weights, size), people.flatten(1)
            )

        sums: dict[str, Sum] = {
            "overlap": counted(
                (chance * OVERLAP_BINS).long().clamp(max=OVERLAP_BINS - 1)[:, None], OVERLAP_BINS, arms * trained.sizes
            ),
            "weights": Sum(torch.stack([weights.sum(-1), (weights.square() / trained.sizes).sum(-1)], -1), *behind),
        }
        for name in covariates_of(self.estimand, variables):
            if _by_level(variables, name):
                sums[f"covariate/{name}"] = counted(rows[name].long(), variables[name].levels, weights)
            else:
                scores, values = getattr(variables[name].column, "scores", None), rows[name].double()
                values = torch.tensor(scores).double()[values.long()] if scores else values
                sums[f"covariate/{name}"] = Sum(weights @ torch.cat([values, values.square()], 1).mT, *behind)
        return sums

    def _propensities(self, sites: Sites, first: int, second: int) -> tuple[Tensor, Tensor]:
        """Each row's stabilised weight, and its chance of the second arm among the two, `(sites, rows)`."""
        trained, (treatment,) = sites.trained, self.estimand.treatments
        variables, shares = trained.dcm.variables, torch.tensor(trained.agreement.shares[treatment])
        conditional, size = Formula.of(self.estimand, variables).propensities[treatment], len(trained.rows)
        found = torch.zeros(len(trained.sites), size, 2)
        for block in own_rows(trained, 8 * input_width(variables, conditional.inputs) + 64, True):
            generator, code = block.generator(conditional), block.features.codes[treatment]
            chances = prediction(generator.variable, generator.params(block.features))[:, :, 0].clamp(min=1e-6)
            weights = (code * shares[:, None]).sum(2) / (code * chances).sum(2)
            for levels in ([*map(int, each.values)] for each in self.estimand.given if each.column == treatment):
                weights = weights * chances[:, :, levels].sum(2) / shares[levels].sum()
            weights = weights.clamp(1e-3, max(3.0, math.sqrt(trained.agreement.rows) / 4))  # as in the answer
            chance = (chances[:, :, second] / (chances[:, :, first] + chances[:, :, second])).expand_as(weights)
            block.place(torch.stack([weights, chance], -1), found)
        weights, chance = found.double().unbind(-1)
        return weights, chance


@dataclass(frozen=True)
class Compared:
    """`balance` has each arm's mean or share, and their standardised difference before and after weighting."""

    balance: pd.DataFrame
    overlap: Tensor  # (arms, bins of the propensity)
    effective_rows: list[float]  # of each arm after weighting, by Kish's formula


def compare(federation: Federation, estimand: Estimand) -> Compared | None:
    """None if an arm has too few rows at every site. Differences are in units of the unweighted spread."""
    sums, lines = federation.total(Balance(estimand=estimand)), []
    weights, squares = sums["weights"].unbind(1)
    if not weights.all():
        return None
    for name in covariates_of(estimand, federation.variables):
        found, column = sums[f"covariate/{name}"], federation.agreement.schema[name]
        if isinstance(column, Discrete) and _by_level(federation.variables, name):
            shares = found / found.sum(1, keepdim=True).clamp(min=1e-30)
            common = shares[:2].sum(0).argsort(descending=True, stable=True)[:MOST_LEVELS].sort().values.tolist()
            for level in (
                [1] if len(column.levels) == 2 else (each for each in common if found[:2, each].sum() > FEW_ROWS)
            ):
                share = shares[:, level]
                label = f"{name} = {column.spell(level)}"
                lines.append((label, True, *share[:2].tolist(), *_differences(share, share * (1 - share))))
        else:
            means, spread = found[:, 0] / weights, found[:, 1] / weights - (found[:, 0] / weights).square()
            shown = means * column.std + column.mean if isinstance(column, Numeric) else means
            shown = shown * (math.nan if column.kind == "date" else 1)
            lines.append((name, False, *shown[:2].tolist(), *_differences(means, spread)))
    table = pd.DataFrame(lines, columns=["covariate", "is_share", "first", "second", "before", "after"])
    table = table.sort_values("before", key=abs, ascending=False, kind="stable")
    return Compared(table, sums["overlap"], (weights.square() / squares)[2:].tolist())


def _differences(means: Tensor, variances: Tensor) -> list[float]:
    return ((means[1::2] - means[::2]) / variances[:2].mean().clamp(min=1e-6).sqrt()).tolist()


def _by_level(variables: Variables, name: str) -> bool:
    levels = variables[name].levels
    return bool(levels) and (levels <= MOST_LEVELS or not variables[name].dense_width)

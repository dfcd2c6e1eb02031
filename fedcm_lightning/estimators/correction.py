"""The sites' side of a doubly robust answer: corrected means, and each row's influence on them."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import Formula, Step
from fedcm_lightning.estimators.batches import Block, other_rows, own_rows
from fedcm_lightning.estimators.interventions import Particles, Shift
from fedcm_lightning.estimators.plans import worlds_of
from fedcm_lightning.estimators.riesz import COVARIATE, Regression, Residuals, Terms
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.models.structure import informative, proxy_conditionals
from fedcm_lightning.models.variables import Features
from fedcm_lightning.tables.types.period import FIRST

Coefficients = Sequence[Tensor | None]  # of each step's regression; None where it is the site's own
UNUSED = 1e6


@dataclass(frozen=True)
class Slopes:
    """Of the sites' totals of some results."""

    steps: list[Tensor]  # in each step's coefficients, (sites, intervals, terms, channels * results)
    spreads: list[Tensor]  # by block: each row's own result less the mean, (sites, folds, results, rows)
    corrections: Tensor  # (sites, results): what the correction adds to the totals


class Scores(NamedTuple):
    """Of the sites' totals of some results. All but the first are `(sites, results)`."""

    by_row: Tensor  # each row's influence, (sites, results, rows)
    expected: Tensor  # the variance that the proxies expect of their sum
    prior: Tensor  # what the rows leave undetermined
    leverage: Tensor  # the sum of the outcomes' squared weights
    reach: Tensor  # and of their absolute ones


class Correction:
    """For one estimand, and one draw of the missing cells."""

    def __init__(self, sites: Sites, estimand: Estimand, draw: int | None) -> None:
        self.source, self.estimand, self.trained = sites, estimand, (trained := sites.trained)
        variables = trained.dcm.variables
        self.formula = Formula.of(estimand, variables).reduced(estimand, trained.agreement)
        self.worlds = worlds_of(estimand, self.formula, trained)
        self.terms = {step.column: Terms(step, self.formula, estimand, sites) for step in self.formula.steps}
        self.blocks = self.people = [
            *own_rows(trained, self.worlds.width, True, draw, estimand.marked, self.worlds.starts)
        ]
        if self.worlds.starts is not None:
            self.blocks = [*own_rows(trained, self.worlds.width // estimand.periods, True, draw)]
        if estimand.population is not None:
            self.people = [*other_rows(trained, estimand.population, self.worlds.width, True)]
        seen = replace(trained.rows, values=trained.seen)
        chain = proxy_conditionals(trained.agreement.graph, variables)
        counted = {name: each[:, 0] for name, each in informative(seen, chain, trained.agreement.incomplete).items()}
        for name in self.worlds.as_recorded:  # in the first period
            counted[name] = (trained.rows[FIRST][:, 0] == 0) & counted.get(name, True)
        self.residuals = [
            [each.residuals(block, counted.get(name), self.worlds) for block in self.blocks]
            for name, each in self.terms.items()
        ]

    @cached_property
    def regressions(self) -> list[Regression]:
        return [self._regression(each, own) for each, own in zip(self.terms.values(), self.residuals, strict=True)]

    @cached_property
    def cells(self) -> list[Tensor]:
        """For each step, the people in each arm and subgroup, `(sites, intervals, cells)`."""
        found = []
        for terms, residuals in zip(self.terms.values(), self.residuals, strict=True):
            members = [(terms.members(each), (each.exposure > 0).float()) for each in residuals]
            if not self.source.persons_repeat:
                found.append(self.by_site(self.blocks, [torch.einsum("sfcr,sfjr->sjc", *each) for each in members]))
                continue
            cells, exposed = (self.by_row(each) > 0 for each in zip(*members, strict=True))
            found.append(torch.stack([self.source.people(cells & each[:, None]) for each in exposed.unbind(1)], 1))
        return found

    def without_small_cells(self, pooled: Sequence[Tensor | bool]) -> "Correction":
        """The regression's sums would give away the people of a small cell, so those take no part in it.

        They do where it is `pooled`: where the sites' small parts of that cell have enough people together.
        """
        small = [(each > 0) & (each < self.source.gate.smallest_count) for each in self.cells]
        dropped = [each & ~torch.as_tensor(kept) for each, kept in zip(small, pooled, strict=True)]
        if not any(each.any() for each in dropped):
            return self
        (other := copy(self)).residuals = []
        for terms, residuals, cells in zip(self.terms.values(), self.residuals, dropped, strict=True):
            other.residuals.append([])
            for block, each in zip(self.blocks, residuals, strict=True):
                counted = torch.einsum("sfcr,sjc->sfjr", terms.members(each), cells[block.sites].float()) == 0
                errors, variances = (values * counted.unsqueeze(3) for values in (each.errors, each.variances))
                other.residuals[-1].append(
                    each._replace(exposure=each.exposure * counted, errors=errors, variances=variances)
                )
        for name in ("regressions", "cells", "alone"):
            vars(other).pop(name, None)
        return other

    @cached_property
    def alone(self) -> list[Regression]:
        """The regressions that borrow nothing from the other sites. They leave out the covariates, for want of rows."""
        return [
            replace(each, own=each.gram.shape[-1], ridges=each.ridges + UNUSED * (each.ridges[1] == COVARIATE.share))
            for each in self.regressions
        ]

    def totals(self, regressions: Sequence[Regression], common: Coefficients) -> tuple[Tensor, Tensor]:
        """At each site: the corrected totals, `(sites, worlds, values)`, and the weight of their rows.

        Without `regressions` they are the proxies' own.
        """
        shift, sums = self._shift(self._fitted(regressions, common)) if regressions else None, []
        for block in self.people:
            mass = self.worlds.mass(block)
            values = self.worlds(block, shift) * mass[:, :, None, None]
            sums.append((values.sum((1, 4), dtype=torch.float64), mass.double().sum((1, 2))))
        totals, masses = (self.by_site(self.people, each) for each in zip(*sums, strict=True))
        return totals, masses

    @torch.enable_grad()
    def slopes(
        self, regressions: Sequence[Regression], common: Coefficients, means: Tensor, jacobian: Tensor
    ) -> Slopes:
        """`means` are `(sites, worlds, values)`, and their `jacobian` `(sites, results, worlds, values)`."""
        fitted = [each.requires_grad_() for each in self._fitted(regressions, common)]
        slopes, spreads = [each.new_zeros(*each.shape, jacobian.shape[1]) for each in fitted], []
        for block in self.people:
            centred = self.worlds(block, self._shift(fitted)) - means[block.sites, None, ..., None].float()
            results = torch.einsum("sqwv,sfwvr->sfqr", jacobian[block.sites].float(), centred)
            results = results * self.worlds.mass(block).unsqueeze(2)
            spreads.append(results.detach())
            for index, total in enumerate(results.sum((0, 1, 3))):
                found = torch.autograd.grad(total, fitted, retain_graph=True, materialize_grads=True)
                for slope, each in zip(slopes, found, strict=True):
                    slope[..., index] += each
        pairs = zip(slopes, fitted, strict=True)
        corrections = torch.stack([(slope * each.detach()[..., None]).sum((1, 2, 3)) for slope, each in pairs]).sum(0)
        return Slopes([each.flatten(3) for each in slopes], spreads, corrections)

    def influences(self, regressions: Sequence[Regression], slopes: Slopes, common: Coefficients) -> Scores:
        results = slopes.corrections.shape[1]
        parts = [torch.zeros(())] * len(self.blocks)
        expected, prior, leverage, reach = torch.zeros(4, len(self.trained.sites), results, dtype=torch.float64)
        steps = zip(self.formula.steps, regressions, self.residuals, slopes.steps, common, strict=True)
        for step, regression, residuals, slope, shared in steps:
            coefficients = regression.coefficients(shared, slope).unflatten(3, (-1, results))
            prior += regression.prior_variance(coefficients)
            for index, (block, each) in enumerate(zip(self.blocks, residuals, strict=True)):
                representer = self.representer(block, each, coefficients)
                parts[index] = parts[index] + (representer * _centred(block, each, regression).unsqueeze(4)).sum((2, 3))
                levels = self.worlds.variables[step.column].levels
                if step.column in self.worlds.outcomes:
                    weights = representer.amax(3) - representer.amin(3) if levels else representer.abs().amax(3)
                    for total, power in (
                        (reach, weights),
                        (leverage, weights.square() / block.sizes[:, :, None, None]),
                    ):
                        total.index_add_(0, block.sites, (power * each.exposure.unsqueeze(3)).sum((1, 2, 4)).double())
                if levels > 1:  # their errors sum to zero
                    representer = representer * (levels / (levels - 1)) ** 0.5
                expected.index_add_(
                    0,
                    block.sites,
                    (representer.square() * (each.variances / block.sizes[:, :, None, None]).unsqueeze(4))
                    .sum((1, 2, 3, 5))
                    .double(),
                )
        spreads = self.by_row(slopes.spreads, self.people) if self.estimand.population is None else 0.0
        return Scores(self.by_row(parts) + spreads, expected, prior, leverage, reach)

    @staticmethod
    def representer(block: Block, residuals: Residuals, coefficients: Tensor) -> Tensor:
        """The weight of each error in each result, `(sites, folds, intervals, channels, results, rows)`."""
        found = torch.einsum("sjbcq,sfbr->sfjcqr", coefficients[block.sites].float(), residuals.terms)
        return found * residuals.weights[:, :, :, None, None]

    def by_row(self, parts: Sequence[Tensor], blocks: Sequence[Block] = ()) -> Tensor:
        """From each block's `(sites, folds, any, rows)` to `(sites, any, rows)` in the rows' own order."""
        size = len(self.trained.rows)
        found = torch.zeros(len(self.trained.sites) * size, parts[0].shape[2], dtype=torch.float64)
        for block, part in zip(blocks or self.blocks, parts, strict=True):
            places = (block.sites[:, None, None] * size + block.positions).flatten()
            found.index_add_(0, places, (part * (block.weights > 0).unsqueeze(2)).mT.flatten(0, 2).double())
        return found.view(-1, size, found.shape[1]).mT

    def _regression(self, terms: Terms, residuals: Sequence[Residuals]) -> Regression:
        agreement, conditional = self.trained.agreement, terms.step.conditional
        apart = self.trained.settings.federation.site_effects == "auto" or not self.trained.copies.folds
        own = int(apart and agreement.has_site_term(conditional.column, conditional.inputs))
        own = own if conditional.column in agreement.shared else len(terms.ridges)
        return Regression.of(self.trained, [*zip(self.blocks, residuals, strict=True)], terms.ridges, own)

    @staticmethod
    def _fitted(regressions: Sequence[Regression], common: Coefficients) -> list[Tensor]:
        return [each.coefficients(shared, each.scores) for each, shared in zip(regressions, common, strict=True)]

    def _shift(self, fitted: Sequence[Tensor]) -> Shift:
        by_column = dict(zip(self.terms, fitted, strict=True))

        def shift(step: Step, particles: Particles, features: Features, predicted: Tensor) -> Tensor:
            terms = self.terms[step.column](particles, features, predicted)
            found = torch.einsum("sjbc,sfbr->sfjcr", by_column[step.column][particles.block.sites].float(), terms)
            return found - found.mean(3, keepdim=True) if features.variables[step.column].levels else found

        return shift

    def by_site(self, blocks: Sequence[Block], parts: Sequence[Tensor]) -> Tensor:
        joined = torch.cat([*parts])
        sites = torch.cat([block.sites for block in blocks])
        return joined.new_zeros(len(self.trained.sites), *joined.shape[1:]).index_add_(0, sites, joined)


def _centred(block: Block, residuals: Residuals, regression: Regression) -> Tensor:
    """The errors less their site's mean, where it has a term, and scaled up for what taking it out costs."""
    if not regression.own:
        return residuals.errors
    total = regression.gram[block.sites, None, :, 0, :1].float().clamp(min=1e-9)
    mean = regression.scores[block.sites, None, :, 0].float() / total
    leverage = (
        (residuals.weights * residuals.exposure / (total * block.sizes.unsqueeze(2))).clamp(max=0.75).unsqueeze(3)
    )
    return (residuals.errors - residuals.exposure.unsqueeze(3) * mean[..., None]) / (1 - leverage).sqrt()

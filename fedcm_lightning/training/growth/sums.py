"""The two sets of sums that each pass takes from the rows, as the gate is given them."""

import math
from collections.abc import Sequence

import torch
from pydantic import BaseModel
from torch import Tensor

from fedcm_lightning.gate.statistic import Blurred, CrossProducts, Sum
from fedcm_lightning.models.heads import Mixture
from fedcm_lightning.models.terms import Term
from fedcm_lightning.training.growth import candidates, shapes
from fedcm_lightning.training.growth.random_effects import SITE, evidence
from fedcm_lightning.training.growth.regression import MOST_LEVELS, Fit, Regression, Residuals, Terms

FRACTIONS = (1.0, 0.7, 0.5, 0.35, 0.25, 0.12, 0.06, 0.02)

Entries = dict[str, Sum | Blurred | CrossProducts]


class Survey(BaseModel, extra="forbid"):
    """What the residuals of a `fit` say about each parent times each factor, and about effects that vary."""

    fit: Fit
    parents: Terms
    knotted: list[str]  # the columns whose steps, hinges and waves are among the factors
    varying: dict[str, Terms]  # the slopes to test, by the site or the label that they may vary with

    def __call__(self, regression: Regression) -> Entries:
        residuals, people, found = Residuals(regression, self.fit), regression.people, Entries()
        factors = [(each,) for each in candidates.factors(regression.variables, self.fit.inputs, self.knotted)]
        if len(residuals.scores) > len(residuals.outputs):
            totals = torch.stack([residuals.scores, residuals.information]).sum(-1)
            found["biases"] = Blurred(totals, people, residuals.steps(-1)[0] / 2)
        if isinstance(regression.head, Mixture):
            counted = residuals.information[0] > 0
            standard = residuals.scores[0] / regression.rows.weights / math.sqrt(self.fit.variance)
            spreads = shapes.spreads(standard, regression.design(self.parents) * counted)
            found["moments"] = Sum(regression.by_site(shapes.moments(standard) * counted), people)
            found["spreads"] = Blurred(spreads, people, torch.full_like(people, shapes.CLIP))
        for output in residuals.outputs:
            (score, information), own = residuals.steps(output), Entries()
            squares = residuals.scores[output].square() / regression.rows.weights, residuals.information[output]
            own["squares"] = Sum(regression.by_site(torch.stack(squares)), people)
            steps = torch.stack([score, information, information], 1)[..., None, None]
            own["parents"] = Blurred(
                residuals.by_group(output, self.parents, None)[:2].sum(-1), people, steps[:, :2, 0]
            )
            own["products"] = Blurred(residuals.products(output, self.parents, factors), people, steps)
            steps = torch.stack([score, score.square()], 1)[..., None, None]
            for label, terms in self.varying.items():
                if label == SITE:
                    own["sites"] = Sum(self._of_sites(residuals, output, terms), people)
                    continue
                levels: list[Term] = [()] * (
                    regression.variables[label].levels > MOST_LEVELS
                )  # each has enough people in all
                for name, (tested, blur) in {"slopes": (terms, steps), "levels": (levels, steps / 2)}.items():
                    if tested:
                        tables = residuals.by_group(output, tested, label)
                        own[f"{name}/{label}"] = Blurred(tables[::2], people, blur)
                        own[f"sizes/{name}/{label}"] = CrossProducts(tables[1], people)
            found |= {f"{output}/{name}": each for name, each in own.items()}
        return found

    def _of_sites(self, residuals: Residuals, output: int, terms: Sequence[Term]) -> Tensor:
        scores, information, variances = residuals.by_group(output, terms, None)
        for each, effects in zip(residuals.local[output], residuals.effects[output].T, strict=True):
            scores[terms.index(each.term)] += information[terms.index(each.term)] * effects
        expected = information * self.fit.dispersion(output)
        return evidence(scores, information, variances.maximum(expected)).movedim(-1, 0)


class Trial(BaseModel, extra="forbid"):
    """The normal equations of some `terms` at a `fit`."""

    fit: Fit
    terms: Terms

    def __call__(self, regression: Regression) -> Entries:
        residuals, people, found = Residuals(regression, self.fit), regression.people, Entries()
        for output in residuals.outputs:
            gram, scores, spread = residuals.normal_equations(output, self.terms)
            step = residuals.steps(output)[0]
            found[f"{output}/gram"] = CrossProducts(gram[*torch.triu_indices(len(gram), len(gram))], people)
            found[f"{output}/sizes"] = CrossProducts(spread[1:], people)
            found[f"{output}/scores"] = Blurred(scores, people, step / math.sqrt(regression.folds))
            found[f"{output}/spread"] = Blurred(spread[0], people, step.square())
        return found


class LineSearch(BaseModel, extra="forbid"):
    """The loss at some `FRACTIONS` of the way from one fit to the next."""

    before: Fit
    fit: Fit

    def __call__(self, regression: Regression) -> Entries:
        start, end = (Residuals(regression, each).params for each in (self.before, self.fit))
        losses = [regression.head.loss(start.lerp(end, each), torch.zeros(1, 1), regression.code) for each in FRACTIONS]
        return {"losses": Sum(regression.by_site(torch.stack(losses) * regression.rows.weights), regression.people)}

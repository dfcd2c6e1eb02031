"""From a conditional's `Fit` to its networks' `TermPath`, with what each site adds from its own rows."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcm_lightning.models.mechanisms.default import FAN_IN
from fedcm_lightning.models.structure import input_width
from fedcm_lightning.models.terms import MOST_FACTORS, Term, tabulated
from fedcm_lightning.models.variables import DiscreteVariable, Variables
from fedcm_lightning.training.growth.regression import Fit, Regression, Residuals


def path_of(
    fit: Fit, variables: Variables, sites: int, copies: int, folds: int, regression: Regression | None
) -> dict[str, Tensor]:
    """Copies beyond the folds start from the main one. A coordinator has no `regression`."""
    widths = accumulate((variables[name].width for name in fit.inputs), initial=0)
    starts = dict(zip(fit.inputs, widths, strict=False))
    places = {(name, at): starts[name] + at for name in fit.inputs for at in range(variables[name].width)}
    first: list[Term] = [*dict.fromkeys(each.term for each in fit.varying if each.label)]
    terms = [*dict.fromkeys([*first, *fit.terms, *(each.term for each in fit.varying)])]
    known = torch.tensor(fit.coefficients)
    source = [each if each < min(len(known), 1 + folds) else 0 for each in range(copies)]
    solved, steps, own = torch.zeros(3, sites, copies, known.shape[1], len(terms))
    places_of_terms = [terms.index(each) for each in fit.terms]
    solved[..., places_of_terms] = known[source]
    steps[..., places_of_terms] = torch.tensor(fit.errors) * (known[source] != 0)
    by_label = torch.zeros(*solved.shape[:3], len(first), input_width(variables, fit.inputs) * bool(first))
    if regression and fit.varying:
        residuals = Residuals(regression, fit)
        for output in residuals.outputs:
            local = [terms.index(each.term) for each in residuals.local[output]]
            for copy, fold in enumerate(source):
                own[:, copy, output, local] = _own_effects(residuals, output, fold)
        for each in (each for each in fit.varying if each.label):
            variable, term = variables[str(each.label)], terms.index(each.term)
            assert isinstance(variable, DiscreteVariable)
            effects = _label_effects(residuals, fit.varying.index(each))[:, source]
            end = starts[str(each.label)] + variable.width
            by_label[:, :, each.output, term, end - variable.levels : end] = effects
            own[:, :, each.output, term] += effects @ torch.tensor(variable.shares)  # the one-hot code is centred
    tables = {name: each.expand(sites, 1, -1, -1) for name, each in tabulated(terms, places).items()}
    # Adam's noise adds up over the inputs, and in a wide table it would be more than is left to learn.
    gain = min(1.0, FAN_IN / input_width(variables, fit.inputs)) if fit.terms[1:] or fit.varying else 1.0
    tables["gain"] = torch.full((sites, 1, 1, 1), gain)
    # Every term takes as many operations, whatever was found.
    tables["factors"] = pad(tables["factors"], (0, MOST_FACTORS - tables["factors"].shape[-1]))
    return {"solved": solved, "own": own, "steps": steps, "moved": 0 * steps, "by_label": by_label} | tables


def _own_effects(residuals: Residuals, output: int, copy: int) -> Tensor:
    """A fold's copy takes one step, without that fold's rows."""
    if not copy or not residuals.local[output]:
        return residuals.effects[output]
    return residuals.effects[output] + residuals.step(output, residuals.regression.fold != copy - 1)


def _label_effects(residuals: Residuals, index: int) -> Tensor:
    """`(sites, copies, levels)`. A site takes its own rows of each fold out, so no sum by fold has to leave it."""
    regression, varying = residuals.regression, residuals.fit.varying[index]
    effects, basis = torch.tensor(varying.effects), regression.design([varying.term])[0]
    cell = (regression.rows.site * regression.folds + regression.fold) * len(effects) + regression.rows.values[
        str(varying.label)
    ].long()
    rows = torch.stack(
        [basis * residuals.scores[varying.output], basis.square() * residuals.information[varying.output]]
    )
    sums = torch.zeros(2, regression.sites * regression.folds * len(effects)).index_add_(1, cell, rows)
    scores, information = pad(sums.view(2, regression.sites, regression.folds, -1), (0, 0, 1, 0))
    return effects - scores / ((torch.tensor(varying.information) - information).clamp(min=0) + varying.precision)

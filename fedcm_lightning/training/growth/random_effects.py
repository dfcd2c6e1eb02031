"""Levels and slopes that differ by site, or by a label of many levels, shrunk as far as they agree."""

import math
from collections.abc import Mapping, Sequence

import torch
from scipy.special import chdtrc
from torch import Tensor

from fedcm_lightning.gate.statistic import Sums, blur_in
from fedcm_lightning.models.terms import Term
from fedcm_lightning.training.growth.regression import Fit, Varying

SITE = ""  # in the place of a label's name
LIGHTNESS = 3.0  # of the shrinkage of a number's effects: cross-fitting forgives noise, and not bias
REACH = 0.75  # of one step in an output that is a logit. Where events are rare, Newton's method overshoots.
FALSE_ALARM = 0.05  # the chance that some slope is taken to vary
FLOOR = 0.3  # of Cochran's Q above its mean, in its standard deviations: a variance of zero could never grow


def evidence(scores: Tensor, information: Tensor, variances: Tensor) -> Tensor:
    """Each group's parts of Cochran's Q and of DerSimonian and Laird's variance, for `heterogeneity`."""
    told, variances = information > 0, variances.clamp(min=1e-9)
    weights = information.square() / variances
    return (
        torch.stack([scores.square() / variances, scores * information / variances, weights, weights.square(), told])
        * told
    )


def heterogeneity(total: Tensor) -> tuple[float, float]:
    """From the `total` of the evidence: the chance of effects so unequal, and their variance."""
    squares, across, weight, squared, groups = total.tolist()
    weight, freedom = max(weight, 1e-9), max(1.0, groups - 1)
    statistic = max(0.0, squares - across**2 / weight)
    variance = max(statistic - freedom, FLOOR * math.sqrt(freedom)) / max(weight - squared / weight, 1e-3 * weight)
    return float(chdtrc(freedom, statistic)), variance


def varying_effects(
    fit: Fit, output: int, tested: Mapping[str, Sequence[Term]], sums: Sums, dispersion: float, is_number: bool
) -> list[Varying]:
    """Levels always vary. The slopes stay that still seem to, and the two clearest others may join them."""
    known = {(each.label or SITE, each.term): each for each in fit.varying if each.output == output}
    by_site = zip(tested[SITE], sums["sites"].T, strict=True) if SITE in tested else ()
    tests, tables = {(SITE, term): heterogeneity(each) for term, each in by_site}, {}
    for name in (each for kind in ("levels", "slopes") for label in tested if (each := f"{kind}/{label}") in sums):
        kind, _, label = name.partition("/")
        terms = tested[label] if kind == "slopes" else [()]
        for term, scores, variances, information in zip(terms, *sums[name], sums[f"sizes/{name}"], strict=True):
            before = torch.tensor(known[label, term].effects if (label, term) in known else 0.0).double()
            tables[label, term] = before, (scores := scores + information * before), information
            variances = (dispersion * information).maximum(variances * bool(term)) + blur_in(sums, name)
            tests[label, term] = heterogeneity(evidence(scores, information, variances).sum(-1))
    kept = [key for key, (chance, _) in tests.items() if not key[1] or (key in known and chance < FALSE_ALARM)]
    new = sorted((chance, key) for key, (chance, _) in tests.items() if key not in kept)
    kept += [key for chance, key in new[:2] if chance < FALSE_ALARM / len(tests)]
    damping = min(1.0, 1.5 / max(1, sum(key in tables for key in kept)))  # two labels may stand for the same thing
    found = []
    for label, term in kept:
        precision = dispersion / (tests[label, term][1] * LIGHTNESS**is_number)
        found.append(Varying(term=term, output=output, precision=precision, label=label or None))
        if label != SITE:
            before, scores, information = tables[label, term]
            step = damping * (scores / (information + precision) - before)
            found[-1].effects = (before + (step if is_number else step.clamp(-REACH, REACH))).tolist()
            found[-1].information = information.tolist()
    return found

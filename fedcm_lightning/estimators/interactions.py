"""Interactions of two covariates that a proxy missed.

A perceptron needs thousands of rows to learn one, and where both the proxy and the weights miss it, a doubly robust
answer keeps its bias. So each pair gets a score test on the cross-fitted residuals, and a step's correction takes in a
surface for each pair that stands out.
"""

from collections.abc import Sequence

import torch
from scipy.special import chdtrc
from torch import Tensor
from torch.nn.functional import pad

from fedcm_lightning.models.layers import concatenate, outer
from fedcm_lightning.models.structure import cosines
from fedcm_lightning.models.variables import DiscreteVariable, Features, Variable, Variables

WAVES = 3  # cosines of each number
MOST_SCREENED, MOST_PAIRS, MOST_LEVELS = 96, 6, 3
FALSE_PAIRS = 0.5  # at most this many are expected by chance. One costs a few degrees of freedom, and no bias.
CLIP = 4.0

Pair = tuple[str, str]
Pairs = dict[str, list[Pair]]  # by the column whose proxy missed them


def screened(variables: Variables, covariates: Sequence[str]) -> list[str]:
    """Those with an order, if they make a pair."""
    names = [name for name in covariates if variables[name].bends or variables[name].dense_width][:MOST_SCREENED]
    return names if names[1:] else []


def are_binary(variables: Variables, pair: Pair) -> bool:
    return all(variables[name].levels == 2 for name in pair)


def surface(features: Features, pair: Pair) -> Tensor:
    """The pair's terms of a regression. Those of two binary columns are their four cells."""

    def factors(name: str) -> Tensor:
        if are_binary(features.variables, pair):
            return features.codes[name]
        if not (variable := features.variables[name]).bends:
            return features[name][:, :, :1]
        return concatenate([variable.normal_score(features[name]).clamp(-CLIP, CLIP), cosines(features, [name], WAVES)])

    return outer(*map(factors, pair))


def product_sums(features: Features, names: Sequence[str], variable: Variable, errors: Tensor) -> Tensor:
    """From weighted `errors` of `variable`, `(sites, folds, channels, rows)`: the score of each product of two columns'
    waves, and its variance, `(sites, pairs, 2, channels, waves, waves)`."""
    waves = (
        cosines(features, [name], WAVES) if features.variables[name].bends else features[name][:, :, :1]
        for name in names
    )
    terms = concatenate(pad(each, (0, 0, 0, WAVES - each.shape[2])) for each in waves)
    if isinstance(variable, DiscreteVariable):
        errors = variable.features(errors)[:, :, :1] if variable.dense_width else errors[:, :, 1 : 1 + MOST_LEVELS]
    sums = [
        torch.stack([((own * each.unsqueeze(2)) @ own.mT).sum(1) for each in weights.unbind(2)], 1)
        for own, weights in ((terms, errors), (terms.square(), errors.square()))
    ]
    by_pair = torch.stack(sums, 1).view(len(terms), 2, -1, len(names), WAVES, len(names), WAVES)
    first, second = _pairs(names)
    return by_pair.movedim((3, 5), (1, 2))[:, first, second]


def cell_counts(features: Features, names: Sequence[str], counted: Tensor) -> Tensor:
    """The `counted` rows, `(sites, folds, rows)`, in each cell of each pair, `(sites, pairs, 4)`.

    Only a binary column splits them.
    """
    whole = torch.ones(1, 1, 2, 1)
    sides = concatenate([*(features.codes[name] if features.variables[name].levels == 2 else whole for name in names)])
    sides = sides * counted.unsqueeze(2)
    counts = (sides @ sides.mT).sum(1).view(len(counted), len(names), 2, len(names), 2)
    first, second = _pairs(names)
    return counts.transpose(2, 3)[:, first, second].flatten(2)


def missed_pairs(names: Sequence[str], sums: Tensor) -> list[Pair]:
    """From the sites' total of `product_sums`. Each pair is tested with one wave a side, with two, and with three."""
    scores, variances = sums.unbind(1)
    squares, freedom = (
        each.sum(1).cumsum(1).cumsum(2).diagonal(dim1=1, dim2=2).numpy()
        for each in (scores.square() / variances.clamp(min=1e-30), variances > 0)
    )
    expected = chdtrc(freedom.clip(min=1), squares).min(1) * WAVES * len(sums)
    first, second = _pairs(names)
    clearest = expected.argsort(kind="stable")[:MOST_PAIRS]
    return [(names[first[at]], names[second[at]]) for at in clearest if expected[at] < FALSE_PAIRS]


def _pairs(names: Sequence[str]) -> Tensor:
    return torch.triu_indices(len(names), len(names), 1)

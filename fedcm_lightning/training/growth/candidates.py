"""The terms that are worth trying for a conditional."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product

import numpy as np
from scipy.special import ndtri

from fedcm_lightning.models.structure import WIDEST_TREATMENT
from fedcm_lightning.models.terms import MOST_FACTORS, Factor, Term
from fedcm_lightning.models.variables import DiscreteVariable, Variables
from fedcm_lightning.training.growth.regression import MOST_LEVELS, held_features

KNOTS = tuple(ndtri(np.arange(1, 12) / 12).round(3).tolist())  # as in a normal column's twelfths
WAVES, SURFACE_WAVES, FEW_LEVELS = 8, 5, 8
MOST_LINES, MOST_GATED = 512, 64
KNOTTED = ("above", "below", "rise", "fall")


def lines(variables: Variables, inputs: Sequence[str]) -> list[Factor]:
    """Many levels that have an order get one line, and their steps have to be found."""
    held = (Factor(name, feature, "line") for name, feature in held_features(variables, inputs))
    wide = {name for name in inputs if variables[name].dense_width and variables[name].levels > FEW_LEVELS}
    return [each for each in held if each.column not in wide or not each.feature]


def numbers(variables: Variables, inputs: Sequence[str]) -> list[Factor]:
    """One line for each column whose values have an order: its normal score where its tail is long."""
    ordered = (name for name in inputs if variables[name].dense_width)
    return [Factor(name, _ranked(variables, name), "clipped") for name in ordered]


def _ranked(variables: Variables, name: str) -> int:
    return variables[name].width - 1 if getattr(variables[name].column, "knots", ()) else 0


def factors(variables: Variables, inputs: Sequence[str], knotted: Collection[str]) -> list[Factor]:
    """All that a term may be multiplied by, one column after another. Steps only go up: the others are complements."""
    return [each for name in inputs for each in _factors(variables, name, name in knotted)]


def _factors(variables: Variables, name: str, knotted: bool) -> Iterator[Factor]:
    variable, feature = variables[name], _ranked(variables, name)
    knots: Sequence[float] = KNOTS
    if isinstance(variable, DiscreteVariable):
        if not variable.scores:
            levels = range(variable.levels * (variable.levels <= MOST_LEVELS and knotted))
            yield from (Factor(name, level, "above", round(0.5 - variable.shares[level], 4)) for level in levels)
            return
        below = np.unique(
            np.searchsorted(np.cumsum(variable.shares), np.arange(1, 12) / 12).clip(0, variable.levels - 2)
        )
        knots = ((np.array(variable.scores)[below] + np.array(variable.scores)[below + 1]) / 2).round(4).tolist()
        if variable.levels == 2:
            yield Factor(name, 0, "above", knots[0])
            return
    elif variable.head.width > 1:
        yield Factor(name, 1, "above")  # off the spike at zero
    yield from (Factor(name, each, "clipped") for each in {0, feature})
    if knotted:
        yield from (Factor(name, feature, shape, at) for shape in ("above", "rise", "fall") for at in knots)
        yield from (Factor(name, feature, "wave", float(each)) for each in range(1, 1 + WAVES * variable.bends))


def times(term: Term, factor: Factor) -> Term:
    """A step is its own square. The order hardly depends on what the columns are called."""
    if factor in term and factor.shape in ("above", "below"):
        return term
    return tuple(sorted((*term, factor), key=lambda each: (each.shape, each.at, each.feature, each.column)))


def shorter(term: Term) -> list[Term]:
    return [term[:at] + term[at + 1 :] for at in range(len(term))]


def neighbours(term: Term, variables: Variables, shift: float) -> Iterator[Term]:
    """With one knot moved by `shift` or by a third of it, or one step or hinge turned round."""
    for rest, factor in zip(shorter(term), term, strict=True):
        if factor.shape in KNOTTED:
            yield times(rest, factor._replace(shape=KNOTTED[KNOTTED.index(factor.shape) ^ 1]))  # type: ignore[arg-type]
            if variables[factor.column].bends:
                yield from (
                    times(rest, factor._replace(at=round(factor.at + side * shift, 4)))
                    for side in (-1, 1, -1 / 3, 1 / 3)
                )


def blends(weights: Mapping[Term, float]) -> Iterator[Term]:
    """Terms that differ only in their knots stand for one between them: their weighted mean."""
    alike = defaultdict(list)
    for term, weight in weights.items():
        ordered = sorted(term)
        alike[weight > 0, *(each[:3] for each in ordered)].append((ordered, abs(weight)))
    for own in (each for each in alike.values() if each[1:]):
        knots = np.average([[each.at for each in term] for term, _ in own], 0, [weight for _, weight in own])
        yield reduce(
            times, (each._replace(at=round(float(at), 2)) for each, at in zip(own[0][0], knots, strict=True)), ()
        )


def parents(terms: Sequence[Term]) -> list[Term]:
    """Those that a further factor may extend."""
    found = (each for term in terms for each in (term, *shorter(term)))
    return [each for each in dict.fromkeys(found) if len(each) < MOST_FACTORS]


def waves(variables: Variables, parent: Term, names: Sequence[str]) -> list[Term]:
    """The `parent` times a curve in one number, or times a surface in two."""
    orders = range(1, 1 + (SURFACE_WAVES if names[1:] else WAVES))
    each = ([Factor(name, _ranked(variables, name), "wave", float(order)) for order in orders] for name in names)
    return [reduce(times, own, parent) for own in product(*each)]


def line_groups(variables: Variables, inputs: Sequence[str]) -> dict[Term, Hashable]:
    """The lines, and again for each arm of the first input, by the group whose prior they share.

    The constant and the first input, which is the one most like a treatment, are in none.
    """
    first, found = variables[inputs[0]], dict[Term, Hashable]({(): None})
    for each in lines(variables, inputs)[:MOST_LINES]:
        dense = each.feature < variables[each.column].dense_width
        free = each.column == inputs[0] and first.width <= WIDEST_TREATMENT and (dense or not first.dense_width)
        found[each,] = None if free else ("lines",) if dense else each.column
    gates = [Factor(inputs[0], 0, "line")] * bool(first.dense_width)
    if first.levels == 2:
        gates = [(step := next(_factors(variables, inputs[0], False))), step._replace(shape="below")]
    gated = [each for each in lines(variables, inputs[1:]) if found.get((each,)) == ("lines",)]
    return found | {times((gate,), each): gate for gate in gates for each in gated[:MOST_GATED]}

"""Intervals for outcomes that count events, which stay valid where those are few or none.

Each world's level gets Wilson's (1927) score interval, at its effective size (Korn and Graubard, 1998). Two of those
give the interval of their contrast on any scale (Zou and Donner, 2008). With many events that is the usual interval.
"""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimators.estimate import Estimate

TINY = 1e-300
ITERATIONS = 6


def jumps_of(measure: Measure, leverage: Tensor, reach: Tensor) -> Tensor:
    """What one more event typically adds to a result, from the sums of the rows' squared and absolute weights in it."""
    worth = sorted({*measure.worth})
    step = min((b - a) / (worth[-1] - worth[0]) for a, b in pairwise(worth)) if worth[1:] else 1 / measure.unit
    return step * leverage / reach.clamp(min=TINY)


def freedom_of(squares: Tensor, fourths: Tensor, units: Tensor, jump: Tensor | float = 0.0) -> Tensor:
    """Satterthwaite's degrees of freedom. Where a few rows carry the answer, their own errors may be small by luck.

    The score interval allows for events being few, so what equal `jump`s would add to the `fourths` doesn't count.
    """
    excess = fourths - jump**2 * squares
    found = torch.where(excess > 0, 3 * squares.square() / excess.clamp(min=TINY), torch.inf)
    return found.clamp(min=1).minimum((units - 1).clamp(min=1))


def on_scale(measure: Measure, found: Estimate) -> Estimate:
    """From an estimate of `measure.linear` to one of `measure`. Its tensors may have leading axes."""
    if measure.span is None or found.jumps is None or found.leverage is None:
        return found
    (low, high), pairs = measure.span, len(measure.pairs)
    own = slice(pairs, found.results.shape[-1] - 2 * measure.halves)
    jumps, variances = found.jumps[..., own].clamp(min=1e-12), found.variances[..., own]
    levels = _admissible(measure, found.results[..., own], jumps)
    spread = (variances + jumps.square()) / ((levels - low) * (1 - (levels - low) / (high - low)) + jumps)
    if not pairs:
        down, up = (each - levels for each in _limits(measure.span, levels, spread * found.quantile().square()))
        return _with_margins(replace(found, results=levels), -down, up)

    def correlated(squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of each pair's worlds: both squares, and their product."""
        first, second = _sides(measure, squares[..., own])
        return first, second, (first + second - squares[..., :pairs]) / 2

    # The share of the two levels' doubt that is left in their contrast. A few events can't show it, so as many are
    # added as Wilson's interval adds, and they fall evenly on the rows.
    first, second, across = correlated(found.leverage)
    alike = (across / (first * second).sqrt().clamp(min=TINY)).clamp(-1, 1)
    steps, (first, second, across) = _sides(measure, jumps * found.quantile()[..., :1]), correlated(found.variances)
    slopes = _sides(measure, 1 / (levels * (1 - levels * (measure.scale == "odds_ratio"))) ** measure.is_ratio)
    first, second, across = first + steps[0] ** 2, second + steps[1] ** 2, across + alike * steps[0] * steps[1]

    def margin(side: int, apart: Tensor) -> Tensor:
        """Under a ratio that share is taken at the end of the interval, as in Fieller's (1954)."""
        found = torch.zeros_like(apart)
        for _ in range(ITERATIONS if measure.is_ratio else 1):
            tilt = slopes[0] / slopes[1] * (side * found).exp()
            found = apart * (1 - 2 * tilt * across / (tilt.square() * first + second)).clamp(min=1e-9).sqrt()
        return found

    reach, ends = found.quantile()[..., :pairs].square(), []
    for level, own_spread in zip(_sides(measure, levels), _sides(measure, spread), strict=True):
        ends.append(
            [measure.link(end) - measure.link(level) for end in _limits(measure.span, level, own_spread * reach)]
        )
    results, corrections = measure.compared(measure.link(levels)), found.corrections
    if corrections is not None:
        plain = _admissible(measure, found.results[..., own] - corrections[..., own], jumps)
        corrections = results - measure.compared(measure.link(plain))
    contrast = replace(
        found,
        results=results,
        freedom=found.freedom[..., :pairs],
        means=found.means if measure.scale == "hazard_ratio" else levels.unsqueeze(-1),
        corrections=corrections,
        halves=(found.results[..., own.stop :], found.variances[..., own.stop :]),
        no_events=bool((levels > found.results[..., own] + jumps / 4).any()),
    )
    return _with_margins(contrast, margin(-1, ends[1][0].hypot(ends[0][1])), margin(1, ends[1][1].hypot(ends[0][0])))


def _sides(measure: Measure, by_world: Tensor) -> list[Tensor]:
    return [by_world[..., each] for each in zip(*measure.pairs, strict=True)]


def _admissible(measure: Measure, levels: Tensor, jumps: Tensor) -> Tensor:
    """Within their limits. Under a ratio, half an event stands in for none."""
    low, high = measure.span or (0.0, 0.0)
    half = (jumps / 2).clamp(max=(high - low) / 4) * measure.is_ratio
    return levels.clamp(low + half * (low == 0), high - half * (measure.scale == "odds_ratio"))


def _limits(span: tuple[float, float], levels: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """Where the squared distance from the `levels` is `reach` times a binomial variance, or else a Poisson one."""
    low, high = span
    above, curve = levels - low, 1 + reach / (high - low)
    root = (reach * above * (1 - above / (high - low)) + reach.square() / 4).sqrt()
    return low + (above + reach / 2 - root) / curve, low + (above + reach / 2 + root) / curve


def _with_margins(found: Estimate, down: Tensor, up: Tensor) -> Estimate:
    variances = ((up + down) / 2 / found.quantile()).square()
    return replace(found, variances=variances, tilt=(up - down) / (up + down).clamp(min=TINY))

"""Reasons to doubt a discovered graph, in words for the user."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from anchored.equivalence import cpdag_of
from anchored.errors import listed
from anchored.knowledge import Knowledge
from anchored.noise import Dropout, Moments, MomentTransform
from anchored.pooling import positive_definite
from anchored.problem import DagEstimate, Problem
from anchored.sites import SiteMoments

_WIDEST_SCALES = 10  # as a ratio of standard deviations
_WIDEST_RANGE = 0.5  # as a share of the values that the error variance can take
_MOST_PAIRS = 5
_FEWEST_TOGETHER = 30  # rows
_POOR = "The error variance is poorly determined: "
_REMEDY = " If you know it, state it as error_variance (0 for none)."


def pairs_in(evidence: np.ndarray, columns: Sequence[Hashable]) -> str:
    """The few pairs with the most evidence, of those with more than 1, for a message."""
    either = np.triu(np.maximum(evidence, evidence.T))
    pairs = sorted(np.argwhere(either > 1).tolist(), key=lambda pair: -either[pair[0], pair[1]])
    return listed(f"{columns[a]} - {columns[b]}" for a, b in pairs[:_MOST_PAIRS])


def about_sites(sites: SiteMoments) -> Iterator[str]:
    """What the sites left out of their summaries, and what they never observed."""
    for site, summary in sites.summaries.items():
        if wild := summary.get("wild"):
            yield f"{site} has wild values, so discovery left out {wild} of its rows. Check them for errors."
        if withheld := summary.get("withheld"):
            yield f"{site} withheld some or all of {listed(withheld)}, where too few rows share a value."
    if unseen := pairs_in(2.0 * (sites.pairs.sum(axis=0) < _FEWEST_TOGETHER) * (sites.shares < 0.5), sites.columns):
        yield f"Hardly a row has both columns of {unseen}, so no edge can be found there. If one exists, require it."


def about_noise(
    summaries: Mapping[str, Mapping[str, Any]], noise: MomentTransform | None, stated: Moments
) -> Iterator[str]:
    """Where the stated noise could not be taken out as well as usual."""
    used = positive_definite(stated)
    plain = [site for site, summary in summaries.items() if not summary.get("completed")]
    if plain and isinstance(noise, Dropout) and noise.rates(used.columns).min() < 1:
        yield (
            f"{', '.join(plain)}: dropout was corrected from the moments alone, which is less precise and relies on "
            "the keep rate. There are too few rows or more zeros than that rate explains, or summarize was not given "
            "the noise."
        )
    if used is not stated:
        share = used.removed_variance.sum() / stated.removed_variance.sum()
        yield f"The stated noise leaves almost no variance, so only {share:.0%} of it was taken out. Add rows."


def about_estimate(problem: Problem, estimate: DagEstimate) -> Iterator[str]:
    """Where the search's answer is less certain than it looks."""
    if problem.estimates_eta:
        yield from _about_scales(problem)
        yield from _about_eta(problem, estimate)
    yield from estimate.warnings
    yield from _about_rivals(problem, estimate)


def _about_scales(problem: Problem) -> Iterator[str]:
    """Signs that the columns do not share one error variance."""
    scales = np.sqrt(np.diag(problem.moments.covariance))[problem.measured]
    columns = list(compress(problem.moments.columns, problem.measured))
    ratio = scales.max() / scales.min()
    assumption = "One error variance is assumed for all columns, so give them in units where their errors are equal."
    if ratio > _WIDEST_SCALES:
        widest, narrowest = (listed([columns[at]]) for at in (scales.argmax(), scales.argmin()))
        yield f"The scales differ widely: {widest} spreads {ratio:,.0f} times as far as {narrowest}. {assumption}"
    elif len(scales) > 1 and np.isclose(ratio, 1):
        yield f"The columns look standardised, which makes equal errors unequal. {assumption}"


def _about_eta(problem: Problem, estimate: DagEstimate) -> Iterator[str]:
    """Whether the data pin the error variance down."""
    low, high = np.clip(estimate.eta_range, 0, max(problem.eta_bound, estimate.eta))
    if high - low > _WIDEST_RANGE * problem.eta_bound:
        yield f"{_POOR}values from {low:.3g} to {high:.3g} fit about equally well.{_REMEDY}"
    elif estimate.eta > 0 and estimate.grid[0].edges - estimate.dag.sum() <= 1:
        yield (
            f"{_POOR}{estimate.eta:.3g} saves at most one edge, which a wrong value often can. The graph with that "
            f"edge and no measurement error may be the true one.{_REMEDY}"
        )
    elif estimate.eta > 0.95 * problem.eta_bound:
        yield f"{_POOR}{estimate.eta:.3g} lies at the upper end of what the data allow.{_REMEDY}"


def _about_rivals(problem: Problem, estimate: DagEstimate) -> Iterator[str]:
    """The pairs on which graphs of about the same score disagree."""
    cpdag, disputed = cpdag_of(estimate.dag, problem.knowledge), np.zeros_like(estimate.dag)
    for rival in estimate.rivals:
        disputed |= cpdag_of(rival, problem.knowledge) != cpdag
    columns = problem.moments.columns
    if pairs := [f"{columns[a]} - {columns[b]}" for a, b in np.argwhere(np.triu(disputed | disputed.T))]:
        yield f"Another graph fits about as well. It differs on {listed(pairs)}: settle these with what you know."


def about_suspects(confounded: np.ndarray, columns: Sequence[Hashable]) -> str:
    return (
        f"A hidden confounder of {pairs_in(2.0 * confounded, columns)} would explain the data with fewer edges, and "
        "then the edges there are no causes. Set hidden to true to allow for it."
    )


def about_confounders(knowledge: Knowledge, dag: np.ndarray, columns: Sequence[Hashable]) -> Iterator[str]:
    """A hidden confounder can stand in for a direct edge, and the data seldom tell the two apart."""
    for pair in np.argwhere(np.triu(knowledge.confounded & ~dag & ~dag.T)):
        yield (
            f'The hidden confounder of "{columns[pair[0]]}" and "{columns[pair[1]]}" may hide a direct edge between '
            "them, and the edges around them are less certain. If one causes the other, require that edge."
        )

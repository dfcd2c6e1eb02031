"""A private study's own answer: the mean of the rows' doubly robust scores, clipped and noised at each site.

The first release is a histogram of the scores' lengths, which sets the clip. The second is their sums.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import torch

from fedcm_lightning.config.settings import Privacy, Query
from fedcm_lightning.estimands import wording
from fedcm_lightning.estimands.estimand import Estimand, Outcome
from fedcm_lightning.estimands.measures import Measure, Timeline
from fedcm_lightning.estimands.private import request_of
from fedcm_lightning.estimands.results import Effect, Z, e_value
from fedcm_lightning.estimators.private_scores import Scores, scores_at, standard
from fedcm_lightning.estimators.statistics import jacobian
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import Computed, Statistic, Subject, Sum, Sums
from fedcm_lightning.privacy.budget import ANSWER_SHARE, multiplier
from fedcm_lightning.tables import Numeric
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.types.survival import Survival

SHARES = {"lengths": 0.2, "totals": 0.55, "squares": 0.15, "counts": 0.1}  # of the answer's part of the budget
EDGES = 2 ** (torch.arange(-12, 19).double() / 2)  # of the histogram
CLEAR = 4.0  # standard deviations of the noise
NOISE_TO_ERROR = 0.4  # where the rows allow it, the clip is widened until its noise is this share of their own error
RARELY = 0.02  # a chance of treatment below which a row has hardly a counterpart
MOST_WITHOUT_OVERLAP = 0.2  # of the rows, for an interval
_ROTATION = torch.tensor([[-1.0, 1.0], [0.5, 0.5]]).double()  # to the two worlds' difference and their mean


class ScoreLengths(Statistic):
    name, consent = "score_lengths", "answers"
    parts: ClassVar[tuple[str, ...]] = ("lengths",)

    estimand: Estimand

    def __call__(self, sites: Sites) -> Computed:
        scores = [scores_at(sites, site, self.estimand) for site in sites.names]
        exact, everyone = [*map(self.exact, scores)], torch.ones(len(scores))
        people = torch.stack([((each.mass > 0) | each.values.any(1)).sum() for each in scores])
        sums = {name: torch.stack([each[name] for each in exact]) for name in self.parts}
        found = {name: Sum(each, people, bound=1.0, share=SHARES[name]) for name, each in sums.items()}
        return found | {"sites": Sum(everyone, everyone, bound=0.0)}

    def subject(self) -> Subject:
        return self.estimand.subject

    def multiplier(self, sites: Sites) -> float | None:
        share = ANSWER_SHARE * sum(SHARES[name] for name in self.parts)
        return multiplier(sites.settings.privacy, share) if sites.agreement.answers else None

    def exact(self, scores: Scores) -> Sums:
        """One row moves each of these by at most 1."""
        lengths = (scores.values @ _ROTATION.T).norm(dim=1)
        bins = torch.bucketize(lengths[lengths > 0], EDGES[:-1])
        return {"lengths": bins.bincount(minlength=len(EDGES)).double()}


class ScoreSums(ScoreLengths):
    """In units of the `clip`. The counts are of the rows that the answer is for, with overlap and without."""

    name, parts = "score_sums", ("totals", "squares", "counts")

    clip: float

    def exact(self, scores: Scores) -> Sums:
        values = (scores.values @ _ROTATION.T / self.clip).nan_to_num(0.0).clamp(-1e9, 1e9)
        values = values / values.norm(dim=1, keepdim=True).clamp(min=1)
        counted, rare = scores.mass > 0, scores.chance < RARELY
        counts = torch.stack([counted & ~rare, counted & rare]).sum(1).double()
        return {"totals": values.sum(0), "squares": values.T @ values, "counts": counts}


def answer(federation: Federation, query: Query) -> Effect:
    """From the sites of `federation`, once their proxies are fitted."""
    agreement, privacy = federation.agreement, federation.settings.privacy
    estimand = request_of(agreement, query)
    scored, measure = _scored(agreement, estimand)
    described = wording.describe(agreement.schema, estimand)
    empty = Effect(described, None, None, True, scale=estimand.scale)
    drowned = Finding(
        "drowned", "The privacy noise drowns the answer. It needs more rows, a wider condition or a larger epsilon."
    )
    if (clip := _clip(federation.total(ScoreLengths(estimand=scored)), privacy, scored, agreement)) is None:
        return replace(empty, warnings=(drowned,))
    sums = federation.total(ScoreSums(estimand=scored, clip=clip))
    noise = {name: _noise(privacy, name) * math.sqrt(sums["sites"]) for name in SHARES}
    rare = float(sums["counts"][1] * (sums["counts"][1] > 2 * noise["counts"]))
    if (rows := float(sums["counts"][0]) + rare) < 2 * CLEAR * noise["counts"]:
        return replace(empty, warnings=(drowned,))

    mean, (centre, unit) = sums["totals"] / rows, standard(scored, agreement)
    spreads, axes = torch.linalg.eigh((sums["squares"] + sums["squares"].T) / 2 - rows * mean.outer(mean))
    sampling = axes * (spreads.clamp(min=0) + noise["squares"] / 2) @ axes.T  # itself noisy, so taken a little larger
    privacy_noise = noise["totals"] ** 2 * torch.eye(2) + noise["counts"] ** 2 * mean.outer(mean)
    back = clip * unit * _ROTATION.inverse()
    means = (centre + back @ mean)[:, None]
    slope = jacobian(measure, means[None]).flatten() @ back / rows
    variances = [float(slope @ each @ slope) for each in (sampling, privacy_noise)]
    before, after = measure.means(means).flatten().tolist()
    if not math.isfinite(value := float(measure(means))):
        return replace(
            empty,
            warnings=(Finding("drowned", f"The noisy means, {before:.4g} and {after:.4g}, have no {estimand.scale}."),),
        )

    risk = estimand.is_risk
    limit, margin = 1.0 if risk and not measure.is_ratio else math.inf, Z * math.sqrt(sum(variances))
    low, middle, high = (measure.reported(min(limit, max(-limit, value + side * margin))) for side in (-1, 0, 1))
    before, after = (min(1.0, max(0.0, each)) if risk else each for each in (before, after))
    return replace(
        empty,
        estimate=middle,
        interval=(low, high) if rare < MOST_WITHOUT_OVERLAP * rows else None,
        means=(before, after),
        reading=wording.reading(agreement.schema, estimand, (before, after)),
        method="doubly robust",
        e_value=e_value(after / before) if risk and min(before, after) > 0 else None,
        identification=f'The effect is identifiable, by adjusting for the causes of "{estimand.treatments[0]}".',
        assumptions=wording.assumptions(agreement, estimand, federation.settings.federation.site_effects == "auto"),
        warnings=(
            Finding(
                "budget",
                f"This answer is within the privacy budget. It rests on about {rows:,.0f} rows that have all its "
                f"columns, and the privacy noise is {variances[1] / sum(variances):.0%} of its variance.",
            ),
            *_doubts(agreement, estimand, rare / rows if rare > CLEAR * noise["counts"] else 0.0),
        ),
    )


def _noise(privacy: Privacy, part: str) -> float:
    return multiplier(privacy, ANSWER_SHARE) / math.sqrt(SHARES[part])


def _scored(agreement: Agreement, estimand: Estimand) -> tuple[Estimand, Measure]:
    """A survival time is worth its share of the risk or of the lost time. Events are spread evenly in an interval."""
    estimand, column = estimand.under(agreement.graph), agreement.schema[estimand.outcome.column]
    if isinstance(column, Numeric):
        return estimand, Measure(estimand.scale, unit=column.std, zero=column.mean)
    if not isinstance(column, Survival):
        return estimand, Measure(estimand.scale)
    intervals, (time,) = len(column.edges) - 1, estimand.times
    timeline = Timeline(column.edges, (0.5,) * intervals, len(column.causes), estimand.cause)
    own = timeline.incidence(torch.eye(intervals * timeline.causes).double())[0]
    worth = own @ (timeline.by(time, area=True) / time if estimand.scale == "rmst" else timeline.by(time))
    measure = Measure(unit=-time, zero=time) if estimand.scale == "rmst" else Measure(estimand.scale)
    return replace(estimand, outcome=Outcome(column.name, tuple(worth.tolist()))), measure


def _clip(sums: Sums, privacy: Privacy, estimand: Estimand, agreement: Agreement) -> float | None:
    """Beyond all the lengths that stand out from the noise, and beyond that of an event, however rare it is."""
    sites = float(sums["sites"])
    counts = sums["lengths"] * (sums["lengths"] > CLEAR * _noise(privacy, "lengths") * math.sqrt(sites))
    if not counts.any():
        return None
    typical = math.sqrt(counts @ EDGES.square() / math.sqrt(2) / counts.sum())
    affordable = NOISE_TO_ERROR * math.sqrt(counts.sum() / sites) / _noise(privacy, "totals")
    (treatment,) = estimand.treatments
    rarer = min(agreement.shares[treatment][int(each[treatment].value)] for each in estimand.worlds)
    event = 2 / rarer if estimand.outcomes[0].worth else 0.0
    return max(float(EDGES[counts > 0].max()), typical * max(4.0, affordable), event)


def _doubts(agreement: Agreement, estimand: Estimand, rare: float) -> Iterator[Finding]:
    if rare:
        yield (
            Finding(
                "overlap",
                f'Poor overlap: about {rare:.0%} of the rows have a chance under {RARELY:g} of one value of "'
                f"{estimand.treatments[0]}\". For them the answer is the model's extrapolation, which no interval "
                "covers.",
                estimand.treatments,
            )
        )
    column = agreement.schema[estimand.outcome.column]
    if isinstance(column, Survival) and not any(math.isclose(estimand.times[0], each) for each in column.edges):
        yield (
            Finding(
                "coarse_times",
                f'Under differential privacy "{column.name}" is known in steps of {column.edges[1]:g}, and this answer '
                "takes events to be spread evenly within a step. Its interval doesn't cover that.",
                [column.name],
            )
        )

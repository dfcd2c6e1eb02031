"""Answers that rest on the model alone: on its proxies, or where no g-formula reaches, on the DCM; and bounds."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fedcm_lightning.errors import QueryError
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.grid import cuts_of
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.estimators.estimate import Estimate, copies_of, lines_of, require_rows
from fedcm_lightning.estimators.plug_in_statistic import PlugIn
from fedcm_lightning.estimators.score_intervals import jumps_of, on_scale
from fedcm_lightning.estimators.statistics import (
    Resampled,
    ResampledLine,
)
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.graph import ADMG, Identification
from fedcm_lightning.models.hazards import within
from fedcm_lightning.tables.types.survival import Survival
from fedcm_lightning.training.copies import Copies

POOR_FIT = 0.15  # the paper's limit on the total variation distance at a bound


def of_causal_model(federation: Federation, estimand: Estimand, measure: Measure, by_site: bool) -> Estimate:
    found = []
    for time in measure.times or (0.0,):
        valued = _valued(federation, estimand, replace(measure, times=(time,)))
        found.append(_by_site(federation, PlugIn(estimand=valued), by_site))
    plain = replace(measure, timeline=None, scale="difference" if measure.scale == "rmst" else measure.scale)
    plain = replace(plain, worth=measure.span or ()) if measure.timeline else plain
    values = {site: torch.stack([each[site][0] for each in found]).permute(2, 1, 0) for site in found[0]}

    def of(means: Tensor) -> Estimate:
        """From `(copies, worlds, times)`."""
        flat = means if plain.pairs else means.flatten(1)[..., None]
        return replace(_resampled(federation, plain, flat), means=plain.means(means[0, :, :, None])[..., 0])

    return replace(of(values.pop(None)), sites={str(site): of(each) for site, each in values.items()})


def _resampled(federation: Federation, measure: Measure, means: Tensor) -> Estimate:
    """From each copy's `means`. No resampling draws an event that the rows lack, so events get score intervals."""
    copies = copies_of(federation)
    results = (measure.linear if copies.folds else measure)(means)
    variances, freedom = (
        copies.error(results.T).square(),
        torch.full_like(results[0], (copies.replicas or copies.folds) - 1),
    )
    found = Estimate(results[0], variances, freedom, measure.means(means[0]), copies.method)
    if not copies.folds or measure.span is None:
        return found
    arms = sum(map(sum, measure.timeline.followed)) if measure.scale == "hazard_ratio" and measure.timeline else 0
    widest = measure.unit if measure.is_count else measure.span[1] - measure.span[0]
    one = 2 / arms if arms else 2 * widest / federation.agreement.rows
    jumps = jumps_of(measure, torch.full_like(variances, one), torch.ones(()))
    return on_scale(measure, replace(found, leverage=variances, jumps=jumps))


def bounds(
    federation: Federation, graph: ADMG, estimand: Estimand, measure: Measure, verdict: Identification, query: str
) -> Effect:
    valued, copies = _valued(federation, estimand.under(graph), measure), copies_of(federation)
    if measure.is_ratio:
        raise QueryError(f"{verdict} Its difference can be bounded, but not its ratio. Leave scale out.")
    if not math.isfinite(valued.span):
        raise QueryError(
            f'{verdict} It can be bounded, but "{estimand.outcome.column}" is continuous, so state the lowest and the '
            "highest value that it could take: outcome_range=[low,high]."
        )
    found = _by_site(federation, PlugIn(estimand=valued, bounds=True), True)
    each = {site: _bounded(query, ends * measure.unit, distances, copies) for site, (ends, distances) in found.items()}
    overall, sites = each.pop(None), {str(site): effect for site, effect in each.items()}
    poor = [
        site for site, effect in (sites or {"the sites": overall}).items() if max(effect.bounds_fit or ()) > POOR_FIT
    ]
    worst = f"total variation distance up to {max(overall.bounds_fit or ()):.2f}"
    note = Finding(
        "bounds_misfit",
        f"The models at the bounds fit the data of {', '.join(poor)} poorly ({worst}): the graph may be wrong.",
        sites=sites.keys() & poor,
    )
    return replace(overall, sites=sites, warnings=(note,) if poor else ())


def _valued(federation: Federation, estimand: Estimand, measure: Measure) -> Estimand:
    """A survival time is worth what its interval and cause add to the measure, and last what no event does."""
    schema = federation.agreement.schema
    if not measure.timeline or not isinstance(column := schema[estimand.outcome.column], Survival):
        return estimand
    if column.earlier:
        raise QueryError("With dataset.measured_at, only an effect that a g-formula identifies can be estimated.")
    (index, shares), causes = within(cuts_of(schema, estimand)[column.name]), len(column.causes)
    outcomes = torch.eye(len(index) * causes + 1, dtype=torch.float64)[:, :-1]
    *each, none = replace(measure, timeline=replace(measure.timeline, open=())).means(outcomes)[:, 0]
    added = (torch.stack(each) - none).view(-1, causes) * shares[:, None]
    worth = none + torch.zeros(len(column.edges) - 1, causes).double().index_add(0, index, added)
    return replace(estimand, outcome=replace(estimand.outcome, worth=(*worth.flatten().tolist(), float(none))))


def _by_site(federation: Federation, statistic: PlugIn, lines: bool) -> dict[str | None, tuple[Tensor, Tensor]]:
    """The values and the distances, of all sites under None, and with `lines` of each that meets the condition."""
    sums, each = federation.total(statistic), dict[str | None, tuple[Tensor, Tensor]]()
    if lines:
        released = federation.by_site(statistic)
        parts = zip(released.sites, released["totals"], released["weights"], released["distances"], strict=True)
        each = {site: (totals / weights.clamp(min=1e-30), far) for site, totals, weights, far in parts if weights[0]}
    farthest = torch.stack([sums["distances"] / len(federation.sites), *(far for _, far in each.values())]).amax(0)
    return {None: (sums["totals"] / sums["weights"].clamp(min=1e-30), farthest), **each}


def _bounded(query: str, ends: Tensor, distances: Tensor, copies: Copies) -> Effect:
    """Each end is set by the tightest of several noisy constraints, so it leans inward by about its standard error."""
    low, high = sorted(ends[:, 0].tolist())
    if not math.isfinite(low + high):
        raise QueryError(f"{query} has no finite value under the model: the question lies too far outside the data.")
    below, above = copies.error(ends).nan_to_num().tolist()
    interval = (low - copies.quantile * below, high + copies.quantile * above) if len(copies) > 1 else None
    fit = float(distances[0]), float(distances[1])
    return Effect(query, None, interval, False, (low - below, high + above), fit, method=copies.method)


def of_proxies(federation: Federation, estimand: Estimand, measure: Measure, by_site: bool) -> Estimate:
    """The g-formula over the proxies as they stand."""
    sums = federation.total(Resampled(estimand=estimand))
    require_rows(sums["mass"][0])
    found = _resampled(federation, measure, sums["totals"] / sums["mass"].clamp(min=1e-30)[:, None, None])
    if not by_site:
        return found
    lines = lines_of(
        federation.by_site(ResampledLine(estimand=estimand, measure=replace(measure, halves=False))), found
    )
    # A site's line is the model's, which knows no more about its people than about everyone.
    floor = found.variances[: len(measure.pairs)] * bool(measure.span and copies_of(federation).folds)
    return replace(
        found, sites={site: replace(each, variances=each.variances.maximum(floor)) for site, each in lines.items()}
    )

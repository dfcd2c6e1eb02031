"""The same question with no adjustment and no model: each arm's mean, or Aalen and Johansen's risks, from its own rows.

A dose has no arms, and gets the least-squares line through all the rows. Missing cells leave their rows out.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedcm_lightning.errors import PolicyError
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.grid import cuts_of
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimators.estimate import Estimate
from fedcm_lightning.estimators.follow_up import follow_up
from fedcm_lightning.estimators.riesz import has_arms
from fedcm_lightning.estimators.score_intervals import jumps_of, on_scale
from fedcm_lightning.estimators.selection import meeting
from fedcm_lightning.estimators.statistics import OfEstimand, by_unit, jacobian, powers
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Sum
from fedcm_lightning.models.hazards import incidence
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.tables.visits import periods

Table = list[list[list[list[float]]]]  # (arms, intervals, terms, causes)


def is_dose(estimand: Estimand, variables: Variables) -> bool:
    return not all(variables[name].levels and has_arms(variables[name]) for name in estimand.treatments)


def applies(estimand: Estimand, variables: Variables) -> bool:
    """Nobody is known to have followed a rule, and a line gives neither several doses' effect nor a dose's ratio."""
    curved = is_dose(estimand, variables) and (estimand.treatments[1:] or estimand.scale.endswith("ratio"))
    return not (estimand.consulted or estimand.periods or curved or estimand.worlds[0] == estimand.worlds[1])


class CrudeSums(OfEstimand):
    """For each arm and interval, the sums of a regression of the outcome on a constant, and on any dose."""

    name = "crude_sums"

    def __call__(self, sites: Sites) -> Computed:
        terms, weights, exposure, outcomes = self.rows(sites)
        columns = torch.cat([exposure.unsqueeze(2) * terms.unsqueeze(1), outcomes], 2)
        sums = torch.einsum("sajr,sbr,sjcr->sajbc", weights.double(), terms.double(), columns.double())
        return {"sums": Sum(sums, sites.people(weights * exposure.unsqueeze(1)))}

    def rows(self, sites: Sites) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The terms; each row's weight in each arm and interval; its exposure in each; and its outcomes there."""
        estimand, trained, variables = self.estimand, sites.trained, sites.trained.dcm.variables
        if len(estimand.worlds) != 2 or not applies(estimand, variables):
            raise PolicyError("a crude answer compares two fixed settings")
        seen, given = replace(trained.rows, values=trained.seen), estimand.given_in_both_arms
        known = [~seen[each.column].isnan() for each in given]
        weights = torch.stack([meeting(trained.rows, variables, given), *known]).prod(0) * trained.design[:, 1:].float()
        name, worth = estimand.outcome.column, estimand.outcome.worth
        if cuts := cuts_of(sites.agreement.schema, estimand):
            outcomes, exposure, _ = follow_up(sites, name, estimand.times)
        else:
            exposure, values = (~seen[name].isnan()).float(), seen[name].nan_to_num()
            outcomes = ((torch.tensor(worth)[values.long()] if worth else values) * exposure).unsqueeze(2)
        if is_dose(estimand, variables):
            dose = seen[estimand.treatments[0]]
            terms = torch.cat([torch.ones_like(dose), dose.nan_to_num()], 1)
            return terms, (weights * ~dose.isnan() * (exposure > 0)).unsqueeze(1), exposure, outcomes
        # A person is in a plan's arm for as long as the visits so far agree with it.
        visits = {column: at for at, each in enumerate(periods(sites.agreement.schema, name)) for column in each.visit}
        period = torch.tensor([at for at, each in enumerate(cuts.values()) for _ in each] or [0])[:, None]
        arms = [
            torch.stack([(seen[key] == value) | (period < visits.get(key, 0)) for key, value in each.items()]).all(0)
            for each in estimand.settings
        ]
        return torch.ones_like(weights), torch.stack(arms, 1) * weights.unsqueeze(1), exposure, outcomes


class CrudeInfluences(CrudeSums):
    """The units' influences on each world's level: their squares, and their products where a unit is in both."""

    name = "crude_influences"

    fitted: Table
    slopes: tuple[Table, Table]  # of each world's level in the regressions' sums

    def __call__(self, sites: Sites) -> Computed:
        terms, weights, exposure, outcomes = self.rows(sites)
        fitted = torch.einsum("ajbc,sbr->sajcr", torch.tensor(self.fitted), terms)
        errors = outcomes.unsqueeze(1) - exposure[:, None, :, None] * fitted
        worth = torch.einsum("wajbc,sbr,sajr->swajcr", torch.tensor(self.slopes), terms, weights)
        units = by_unit(sites, (worth * errors.unsqueeze(1)).sum((2, 3, 4)).double())[0]
        present = ((weights * exposure.unsqueeze(1)).sum(2) > 0).expand(-1, 2, -1)
        own = worth.sum(2).double()
        sizes = own.gather(3, own.abs().argmax(3, keepdim=True))[:, :, :, 0]
        people = sites.trained.sizes
        sums = [powers(sites, units, 2), ((by_unit(sites, present.double())[0] > 0) * people).sum(-1)]
        sums += [
            (each * exposure.unsqueeze(1)).sum((2, 3)) for each in (sizes.square() / people.unsqueeze(1), sizes.abs())
        ]
        both = [(units.prod(1) / people[:, 0]).sum(-1), (sizes.prod(1) * exposure / people).sum((1, 2))]
        return {
            "worlds": Sum(torch.stack(sums, -1), arms := sites.people(present)),
            "both": Sum(torch.stack(both, -1), sites.people(present.any(1)), arms),
        }


def crude(federation: Federation, estimand: Estimand, measure: Measure) -> Estimate | None:
    """Of the first world and the last. None where the question has no such answer, or an arm has too few people."""
    estimand, measure = plain(estimand), replace(measure, pairs=((0, 1),), halves=False, per_dose=None)
    if not applies(estimand, federation.variables):
        return None
    sums = federation.total(CrudeSums(estimand=estimand))["sums"]
    gram, scores = sums.tensor_split([sums.shape[2]], -1)
    if not gram[..., 0, 0].sum(1).all():
        return None
    doses = torch.tensor([[1.0, *each.values()] for each in estimand.settings], dtype=torch.float64)
    inverse = torch.linalg.pinv(gram, hermitian=True)

    def means(fitted: Tensor) -> Tensor:
        found = (
            torch.einsum("wb,...jbc->...wjc", doses, fitted[..., 0, :, :, :]) if len(gram) == 1 else fitted[..., 0, :]
        )
        return incidence(found.unsqueeze(-1)).flatten(-3) if measure.timeline else found[..., 0, :]

    def levels(fitted: Tensor) -> Tensor:
        return measure.levels(means(fitted))[0][..., 0]

    fitted = inverse @ scores
    slopes = (inverse @ jacobian(levels, fitted[None])[0]).tolist()
    spread = federation.total(CrudeInfluences(estimand=estimand, fitted=fitted.tolist(), slopes=slopes))
    (squares, units, leverage, reach), (across, alike) = spread["worlds"].T, spread["both"]
    if not (units > 1).all():
        return None
    jumps, own = jumps_of(measure, leverage, reach) * (measure.span is not None), levels(fitted)
    freedom = (squares.sum().square() / (squares.square() / (units - 1)).sum()).nan_to_num(1e9)  # Welch's
    freedom = freedom.minimum(units.sum() / (3 - len(gram)) - 2).clamp(min=1)
    squares, across = squares * units / (units - 1), across * (units / (units - 1)).prod().sqrt()
    if measure.span is None:
        slope = 1 / own if measure.is_ratio else torch.ones(2)
        variance = (slope.square() * squares).sum() - 2 * slope.prod() * across
        found = Estimate(measure(means(fitted)), variance[None], freedom[None], own[:, None], "crude")
        return replace(found, leverage=(leverage.sum() - 2 * alike)[None])
    variances, leverage, jumps = (
        torch.cat([(each.sum() - 2 * both).clamp(min=0)[None], each])
        for each, both in ((squares, across), (leverage, alike), (jumps, 0))
    )
    found = Estimate(measure.linear(means(fitted)), variances, freedom.expand(3), measure.means(means(fitted)), "crude")
    return on_scale(measure, replace(found, leverage=leverage, jumps=jumps))


def plain(estimand: Estimand) -> Estimand:
    """As the sites' own rows can answer it."""
    worlds = estimand.worlds[0], estimand.worlds[-1]
    return replace(estimand, worlds=worlds, population=None, instrument=None, mediators=(), marked=(), graph="")


def withheld(federation: Federation, estimand: Estimand, measure: Measure) -> Estimate | None:
    """Where too few have the event for the study to see it: no effect, with all that any such count would allow."""
    estimand, most = plain(estimand), federation.settings.privacy.smallest_count - 1
    if not applies(estimand, federation.variables) or is_dose(estimand, federation.variables):
        return None
    sizes = federation.total(CrudeSums(estimand=estimand))["sums"][:, :, 0, 0]
    # An event counts for most where fewest are at risk.
    if not (sizes := sizes.where(sizes > 0, torch.inf).amin(1)).isfinite().all():
        return None
    length = estimand.times[0] if measure.scale == "rmst" else 1.0
    risk = Measure("ratio" if measure.scale == "hazard_ratio" else measure.scale, worth=(0.0, length))
    usual = measure.scale == "rmst" or any(estimand.outcome.worth)  # whether nearly everyone has the higher worth
    shares = (torch.tensor([[0, 0], [most, 0], [0, most]]) / sizes).clamp(max=0.5)
    variances, jumps = length**2 * shares * (1 - shares) / sizes, (length / sizes).expand(3, 2)
    means = length * (1 - shares if usual else shares)[..., None]
    variances, jumps = (torch.cat([each.sum(1, keepdim=True), each], 1) for each in (variances, jumps))
    each = Estimate(
        risk.linear(means), variances, torch.full_like(jumps, 1e9), means, "crude", leverage=jumps, jumps=jumps
    )
    low, high = (each := on_scale(risk, each)).limits()
    low, high, found = low.min(), high.max(), Estimate(0 * low[0], low[0], each.freedom[0], each.means[0], "withheld")
    return replace(
        found, variances=((high - low) / 2 / found.quantile()).square(), tilt=float((high + low) / (high - low))
    )

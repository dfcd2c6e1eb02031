"""Each site's answer: between its own evidence, and what the model makes of all the sites' rows for its people."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.special import ndtr

from fedcm_lightning.estimands import pooling
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimands.results import Z
from fedcm_lightning.estimators.estimate import Estimate
from fedcm_lightning.estimators.follow_up import FollowUp
from fedcm_lightning.estimators.score_intervals import freedom_of, jumps_of, on_scale
from fedcm_lightning.estimators.statistics import Regressions, by_unit, jacobian, powers
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import BySite, Computed, Sum

POINTS = 48  # of the grid of the spread between the sites
APART = 0.1  # the chance that the other sites' spread says nothing of one site
SCALE, WIDEST = 2.0, 4.0  # typical standard errors: that spread's prior, and its limit unless the sites show more


class SiteAnswer(Regressions):
    """The proxies' answer for the site's people; and what its own residuals alone make of it, with an interval."""

    name, leaves_as = "site_answer", "line"

    measure: Measure

    def __call__(self, sites: Sites) -> Computed:
        correction, measure, people = self.correction(sites), self.measure, self.people(sites)
        alone, nothing = correction.alone, [None] * len(correction.alone)
        (plain, mass), (totals, _) = correction.totals([], []), correction.totals(alone, nothing)
        size, followed = mass.clamp(min=1e-30)[:, None], None
        if measure.scale == "hazard_ratio" and not self.estimand.periods:
            counting = FollowUp.of(self.estimand)
            seen = {name: each.value for name, each in counting(sites).items()}
            followed = counting.risk_sets(seen, sites.trained.dcm.variables)
            followed = (
                followed
                * torch.cat([(each > 0).sum(-1) > 1 for each in correction.cells], 1)[:, None, -followed.shape[-1] :]
            )
        plain, means, linear = (
            plain / size[..., None],
            totals / size[..., None],
            partial(measure.linear, followed=followed),
        )
        slopes = correction.slopes(alone, nothing, means, jacobian(linear, means))
        scores = correction.influences(alone, slopes, nothing)
        units, sizes = by_unit(sites, scores.by_row)
        # A small site's own squares are a noisy guide, so the largest of three is taken.
        squares = torch.stack([powers(sites, units, 2), powers(sites, scores.by_row, 2), scores.expected]).amax(0)
        freedom = freedom_of(squares, torch.zeros_like(squares), sizes.sum(-1, keepdim=True))
        own = Estimate(linear(means), (squares + scores.prior) / size**2, freedom, measure.means(means), "")
        jumps = jumps_of(measure, scores.leverage, scores.reach) / size
        own = on_scale(measure, replace(own, leverage=scores.leverage, jumps=jumps))
        count = own.results.shape[1]
        line = torch.stack([own.results, *own.limits()], -1)
        tells = (scores.prior < squares + scores.leverage / size)[:, :count] & (line.abs() < 1e15).all(-1)
        tells &= scores.reach[:, :count] > 0
        spread = correction.by_site(
            correction.people,
            [
                (each.square() / block.sizes.unsqueeze(2)).sum((1, 3))
                for block, each in zip(correction.people, slopes.spreads, strict=True)
            ],
        )
        spread = spread[:, :count] * (self.estimand.population is None and not measure.is_ratio) / size**2
        model = {"mass": mass, "levels": measure.levels(plain)[0][..., 0], "means": measure.means(plain)}
        evidence = {
            "evidence": line.where(tells[..., None], 0.0),
            "middle": own.means.mean((1, 2)),
            "spread": spread,
        }
        return {
            name: Sum(each.nan_to_num(0.0, 0.0, 0.0), people, self.arms(sites, local=name in model))
            for name, each in (model | evidence).items()
        }


def with_sites(found: Estimate, measure: Measure, lines: BySite, comparable: bool) -> Estimate:
    """Where the sites aren't `comparable`, since each fixes the treatment, their answers are the model's."""
    if not (present := lines["mass"] > 0).any():
        return found
    names = [site for site, each in zip(lines.sites, present, strict=True) if each]
    mass, levels, means, evidence, middle, spread = (
        lines[key][present] for key in ("mass", "levels", "means", "evidence", "middle", "spread")
    )
    plain, pooled = (measure.compared(measure.link(each)) for each in (levels, mass @ levels / mass.sum()))
    apart, (own, low, high) = (plain - pooled).nan_to_num(0.0, 0.0, 0.0), evidence.unbind(-1)
    told = (high > low) & comparable
    variances = torch.where(told, (torch.maximum(high - own, own - low) / Z).square(), torch.inf)
    common = (found.margin() * (1 + torch.as_tensor(found.tilt).abs()) / Z).square()
    # How far the model sets a site apart is itself an estimate, though no worse a one than the site's own evidence.
    errors = common + spread + apart.square().minimum((variances - common - spread).clamp(min=0))
    modelled, gaps = found.results + apart, (own - found.results) * told
    results, margins = modelled.clone(), Z * errors.sqrt()
    for at in range(len(found.results) * comparable):
        weights, spreads = _spreads(gaps[:, at], (gaps - apart * told)[:, at], variances[:, at], float(common[at]))
        trust = spreads / (spreads + variances[:, at, None])
        centres = modelled[:, at, None] + trust * ((own - modelled) * told)[:, at, None]
        results[:, at] = (weights * centres).sum(1)
        doubts = (1 - trust) * (spreads + errors[:, at, None])
        margins[:, at] = _half_width(weights, centres - results[:, at, None], doubts.sqrt())
    means = torch.where(told[:, :1, None], means + (middle - means.mean((1, 2)))[:, None, None], means)
    exact = torch.full_like(found.results, 1e9)

    def line(index: int, centre: Tensor, margin: Tensor, tilt: Tensor | float = 0.0) -> Estimate:
        variance = (margin[index] / Z).square()
        return Estimate(centre[index], variance, exact, means[index], found.method, float(mass[index]), tilt=tilt)

    sites = {site: line(index, results, margins) for index, site in enumerate(names)}
    tilts = (high + low - 2 * own) / (high - low)
    alone = {site: line(at, own, (high - low) / 2, tilts[at]) for at, site in enumerate(names) if told[at].all()}
    differing = _heterogeneity(own[told[:, 0], 0], ((high - low) / (2 * Z))[told[:, 0], 0].square())
    return replace(found, sites=sites, evidence=alone, heterogeneity=differing)


def _spreads(gaps: Tensor, unexplained: Tensor, variances: Tensor, common: float) -> tuple[Tensor, Tensor]:
    """Each site's posterior, `(sites, points)`, over a grid of the variance between the sites.

    Few sites can't show that it is zero, so it has a half-Cauchy prior (Gelman, 2006). It is judged by the sites'
    `gaps` to the overall answer, or by what the model leaves of them if that is more: the model has seen those gaps
    too.
    """
    told = variances.isfinite()
    gaps = max(gaps, unexplained, key=lambda each: float((each.square() / variances).sum()))
    scale = SCALE * math.sqrt(variances[told].quantile(0.5) if told.any() else common * len(gaps))
    widest = math.atan(max(WIDEST / SCALE, 2 * float(gaps.abs().max()) / scale))
    spreads = (scale * ((torch.arange(POINTS).double() + 0.5) / POINTS * widest).tan()).square()
    shares = (common / variances).clamp(max=0.95)[:, None]  # of each site in the overall answer
    own = spreads + variances.nan_to_num(posinf=1.0)[:, None]
    expected = ((1 - 2 * shares) * own + common + spreads * shares.square().sum()).maximum(own / 20)
    fits = -(expected.log() + gaps[:, None].square() / expected) / 2 * told[:, None] * (1 - shares)
    prior = (1 - APART) * (fits.sum(0) - fits).softmax(1) + APART / POINTS
    return (prior.log() + fits).softmax(1), spreads


def _half_width(weights: Tensor, centres: Tensor, errors: Tensor) -> Tensor:
    """Of the interval around zero that holds 95% of each mixture of normals."""
    low, high = torch.zeros(len(weights), 1).double(), (centres.abs() + 2 * errors).amax(1, keepdim=True)
    for _ in range(40):
        middle = (low + high) / 2
        enough = (weights * (ndtr((middle - centres) / errors) - ndtr((-middle - centres) / errors))).sum(
            1, True
        ) >= 0.95
        low, high = low.where(enough, middle), middle.where(enough, high)
    return high[:, 0]


def _heterogeneity(results: Tensor, variances: Tensor) -> tuple[float, float] | None:
    """The standard deviation between the sites (DerSimonian and Laird, 1986), and the p-value of Cochran's Q."""
    if len(results) < 2:
        return None
    found = pooling.pooled(results.numpy(), variances.sqrt().numpy())
    return math.sqrt(found.between), found.p_value

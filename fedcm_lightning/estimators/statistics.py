"""The statistics behind an answer by the g-formula. Each takes what the coordinator made of the one before it."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import Formula
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimators.batches import other_rows, own_rows
from fedcm_lightning.estimators.correction import Coefficients, Correction, Scores, Slopes
from fedcm_lightning.estimators.plans import worlds_of
from fedcm_lightning.estimators.selection import meeting
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Statistic, Subject, Sum

MOST_PROJECTIONS, PEOPLE_PER_PROJECTION = 256, 3

Listed = list[list[list[list[float]]] | None]  # `Coefficients`, as they travel


class OfEstimand(Statistic):
    consent, on_device = "answers", True

    estimand: Estimand

    def subject(self) -> Subject:
        return self.estimand.subject

    def people(self, sites: Sites) -> Tensor:
        """Those whom the answer is for. An answer for another population rests on all."""
        trained = sites.trained
        if self.estimand.population is not None:
            return sites.people()
        return sites.people(meeting(trained.rows, trained.dcm.variables, self.estimand.given)[:, 0])


class Resampled(OfEstimand):
    """The proxies' own totals, for each copy."""

    name = "resampled"

    def __call__(self, sites: Sites) -> Computed:
        totals, mass = sites.cached("resampled", self.estimand, lambda: self._sums(sites))
        return {"totals": Sum(totals, people := self.people(sites)), "mass": Sum(mass, people)}

    def _sums(self, sites: Sites) -> list[Tensor]:
        trained, table = sites.trained, self.estimand.population
        variables = trained.dcm.variables
        worlds = worlds_of(self.estimand, Formula.of(self.estimand, variables), trained)
        sums: list[Tensor] = []
        for block in (
            other_rows(trained, table, worlds.width, False)
            if table
            else own_rows(trained, worlds.width, False, only=worlds.starts)
        ):
            mass = worlds.mass(block)
            found = ((worlds(block) * mass[:, :, None, None]).sum(-1), mass.sum(-1))
            sums = sums or [torch.zeros(len(trained.sites), *each.shape[1:], dtype=torch.float64) for each in found]
            for total, each in zip(sums, found, strict=True):
                total.index_add_(0, block.sites, each.double())
        return sums


class ResampledLine(Resampled):
    """The proxies' answer for the site's own people."""

    name, leaves_as = "resampled_line", "line"

    measure: Measure

    def __call__(self, sites: Sites) -> Computed:
        sums = super().__call__(sites)
        totals, mass = (cast(Sum, sums[name]) for name in ("totals", "mass"))
        means = totals.value / mass.value.clamp(min=1e-30)[..., None, None]
        results = self.measure(means)
        variances = sites.trained.copies.error(results.mT).square()
        return line(results[:, 0], variances, self.measure.means(means[:, 0]), mass.value[:, 0], totals.people)


def line(
    results: Tensor, variances: Tensor, means: Tensor, mass: Tensor, people: Tensor, parts: Tensor | None = None
) -> dict[str, Sum]:
    """A site's few numbers of one answer. NaN can't travel, so each says whether it is finite."""
    found = {"results": results, "variances": variances, "means": means, "mass": mass}
    sent = {name: torch.stack([each.nan_to_num(0.0, 0.0, 0.0), each.isfinite()], -1) for name, each in found.items()}
    return {name: Sum(each.clamp(-1e15, 1e15), people, parts) for name, each in sent.items()}


def _whole_correction(sites: Sites, *arguments: Any) -> Correction:
    return sites.cached("whole correction", arguments, lambda: Correction(sites, *arguments))


class SmallCells(OfEstimand):
    """For each step of the correction, the people in the cells that are small at their site."""

    name = "small_cells"

    draw: int | None = None

    def __call__(self, sites: Sites) -> Computed:
        cells = _whole_correction(sites, self.estimand, self.draw).cells
        small = (each * (each < sites.gate.smallest_count) for each in cells)
        return {str(index): Sum(each, each) for index, each in enumerate(small)}


class Regressions(SmallCells):
    """What each site's residuals say about the common coefficients of each step's correction."""

    name = "regressions"

    pooled: list[list[list[bool]]] | None = None  # where the total of `SmallCells` could be read

    def __call__(self, sites: Sites) -> Computed:
        sums, correction = dict[str, Sum](), self.correction(sites)
        for index, (each, cells) in enumerate(zip(correction.regressions, correction.cells, strict=True)):
            if not each.is_local:
                found = {"gram": each.reduced(each.gram) + each.ridge.diag_embed(), "scores": each.reduced(each.scores)}
                sums |= {f"{index}/{key}": Sum(value, cells.amax(-1), cells) for key, value in found.items()}
        return sums

    def correction(self, sites: Sites) -> Correction:
        def compute() -> Correction:
            whole = _whole_correction(sites, self.estimand, self.draw)
            return whole.without_small_cells(
                [*map(torch.tensor, self.pooled)] if self.pooled else [False] * len(whole.terms)
            )

        return sites.cached("correction", (self.estimand, self.draw, self.pooled), compute)

    def arms(self, sites: Sites, local: bool = False) -> Tensor:
        """The people in each cell, at its fullest, `(sites, cells)`; or only of the regressions that are `local`."""
        correction = self.correction(sites)
        pairs = zip(correction.regressions, correction.cells, strict=True)
        return torch.cat([cells.amax(1) * (each.is_local or not local) for each, cells in pairs], 1)


class CorrectedTotals(Regressions):
    name = "corrected_totals"

    fitted: Listed

    def __call__(self, sites: Sites) -> Computed:
        behind = self.people(sites), self.arms(sites, local=True)
        return {name: Sum(each, *behind) for name, each in zip(("totals", "mass"), self.totals(sites), strict=True)}

    def totals(self, sites: Sites) -> tuple[Tensor, Tensor]:
        correction = self.correction(sites)
        arguments = (correction, self.fitted)
        return sites.cached(
            "totals", arguments, lambda: correction.totals(correction.regressions, as_tensors(self.fitted))
        )


class ResultSlopes(CorrectedTotals):
    """How the totals of the reported results move with the common coefficients."""

    name = "result_slopes"

    measure: Measure
    means: list[list[float]]

    def __call__(self, sites: Sites) -> Computed:
        correction, slopes, people, sums = self.correction(sites), self.slopes(sites), self.behind(sites), {}
        for index, (each, own, cells) in enumerate(
            zip(correction.regressions, slopes.steps, correction.cells, strict=True)
        ):
            if not each.is_local:
                sums[f"{index}/slopes"] = Sum(each.reduced(own), people[:, None].expand(cells.shape[:2]), cells)
        return sums | {"corrections": Sum(slopes.corrections, people, self.arms(sites, local=True))}

    def slopes(self, sites: Sites) -> Slopes:
        correction = self.correction(sites)

        def compute() -> Slopes:
            means = torch.tensor(self.means, dtype=torch.float64)[None]
            everywhere = (
                each.expand(len(sites.names), *each.shape[1:]) for each in (means, jacobian(self.measure, means))
            )
            return correction.slopes(correction.regressions, as_tensors(self.fitted), *everywhere)

        return sites.cached("slopes", (correction, self.fitted, self.measure, self.means), compute)

    def behind(self, sites: Sites) -> Tensor:
        """The people whom the answer is for. Where there are none, the site still has residuals to add."""
        return (people := self.people(sites)).where(people > 0, sites.people())


class Influences(ResultSlopes):
    """The squared influences of the units on the totals."""

    name = "influences"

    weights: Listed  # the common coefficients of the influence
    by_site: bool = False  # whether each site is one unit

    def __call__(self, sites: Sites) -> Computed:
        scores = self.influences(sites)
        units, sizes = by_unit(sites, scores.by_row, self.by_site)
        sums = {
            "units": sizes.sum(-1),
            "squares": powers(sites, units, 2, self.by_site),
            "fourths": powers(sites, units, 4, self.by_site),
            "prior": scores.prior,
            "leverage": scores.leverage,
            "reach": scores.reach,
        }
        return {name: Sum(each, self.behind(sites), self.arms(sites)) for name, each in sums.items()}

    def influences(self, sites: Sites) -> Scores:
        correction, weights = self.correction(sites), as_tensors(self.weights)
        return correction.influences(correction.regressions, self.slopes(sites), weights)


class Projections(Influences):
    """The influences with a random sign for each cluster, the same at every site, summed; and those sums' squares.

    The square of their total, less that of each site's own, is on average what clusters that span sites add to the
    variance (Alon, Matias and Szegedy, 1999). Unlike a cluster's own sum, each rests on everyone.
    """

    name = "projections"

    count: Annotated[int, Field(gt=0, le=MOST_PROJECTIONS)]

    def __call__(self, sites: Sites) -> Computed:
        influences, units = self.influences(sites).by_row, sites.trained.design[:, 0].long()
        # Multiply-shift hashing of the clusters' numbers, which the sites' common secret made.
        factors = (np.random.default_rng(0).integers(2**63, size=self.count, dtype=np.uint64) * 2 + 1).view(np.int64)
        signs = (2.0 * (units * each < 0) - 1 for each in factors.tolist())
        sums = torch.stack([(influences * each[:, None]).sum(-1) for each in signs], -1)
        equations = max(0, PEOPLE_PER_PROJECTION * self.count - sites.gate.smallest_count)
        found = {"sums": sums, "squares": sums.square().sum(-1)}
        return {
            name: Sum(each, self.behind(sites), self.arms(sites), equations=equations) for name, each in found.items()
        }


def by_unit(sites: Sites, by_row: Tensor, whole_site: bool = False) -> tuple[Tensor, Tensor]:
    """`(sites, any, rows)` summed within each cluster of a site, and the independent units that each is."""
    units, sampling = sites.trained.design.unbind(1)
    present = (sampling > 0).double()
    if not whole_site and not sites.trained.settings.dataset.cluster:
        return by_row, present * sites.trained.sizes[:, 0]
    numbers = torch.stack([each.unique(return_inverse=True)[1] * (not whole_site) for each in units])
    sums = torch.zeros_like(by_row).scatter_add_(2, numbers[:, None].expand_as(by_row), by_row)
    return sums, torch.zeros_like(present).scatter_add_(1, numbers, present).clamp(max=1)


def powers(sites: Sites, units: Tensor, power: int, whole_site: bool = False) -> Tensor:
    """The sum of that power over the units, where a row of counts is so many of them, each with its share."""
    return (units.pow(power) / sites.trained.sizes ** ((power - 1) * (not whole_site))).sum(-1)


@torch.enable_grad()
def jacobian(measure: Callable[[Tensor], Tensor], means: Tensor) -> Tensor:
    """Of each site's results in its `means`, `(sites, results, worlds, values)`."""
    results = measure(means := means.clone().requires_grad_())
    slopes = [torch.autograd.grad(each.sum(), means, retain_graph=True)[0] for each in results.unbind(1)]
    return torch.stack(slopes, 1).nan_to_num(0.0, 0.0, 0.0)


def as_tensors(listed: Sequence[list | None]) -> Coefficients:
    return [None if each is None else torch.tensor(each, dtype=torch.float64) for each in listed]

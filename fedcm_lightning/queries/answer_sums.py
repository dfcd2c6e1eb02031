"""The statistics behind an answer by the g-formula. Each takes what the coordinator made of the one before it."""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor

from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.statistic import Computed, Statistic, Sum
from fedcm_lightning.queries.blocks import other_rows, own_rows
from fedcm_lightning.queries.correction import Coefficients, Correction, Slopes
from fedcm_lightning.queries.formula import Formula
from fedcm_lightning.queries.interactions import Pairs, cell_counts, product_sums, screened
from fedcm_lightning.queries.measures import Measure
from fedcm_lightning.queries.remainder import remainder_sums
from fedcm_lightning.queries.target import Target
from fedcm_lightning.queries.worlds import Worlds

BUCKETS = 1024  # of clusters, whose sums meet across sites

Listed = list[list[list[list[float]]] | None]  # `Coefficients`, as they travel


class Resampled(Statistic):
    """The proxies' own totals, for each copy."""

    name, consent = "resampled", "answers"

    target: Target

    def __call__(self, sites: Sites) -> Computed:
        trained, table = sites.trained, self.target.population
        variables = trained.dcm.variables
        worlds = Worlds(self.target, Formula.of(self.target, variables), variables, trained.agreement.rows)
        sums: list[Tensor] = []
        for block in (
            other_rows(trained, table, worlds.width, False) if table else own_rows(trained, worlds.width, False)
        ):
            mass = worlds.mass(block)
            found = ((worlds(block) * mass[:, :, None, None]).sum(-1), mass.sum(-1), (mass[:, 0] > 0).sum(-1))
            sums = sums or [torch.zeros(len(trained.sites), *each.shape[1:], dtype=torch.float64) for each in found]
            for total, each in zip(sums, found, strict=True):
                total.index_add_(0, block.sites, each.double())
        rows = trained.rows.counts if table else sums[2]
        return {"totals": Sum(sums[0], rows), "mass": Sum(sums[1], rows), "rows": Sum(rows, rows)}


class Regressions(Statistic):
    """What each site's residuals say about the common coefficients of each step's correction."""

    name, consent = "regressions", "answers"

    target: Target
    draw: int | None = None
    pairs: Pairs = Field(default_factory=dict)

    def __call__(self, sites: Sites) -> Computed:
        sums: dict[str, Sum] = {}
        for index, each in enumerate(self.correction(sites).regressions):
            if not each.is_local:
                sums[f"{index}/gram"] = Sum(each.reduced(each.gram) + each.ridge.diag_embed(), each.rows)
                sums[f"{index}/scores"] = Sum(each.reduced(each.scores), each.rows)
        return sums

    def correction(self, sites: Sites) -> Correction:
        arguments = (self.target, self.draw, self.pairs, sites.smallest_count)
        return sites.cached("correction", arguments, lambda: Correction(sites.trained, *arguments))


class Interactions(Regressions):
    """How each step's residuals go with the products of two covariates."""

    name = "interactions"

    def __call__(self, sites: Sites) -> Computed:
        correction, sums = self.correction(sites), {}
        for (column, terms), residuals in zip(correction.terms.items(), correction.residuals, strict=True):
            if not (names := screened(terms.variables, terms.covariates)):
                continue
            parts = [
                (
                    product_sums(
                        block.features, names, terms.variable, each.errors[:, :, 0] * block.weights[:, :, None]
                    ),
                    cell_counts(block.features, names, each.exposure[:, :, 0]),
                    each.exposure.sum((1, 2, 3)),
                )
                for block, each in zip(correction.blocks, residuals, strict=True)
            ]
            found, cells, rows = (correction.by_site(correction.blocks, each) for each in zip(*parts, strict=True))
            # More sums than the rows have cells could be solved for those cells.
            spare = rows - found.flatten(1).count_nonzero(1) / len(names) * (sites.smallest_count > 1)
            sums[column] = Sum(found, cells.where(cells > 0, rows[:, None, None]).amin(2).minimum(spare[:, None]))
        return sums


class CorrectedTotals(Regressions):
    name = "corrected_totals"

    fitted: Listed

    def __call__(self, sites: Sites) -> Computed:
        correction = self.correction(sites)
        totals, mass, rows = correction.totals(correction.regressions, as_tensors(self.fitted))
        return {"totals": Sum(totals, rows), "mass": Sum(mass, rows), "rows": Sum(rows, rows)}


class ResultSlopes(CorrectedTotals):
    """How the totals of the reported results move with the common coefficients."""

    name = "result_slopes"

    measure: Measure
    means: list[list[float]]

    def __call__(self, sites: Sites) -> Computed:
        slopes, rows = self.slopes(sites), self.rows(sites)
        pairs = enumerate(zip(self.correction(sites).regressions, slopes.steps, strict=True))
        sums = {f"{index}/slopes": Sum(each.reduced(own), rows) for index, (each, own) in pairs if not each.is_local}
        for index in range(len(slopes.steps)):
            moved, totals = remainder_sums(self.correction(sites), slopes, index)
            sums |= {f"{index}/moved": Sum(moved, rows), f"{index}/fit": Sum(totals, rows)}
        return sums | {"corrections": Sum(slopes.corrections, rows)}

    def slopes(self, sites: Sites) -> Slopes:
        def compute() -> Slopes:
            correction, means = self.correction(sites), torch.tensor(self.means, dtype=torch.float64)[None]
            everywhere = (
                each.expand(len(sites.names), *each.shape[1:]) for each in (means, jacobian(self.measure, means))
            )
            return correction.slopes(correction.regressions, as_tensors(self.fitted), *everywhere)

        return sites.cached(
            "slopes", (self.target, self.draw, self.pairs, self.fitted, self.measure, self.means), compute
        )

    def rows(self, sites: Sites) -> Tensor:
        """Those that the answer is for. Where there are none, the site still has residuals to add."""
        correction = self.correction(sites)
        rows = correction.by_row([(correction.worlds.mass(each) > 0).unsqueeze(2) for each in correction.blocks]).sum(
            (1, 2)
        )
        return rows.where((rows > 0) & (self.target.population is None), sites.trained.rows.counts)


class Influences(ResultSlopes):
    """The squared influences of the units on the totals. Clusters that are large enough to send meet across sites."""

    name = "influences"

    weights: Listed  # the common coefficients of the influence
    by_site: bool = False  # whether each site is one unit

    def __call__(self, sites: Sites) -> Computed:
        correction, slopes, trained = self.correction(sites), self.slopes(sites), sites.trained
        influences, expected, prior = correction.influences(correction.regressions, slopes, as_tensors(self.weights))
        own, _, own_prior = correction.influences(correction.regressions, slopes, [None] * len(self.weights))
        units, sizes = by_unit(sites, influences, self.by_site)
        sums = {"units": (sizes > 0).sum(-1)}
        if trained.settings.dataset.cluster and not self.by_site:
            buckets = (trained.design[:, 0].long() % BUCKETS)[:, None]
            present = (trained.design[:, 1:] > 0).double()
            filled = present.new_zeros(len(buckets), 1, BUCKETS).scatter_add_(2, buckets, present)
            sent = filled.gather(2, buckets) >= sites.smallest_count
            summed = influences.new_zeros(*influences.shape[:2], BUCKETS)
            sums["buckets"] = summed.scatter_add_(2, buckets.expand_as(influences), influences * sent)
            units, _ = by_unit(sites, influences * ~sent)
        sums |= {
            "squares": units.square().sum(-1),
            "fourths": units.pow(4).sum(-1),
            "expected": expected,
            "prior": prior,
            "own": by_unit(sites, own)[0].square().sum(-1) + own_prior,
        }
        rows = self.rows(sites)
        return {name: Sum(each, rows) for name, each in sums.items()}


class OwnEvidence(Regressions):
    """Each site's results when its own residuals alone correct the proxies, with their variances."""

    name = "own_evidence"

    measure: Measure

    def __call__(self, sites: Sites) -> Computed:
        correction = self.correction(sites)
        alone, nothing = correction.alone, [None] * len(correction.alone)
        totals, mass, rows = correction.totals(alone, nothing)
        means = totals / mass.clamp(min=1e-30)[:, None, None]
        slopes = correction.slopes(alone, nothing, means, jacobian(self.measure, means))
        influences, expected, prior = correction.influences(alone, slopes, nothing)
        squares = torch.maximum(by_unit(sites, influences)[0].square().sum(-1), influences.square().sum(-1))
        variances = (squares.maximum(expected) + prior) / mass.clamp(min=1e-30)[:, None].square()
        results = self.measure(means)
        telling = (prior < squares.maximum(expected)) & results.isfinite() & (variances < 1e15)
        return {
            "results": Sum(results.where(telling, 0.0), rows),
            "variances": Sum(variances.where(telling, 0.0), rows),
        }


def by_unit(sites: Sites, by_row: Tensor, whole_site: bool = False) -> tuple[Tensor, Tensor]:
    """`(sites, any, rows)` summed within each cluster of a site, and the clusters' sizes."""
    units, sampling = sites.trained.design.unbind(1)
    present = (sampling > 0).double()
    if not whole_site and not sites.trained.settings.dataset.cluster:
        return by_row, present
    numbers = torch.stack([each.unique(return_inverse=True)[1] * (not whole_site) for each in units])
    sums = torch.zeros_like(by_row).scatter_add_(2, numbers[:, None].expand_as(by_row), by_row)
    return sums, torch.zeros_like(present).scatter_add_(1, numbers, present)


@torch.enable_grad()
def jacobian(measure: Measure, means: Tensor) -> Tensor:
    """Of each site's results in its `means`, `(sites, results, worlds, values)`."""
    results = measure(means := means.clone().requires_grad_())
    slopes = [torch.autograd.grad(each.sum(), means, retain_graph=True)[0] for each in results.unbind(1)]
    return torch.stack(slopes, 1).nan_to_num(0.0, 0.0, 0.0)


def as_tensors(listed: Sequence[list | None]) -> Coefficients:
    return [None if each is None else torch.tensor(each, dtype=torch.float64) for each in listed]

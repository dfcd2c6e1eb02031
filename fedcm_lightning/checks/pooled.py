"""The checks that compare or name sites, under secure aggregation: each site tests itself, and only counts meet."""

import torch

from fedcm_lightning.checks.homogeneity import ScoreMoments, differing_in, homogeneity_warnings
from fedcm_lightning.checks.misfit import Misfit
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.statistic import BySite, Computed, Statistic, release

_NOT_ADDITIVE = ("/unit", "/plain")


class DiffersFromTheRest(Statistic):
    """For each node, whether the site's `ScoreMoments` disagree with what they leave of all sites' `totals`."""

    name = "differs"

    totals: dict[str, float | list]

    def __call__(self, sites: Sites) -> Computed:
        released, agreement, found = release(ScoreMoments(), sites), sites.agreement, []
        totals = {name: torch.tensor(each, dtype=torch.float64) for name, each in self.totals.items()}
        for index, site in enumerate(sites.names):
            own = {name: each[index] for name, each in released.sums.items()}
            pair = {
                name: torch.stack([each, each if name.endswith(_NOT_ADDITIVE) else totals[name] - each])
                for name, each in own.items()
            }
            differences = differing_in(BySite((site, "the rest"), pair, {}), agreement, len(agreement.sites))
            found.append([node in differences for node in agreement.graph.nodes])
        return {"sites": torch.tensor(found)}


class FitsBadly(Statistic):
    name = "fits_badly"

    def __call__(self, sites: Sites) -> Computed:
        return {"sites": torch.stack([*release(Misfit(), sites).sums.values()]).any(0)}


def pooled_warnings(federation: Federation) -> list[str]:
    if federation.agreement.shared and (totals := federation.total(ScoreMoments())):
        test = DiffersFromTheRest(totals={name: each.tolist() for name, each in totals.items()})
        counts = zip(federation.agreement.graph.nodes, federation.total(test)["sites"], strict=True)
        if differences := {node: () for node, sites in counts if sites}:
            return homogeneity_warnings(federation, {**differences})
    sites = int(federation.total(FitsBadly())["sites"])
    note = f"The model fits the rows of {sites} of the sites badly. Their own run folders say in which columns."
    return [note] if sites else []

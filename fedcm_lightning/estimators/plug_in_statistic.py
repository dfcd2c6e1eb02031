"""The model's own answer at each site, for the main copy and each of the others."""

import torch
from torch import Tensor

from fedcm_lightning.estimands.estimand import NEAR, Condition, Estimand
from fedcm_lightning.estimators.expectation import expect
from fedcm_lightning.estimators.selection import near
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Statistic, Subject, Sum
from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.training.trained import Trained


class PlugIn(Statistic):
    """The weight of the rows that meet the condition, and that times the mean under each setting, or both bounds."""

    name, consent, leaves_as = "plug_in", "answers", "line"
    by_group = False  # it may train, and the sites' mean loss decides for how long

    estimand: Estimand
    bounds: bool = False

    def __call__(self, sites: Sites) -> Computed:
        trained, found = sites.trained, sites.cached("plug in", self, lambda: self._sums(sites))
        people = sites.people(near(trained.rows, trained.dcm.variables, self.estimand.points)[:, 0])
        return {name: Sum(each, people) for name, each in found.items()}

    def subject(self) -> Subject:
        estimand = self.estimand
        given = tuple(Condition(name, (value,), reach=NEAR) for name, value in estimand.points.items())
        return Subject(estimand.treatments, (estimand.outcome.column,), (given,))

    def _sums(self, sites: Sites) -> dict[str, Tensor]:
        trained, graph, estimand = sites.trained, ADMG.parse(self.estimand.graph), self.estimand
        dcm, found = _model(trained, graph), {"distances": torch.zeros(len(sites.names), 2)}
        if self.bounds:
            from fedcm_lightning.estimators.bounds import Bounding  # it trains, and so imports Lightning

            values, masses, distances = Bounding(trained, graph, dcm, self.estimand).ends()
            found["distances"] = distances.T
        else:
            values, masses = expect(graph, dcm, estimand, trained.rows)
        weights = masses * trained.design[:, 1].sum(-1, keepdim=True)
        return found | {"totals": values.transpose(0, 1) * weights[:, None], "weights": weights}


def _model(trained: Trained, graph: ADMG) -> DCM:
    """Another orientation's model is put together from the proxies, which were trained for all of them."""
    if graph == trained.agreement.graph:
        return trained.dcm
    from fedcm_lightning.training.causal_model import from_proxies

    return from_proxies(trained, graph)

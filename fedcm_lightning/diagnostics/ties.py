"""Whether an outcome goes with its negative controls or against them, beyond what their causes explain."""

import math

import torch
from torch import Tensor

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.diagnostics.residuals import scores_of
from fedcm_lightning.diagnostics.subsample import Subsample
from fedcm_lightning.estimands.estimand import Outcome
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Statistic, Subject, Sum
from fedcm_lightning.models.basis import CLIP
from fedcm_lightning.models.layers import main_copy
from fedcm_lightning.models.variables import DiscreteVariable, Features, NumericVariable


class Ties(Statistic):
    """The products of the outcome's residuals with the sum of the controls', and the variance of their sum."""

    name, consent = "ties", "answers"

    outcome: Outcome
    controls: tuple[Outcome, ...]

    def subject(self) -> Subject:
        return Subject(outcomes=tuple(each.column for each in (self.outcome, *self.controls)))

    def __call__(self, sites: Sites) -> Computed:
        with seeded(sites.settings.seed, "ties"):
            subsample = Subsample.of(sites)
            own, *each_control = (_residuals(subsample, each) for each in (self.outcome, *self.controls))
        own, others = own * subsample.weights, torch.stack(each_control).sum(0)
        products = subsample.by_cluster(own * others)[:, 0].double()
        # Rare events that happen not to coincide have small products, which would understate it.
        apart = (own.square().sum(-1) * others.square().sum(-1))[:, 0] / subsample.rows.counts.clamp(min=1)
        sums = torch.stack([products.sum(-1), products.square().sum(-1).maximum(apart)], -1)
        return {"products": Sum(sums, sites.people(own[:, 0]))}

    def z_score(self, federation: Federation) -> float:
        total, variance = federation.total(self)["products"].tolist()
        return total / math.sqrt(variance) if variance > 0 else 0.0


def _residuals(subsample: Subsample, outcome: Outcome) -> Tensor:
    """`(sites, 1, rows)`, and zero where its cell is missing."""
    name, features = outcome.column, Features(subsample.variables, subsample.rows.codes(subsample.variables))
    proxy = main_copy(next(each for key, each in subsample.source.trained.proxies.items() if key.column == name))
    if isinstance(variable := proxy.variable, DiscreteVariable):
        errors = features.codes[name] - variable.head.log_probabilities(proxy.params(features)).exp()
        found = (torch.tensor(outcome.worth)[:, None] * errors).sum(2)
    elif isinstance(variable, NumericVariable):
        errors = subsample.rows[name] - variable.mean(proxy.params(features))
        found = errors.clamp(-CLIP, CLIP)
    else:
        found = scores_of(subsample, proxy, features)[0][:, :1]
    return found * subsample.rows.weights * ~subsample.seen[name].isnan()

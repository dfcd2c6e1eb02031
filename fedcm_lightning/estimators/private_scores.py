"""Each row's doubly robust score (Robins, Rotnitzky and Zhao, 1994), from that row and the shared proxies alone.

Those proxies are made of noisy releases. So one row changes no other row's score, and clipping bounds what it adds.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from fedcm_lightning.estimands.estimand import Estimand, all_met
from fedcm_lightning.estimands.formula import Formula
from fedcm_lightning.estimators.batches import CELLS, Block
from fedcm_lightning.estimators.interventions import Worlds, prediction
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.noise import uniform
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.hazards import SurvivalVariable, incidence
from fedcm_lightning.models.layers import view_members
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.models.variables import Features, LazyCodes, Variables
from fedcm_lightning.tables.agreement import Agreement

LEAST_CHANCE = 0.01  # of a treatment, or of being followed still


class Scores(NamedTuple):
    """Along the rows. One that the answer isn't for, or that lacks a cell, has zeros."""

    values: Tensor  # (rows, worlds), in the units of `standard`
    mass: Tensor  # 1 for a row that the answer is for
    chance: Tensor  # the lesser of its chances of the two treatments


def standard(estimand: Estimand, agreement: Agreement) -> tuple[float, float]:
    """The centre and the unit of the outcome's scores. A number is standardised already."""
    (outcome,) = estimand.outcomes
    if (shares := agreement.shares.get(outcome.column)) is None:
        return 0.0, 1.0
    return float(np.dot(shares, outcome.worth)), float(np.ptp(outcome.worth)) or 1.0


@torch.no_grad()
def scores_at(sites: Sites, site: str, estimand: Estimand) -> Scores:
    """A survival outcome's `worth` is that of each cause in each interval."""
    agreement, variables, index = sites.agreement, sites.proxies.variables, sites.names.index(site)
    shared = {
        conditional: view_members(generator, lambda p: p[index : index + 1, :1].cpu())
        for stack in sites.proxies.proxies.shared_stacks
        for conditional, generator in stack.generators().items()
    }
    worlds = Worlds(estimand, Formula.of(estimand, variables), variables, agreement.rows)
    encoded = torch.from_numpy(agreement.schema.encode(sites.tables[site]))
    parts = [
        _scores(_Rows(variables, shared, dict(zip(agreement.schema, rows.T, strict=True))), worlds, agreement)
        for rows in pad(encoded, (0, 0, 0, 1), value=torch.nan).split(max(1, CELLS // worlds.width))  # never empty
    ]
    return Scores(*(torch.cat(each).double().nan_to_num(0.0, 0.0, 0.0) for each in zip(*parts, strict=True)))


class _Rows(Block):
    """One site's rows as they were given, beside the shared proxies and no others."""

    def __init__(self, variables: Variables, shared: dict[Conditional, Generator], cells: Mapping[str, Tensor]) -> None:
        self.variables, self._generators = variables, shared
        self.known = {name: ~each.isnan() for name, each in cells.items()}
        self.values = {name: each.nan_to_num()[None, None] for name, each in cells.items()}
        self.weights = torch.ones_like(next(iter(self.values.values())))
        self.features = Features(variables, LazyCodes(variables, self.values))
        self._numbers = torch.from_numpy(uniform(*self.weights.shape) * 2**24).long()

    def generator(self, conditional: Conditional) -> Generator:
        return self._generators[conditional]

    @property
    def numbers(self) -> Tensor:
        """They pick a row's draws of the mediators, so they mustn't depend on which other rows there are."""
        return self._numbers


def _scores(rows: _Rows, worlds: Worlds, agreement: Agreement) -> Scores:
    estimand, formula, variables, codes = worlds.estimand, worlds.formula, rows.variables, rows.features.codes
    (treatment,), (outcome,) = estimand.treatments, estimand.outcomes
    read = (*formula.sources, *formula.propensities[treatment].inputs, treatment, outcome.column)
    complete = torch.stack([rows.known[name] for name in read]).all(0)
    arms, propensity = [int(each[treatment].value) for each in estimand.worlds], formula.propensities[treatment]
    chances = prediction(variables[treatment], rows.generator(propensity).params(rows.features))[0, 0, 0]
    mass = complete * worlds.mass(rows)[0, 0]
    weight = (
        complete * all_met([each for each in estimand.given if each.column != treatment], variables, codes).flatten()
    )
    for each in (each for each in estimand.given if each.column == treatment):
        weight = weight * chances[[*map(int, each.values)]].sum(0)

    predicted, worth = worlds(rows)[0, 0], torch.tensor(outcome.worth)
    if isinstance(variable := variables[outcome.column], SurvivalVariable):
        modelled = torch.einsum("wvr,v->wr", predicted, worth)
        errors = _survival_errors(rows, variable, formula.steps[-1].conditional, worth)
    else:
        modelled, seen = predicted[:, 0], rows.values[outcome.column][0, 0]
        errors = (worth[seen.long()] if outcome.worth else seen) - modelled
    centre, unit = standard(estimand, agreement)
    weight = weight * codes[treatment][0, 0, arms] / chances[arms].clamp(min=LEAST_CHANCE)
    values = (mass * (modelled - centre) + weight * errors) / unit
    return Scores(values.T, mass, chances[arms].amin(0).expand_as(mass))


@torch.enable_grad()
def _survival_errors(rows: _Rows, variable: SurvivalVariable, conditional: Conditional, worth: Tensor) -> Tensor:
    """Each interval's surprise in events, by what its hazard does to the worth, over the chance of being at risk."""
    params = rows.generator(conditional).params(rows.features).detach()
    hazards = prediction(variable, params)[0, 0].expand(-1, -1, rows.weights.shape[-1]).clone().requires_grad_()
    (slopes,) = torch.autograd.grad((worth @ incidence(hazards).flatten(0, 1)).sum(), hazards)
    events, exposure, _ = (each[0, 0] for each in variable.head.observed(rows.features.codes[variable.column.name]))
    logs, censoring = (each[0, 0] for each in variable.head.log_hazards(params))
    stayed = logs[:, 0] + logsigmoid(-censoring)
    at_risk = (stayed.cumsum(0) - stayed + logsigmoid(-censoring) / 2).exp().clamp(min=LEAST_CHANCE)
    return ((slopes * (events - exposure[:, None] * hazards.detach())).sum(1) / at_risk).sum(0)

"""Scoring a run on rows that it never saw. Each site scores its own, and gives only the sum."""

import tempfile

import numpy as np
import pandas as pd
import torch

from fedcm_lightning.config.settings import HELD_OUT_LOSS
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Statistic, Sum
from fedcm_lightning.images.dataset import ImageDataset
from fedcm_lightning.images.kinds import nearest
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.models.layers import main_copy, one_site
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.structure import covariate_columns
from fedcm_lightning.models.variables import Features
from fedcm_lightning.tables import Numeric
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.trained import Trained

CHUNK = 4096


class HeldOutLikelihood(Statistic):
    """Under each site's own causal model, in the columns' own units."""

    name = "holdout"

    def __call__(self, sites: Sites) -> Computed:
        dcm, agreement, totals = main_copy(sites.trained.dcm), sites.agreement, []
        for index, site in enumerate(sites.names):
            model, values = one_site(dcm, index), _encode(sites.trained.site(site), sites.held_out[site])
            totals.append(
                sum(_log_likelihood(agreement, model, each) for each in values.split(CHUNK, -1) if each.numel())
            )
        rows = torch.tensor([len(sites.held_out[site]) for site in sites.names])
        people = torch.tensor([sites.people_held_out[site].count for site in sites.names])
        return {"likelihood": Sum(torch.tensor(totals, dtype=torch.float64), people), "rows": Sum(rows, people)}


def held_out_loss(federation: Federation) -> dict[str, float]:
    """The negative log-likelihood per row, unless no site releases it."""
    sums = federation.consenting("checks").total(HeldOutLikelihood())
    return {HELD_OUT_LOSS: -float(sums["likelihood"] / sums["rows"])} if sums and sums["rows"] else {}


def _encode(site: Trained, table: pd.DataFrame) -> torch.Tensor:
    """`(1, 1, columns, rows)`. A level that no training row has counts as a missing cell."""
    schema = site.agreement.schema
    values = torch.from_numpy(schema.encode(table.assign(**schema.admitted(table)))).T[None, None]
    for name, model in site.images.models.items():
        if name in table and len(table):
            with tempfile.TemporaryFile() as file:
                pictures = ImageDataset(file, [table[name]], *model.shape[:2])
                kinds = nearest(pictures.apply(model.scores, torch.device("cpu"))[:, 0].mT, model.centres)
            values[:, 0, [*schema].index(name)] = kinds.float().where(pictures.present, torch.nan)
    return values


def _log_likelihood(agreement: Agreement, dcm: DCM, values: torch.Tensor) -> float:
    """Each c-component counts in the rows that have all its columns and parents.

    Blocks of covariates are left out, unless there is nothing else. Effects don't rest on their generators, and
    their many columns would drown those that matter. So are kinds and scores, which differ from run to run.
    """
    rows = Rows(tuple(agreement.schema), values, torch.ones_like(values[:, :, 0]), torch.tensor([values.shape[-1]]))
    features = Features(
        dcm.variables, {name: dcm.variables[name].code(rows[name].nan_to_num()) for name in rows.columns}
    )
    covariates, total = {*covariate_columns(agreement.graph)}, 0.0
    learned = {*agreement.schema.images, *agreement.schema.scores}
    covariates.update(*(each.columns for each in dcm.components if learned >= {*each.columns}))
    for component in [each for each in dcm.components if covariates.isdisjoint(each.columns)] or dcm.components:
        log_prob = component.log_prob(features).double()
        for name in component.columns:
            if isinstance(column := agreement.schema[name], Numeric):  # a point mass has a probability, with no unit
                log_prob = log_prob - np.log(column.std) * (features.codes[name][:, :, 1] if column.zero_spike else 1)
        missing = torch.stack([rows[name].isnan() for name in (*component.parents, *component.columns)]).any(0)
        total += float(log_prob.masked_fill(missing, 0).sum())
    return total

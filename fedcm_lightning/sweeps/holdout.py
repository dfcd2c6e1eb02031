"""Scoring a run on rows that it never saw. Each site scores its own, and gives only the sum."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch

from fedcm_lightning.data import Numeric
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.federation.study import Study
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.models.layers import main_replica, one_site
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.structure import covariate_columns
from fedcm_lightning.models.variables import Features
from fedcm_lightning.randomness import derive
from fedcm_lightning.settings import Settings
from fedcm_lightning.training.simulation import Trained

LOSS = "holdout/loss"
MOST = 0.9
CHUNK = 4096

Tables = dict[str, pd.DataFrame]


def split(tables: Tables, share: object, settings: Settings) -> tuple[Tables, Tables]:
    """The rows to train on, and those to score on. Only the seed and the share decide which are which."""
    if not isinstance(share, int | float) or not 0 <= share <= MOST:
        raise ConfigError(f"holdout={share!r} can't be used: it is a share of each site's rows, from 0 to {MOST}.")
    if not share:
        return tables, {}
    if settings.privacy.epsilon is not None:
        raise ConfigError("privacy.epsilon doesn't cover the score of the held-out rows. Set holdout=0.")
    kept, held = {}, {}
    for site, table in tables.items():
        order = np.random.default_rng(derive(settings.seed, "holdout", site)).permutation(len(table))
        out = order < int(share * len(table))
        kept[site], held[site] = table[~out].reset_index(drop=True), table[out].reset_index(drop=True)
    if not any(map(len, held.values())):
        raise ConfigError(f"holdout={share} keeps no row of any site. Raise it.")
    return kept, held


def require_likelihood(study: Study) -> None:
    if images := [name for name, column in study.schema.items() if column.kind == "image"]:
        raise ConfigError(f'The image column "{images[0]}" has no likelihood to score held-out rows by. Set holdout=0.')
    if study.noise:
        raise ConfigError(
            f'The model describes the true values of "{next(iter(study.noise))}", so it can\'t be scored on noisy '
            "readings. Set holdout=0, or train on the readings as they are with dataset.noise_variance=0."
        )


@torch.no_grad()
def held_out_loss(trained: Trained, held: Mapping[str, pd.DataFrame]) -> float:
    """The negative log-likelihood per row under each site's own causal model, in the columns' own units."""
    dcm, total = main_replica(trained.dcm), 0.0
    for index, site in enumerate(trained.sites):
        model, values = one_site(dcm, index), _encode(trained.study, held[site])
        total -= sum(_log_likelihood(trained.study, model, chunk) for chunk in values.split(CHUNK, -1))
    return total / sum(map(len, held.values()))


def _encode(study: Study, table: pd.DataFrame) -> torch.Tensor:
    """`(1, 1, columns, rows)`. A level that no training row has counts as a missing cell."""
    return torch.from_numpy(study.schema.encode(study.schema.without_unknown(table))).T[None, None]


def _log_likelihood(study: Study, dcm: DCM, values: torch.Tensor) -> float:
    """Each c-component counts in the rows that have all its columns and parents.

    Blocks of covariates are left out, unless there is nothing else. Effects don't rest on their generators, and
    their many columns would drown those that matter.
    """
    rows = Rows(tuple(study.schema), values, torch.ones_like(values[:, :, 0]), torch.tensor([values.shape[-1]]))
    features = Features(
        dcm.variables, {name: dcm.variables[name].code(rows[name].nan_to_num()) for name in rows.columns}
    )
    covariates, total = covariate_columns(study.graph), 0.0
    for component in [each for each in dcm.components if covariates.isdisjoint(each.columns)] or dcm.components:
        log_prob = component.log_prob(features).double()
        for name in component.columns:
            if isinstance(column := study.schema[name], Numeric):  # a point mass has a probability, with no unit
                log_prob = log_prob - np.log(column.std) * (features.codes[name][:, :, 1] if column.zero_spike else 1)
        missing = torch.stack([rows[name].isnan() for name in (*component.parents, *component.columns)]).any(0)
        total += float(log_prob.masked_fill(missing, 0).sum())
    return total

"""How far a run on simulated data is from the truth, beside plain counting."""

from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean

import numpy as np
import pandas as pd
import torch

from fedcm_lightning.data.sources import Source, synthetic_model
from fedcm_lightning.data.synthetic import DiscreteSCM
from fedcm_lightning.errors import FedcmError
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.models.cells import Cells
from fedcm_lightning.models.layers import main_copy
from fedcm_lightning.tables import Discrete
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.trained import Trained

Scores = dict[str, float]

MOST_CELLS = 2**14
_PLAIN = {"treatment", "outcome", "values", "outcome_range"}


def scores(trained: Trained, source: Source, tables: Mapping[str, pd.DataFrame], effect: Effect | None) -> Scores:
    """Against the truth, where it is known."""
    found, query, agreement = Scores(), trained.settings.question, trained.agreement
    if source.truth and effect and query and isinstance(query.treatment, str) and query.arguments.keys() <= _PLAIN:
        before, after = query.values or (0, 1)
        with suppress(FedcmError):  # the model has no closed form for this effect
            if (value := source.truth(query.treatment, str(query.outcome), (before, after))) is not None:
                found |= effect_scores(effect, value)
    if source.truth and not agreement.schema.images:
        model = synthetic_model(trained.settings, agreement.partial)
        found |= table_scores(trained, model, tables) if isinstance(model, DiscreteSCM) else {}
    return found


def effect_scores(effect: Effect, truth: float) -> Scores:
    """`site_error` is FeDCM's measure on IHDP: the mean error of the sites' own estimates."""
    scores, sites = {"truth/effect": truth}, effect.sites.values()
    if effect.estimate is not None:
        errors = [abs(each.estimate - truth) for each in sites if each.estimate is not None]
        scores |= {"truth/error": abs(effect.estimate - truth), "truth/site_error": fmean(errors)}
    if bounds := [each.bounds for each in sites if each.bounds]:
        scores["truth/sites_within_bounds"] = fmean(low <= truth <= high for low, high in bounds)
        scores["effect/site_bounds_width"] = fmean(high - low for low, high in bounds)
    return scores


def table_scores(trained: Trained, model: DiscreteSCM, tables: Mapping[str, pd.DataFrame]) -> Scores:
    """Exact total variation distances, as means over the sites; none if the joint table is too large.

    `tvd` is that of the joint, and `tvd/COLUMN` that of a column given its Markov pillow, where each condition counts
    alike. Counting pools the rows for the shared columns, and for those alone.
    """
    names = list(trained.agreement.schema)
    shape = [model.tables[name].shape[-1] for name in names]
    if np.prod(shape, dtype=float) > MOST_CELLS or not all(each.levels for each in trained.dcm.variables.values()):
        return {}
    graph, truth = trained.agreement.graph, model.marginal(names)
    pillows = {name: [names.index(each) for each in graph.pillow(graph.node_of(name))] for name in names}
    counts = np.zeros((len(tables), *shape))
    for own, table in zip(counts, tables.values(), strict=True):
        np.add.at(own, tuple(table[names].astype(int).to_numpy().T), 1)

    def conditional(joints: np.ndarray, name: str) -> np.ndarray:
        return _conditional(joints, names.index(name), pillows[name])

    counted = np.ones_like(counts)
    for name in names:
        counted *= conditional(counts.sum(0, keepdims=True) if name in trained.agreement.shared else counts, name)
    scores = {}
    for prefix, joints in (("truth", _joints(trained, shape)), ("counting", counted)):
        scores[f"{prefix}/tvd"] = float(np.abs(joints - truth).sum() / 2 / len(joints))
        for axis, name in enumerate(names, 1):
            gaps = np.abs(conditional(joints, name) - conditional(truth[None], name))
            scores[f"{prefix}/tvd/{name}"] = float(gaps.sum(axis).mean() / 2)
    return scores


def _conditional(joints: np.ndarray, column: int, given: list[int]) -> np.ndarray:
    """Of `(sites, *levels)`, with the other columns' axes kept at length one. It is uniform where nothing is known."""
    others = tuple(1 + axis for axis in range(joints.ndim - 1) if axis != column and axis not in given)
    marginal = joints.sum(others, keepdims=True) + np.finfo(float).tiny
    return marginal / marginal.sum(1 + column, keepdims=True)


@torch.no_grad()
def _joints(trained: Trained, shape: list[int]) -> np.ndarray:
    """Each site's distribution over the true model's levels, `(sites, *shape)`: zero at those that no row has."""
    dcm = main_copy(trained.dcm)
    cells = Cells([dcm.owner(name)[1] for name in trained.agreement.schema], (), dcm.variables)
    first, *rest = (each.cell_log_prob(cells) for each in dcm.components)
    joints, levels = np.zeros((len(trained.sites), *shape)), _levels(trained.agreement)
    joints[np.ix_(range(len(joints)), *levels)] = sum(rest, first).exp().view(len(joints), *map(len, levels)).numpy()
    return joints


def _levels(agreement: Agreement) -> list[list[int]]:
    return [list(map(int, column.levels)) for column in agreement.schema.values() if isinstance(column, Discrete)]

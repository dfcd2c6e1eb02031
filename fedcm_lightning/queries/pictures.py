"""Questions and samples that involve images. To the causal model, a picture is its kind."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcm_lightning.config.randomness import derive, seeded
from fedcm_lightning.errors import DataError, QueryError, some
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimators.expectation import relevant_graph
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.images.dataset import PIXELS_AT_ONCE
from fedcm_lightning.images.model import ImageModel
from fedcm_lightning.images.wiring import wire
from fedcm_lightning.models.layers import one_site
from fedcm_lightning.models.variables import Features
from fedcm_lightning.queries import sampling
from fedcm_lightning.tables.pictures import as_array, as_picture, read_picture
from fedcm_lightning.training.trained import Trained

MOST_BYTES = 2**32  # of the pictures of one call


def as_kinds(trained: Trained, setting: Any) -> Any:
    """`setting` with each image's path or array replaced by its kind."""
    if not isinstance(setting, Mapping):
        return setting
    models = trained.images.models
    return {name: _kind(trained, models[name], value) if name in models else value for name, value in setting.items()}


@torch.no_grad()
def _kind(trained: Trained, model: ImageModel, value: Any) -> Any:
    column = trained.agreement.schema.images[model.wiring.column]
    if not model.wiring.common and len(trained.sites) > 1:
        raise QueryError(f'Each site has its own encoder of "{column.name}", so name one site: site=...')
    if isinstance(value, str) and value in column.levels:
        return value
    pixels = torch.from_numpy(_pixels(model, value))
    return column.levels[int(one_site(model, 0).kinds(pixels[None, None]))]


def _pixels(model: ImageModel, value: Any) -> np.ndarray:
    try:
        picture = as_picture(value, Path(), f'The value of "{model.wiring.column}"')
    except DataError as error:
        raise QueryError(str(error)) from error
    return read_picture(picture, model.shape[1], model.shape[0])


@torch.no_grad()
def sample(
    trained: Trained, rows: int, do: Mapping[str, Any], encoded: Mapping[str, float], seed: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Encoded rows, and each image's arrays. Each site paints its own; a picture in `do` stays as it is."""
    schema, models = trained.agreement.schema, trained.images.models
    if rows > (most := MOST_BYTES // sum(math.prod(each.shape) for each in models.values())):
        raise QueryError(f"At most {most:,} rows with pictures of this size fit in one call. Draw them in parts.")
    origin = np.random.default_rng(seed).choice(len(trained.sites), rows, p=trained.shares)
    values, cells = np.empty((rows, len(schema)), np.float32), {name: np.empty(rows, object) for name in models}
    for index in np.unique(origin):
        site, positions = trained.site(trained.sites[index]), np.flatnonzero(origin == index)
        values[positions] = sampling.sample(site, len(positions), encoded, derive(seed, "site", site.sites))
        for name, model in site.placed.images.models.items():
            if name in do and not (isinstance(do[name], str) and do[name] in schema.images[name].levels):
                arrays = [as_array(_pixels(model, do[name]))] * len(positions)
            else:
                with seeded(seed, "generate", name, site.sites):
                    arrays = _generate(site, model, values[positions])
            for position, array in zip(positions, arrays, strict=True):
                cells[name][position] = array
    return values, cells


def _generate(site: Trained, model: ImageModel, values: np.ndarray) -> list[np.ndarray]:
    variables, arrays = site.dcm.variables, list[np.ndarray]()
    for chunk in (
        torch.from_numpy(values.T).to(site.device).split(max(1, PIXELS_AT_ONCE // math.prod(model.shape[1:])), 1)
    ):
        columns = dict(zip(variables, chunk[:, None, None], strict=True))
        codes = {name: variables[name].code(columns[name]) for name in (model.wiring.column, *model.wiring.parents)}
        arrays.extend(as_array(model.generate(Features(variables, codes))[0].cpu().numpy()))
    return arrays


def question_warnings(federation: Federation, question: Estimand) -> list[Finding]:
    """Where a kind may be too coarse for the question."""
    agreement, graph, notes = federation.agreement, federation.agreement.graph, []
    relevant = relevant_graph(graph, question).all_columns
    caused = graph.descendants(map(graph.node_of, question.treatments))
    for name in (each for each in agreement.schema.images if each in relevant):
        wiring, named = wire(agreement, federation.variables, name)[0], name in (*question.treatments, *question.given)
        if named:
            notes.append(
                Finding(
                    "picture_kind",
                    f'A picture of "{name}" stands for its kind: the answer is the mean over pictures like it.',
                    [name],
                )
            )
        if not named and wiring.taught[1:] and all(each.of != name for each in agreement.schema.scores.values()):
            text = (
                f'"{name}" is read by its kind alone, which may be too coarse for this answer. It gets scores too if '
                "the sites share its mechanism and its neighbours': see federation.share."
            )
            notes.append(Finding("picture_kind", text, [name]))
        mediates = not named and graph.node_of(name) in caused and name in agreement.shared
        if (untaught := [each for each in wiring.untaught if each in relevant]) and not mediates:
            notes.append(
                Finding(
                    "untaught_encoder",
                    f'The encoder of "{name}" didn\'t learn from {some(untaught)}, so it may miss what acts on that. '
                    "A shared encoder learns from shared mechanisms alone: see federation.share.",
                    [name, *untaught],
                )
            )
    return notes

"""Agreeing on the features of a wide column: its common codes, or a vector's moments and main axes."""

from dataclasses import replace

import numpy as np

from fedcm_lightning.errors import DataError
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.wide_sums import (
    HELD_OUT_FOLDS,
    SPARE_AXES,
    CodeCounts,
    VectorAxes,
    VectorMoments,
)
from fedcm_lightning.tables.limits import MAX_CODES, enforce
from fedcm_lightning.tables.types.scores import AXES, FOLDS, Dictionary, Score, as_array, as_text
from fedcm_lightning.tables.types.wide import Wide

FEWEST_PEOPLE = 10  # of a code that is a feature
PLACES, NUDGE = 500, 1e-3  # at which the slopes of scores are taken; and the step that takes them
RECURRING = 0.6  # of an axis's variance, in rows that had no part in finding it


def dictionary_of(federation: Federation, column: Wide) -> Dictionary:
    if not column.width:
        codes = _common(federation, CodeCounts(column=column.name))
        codes = sorted({*codes, *_common(federation, CodeCounts(column=column.name, common=";".join(codes)))})
        enforce(len(codes), MAX_CODES, "codes that enough people have", f'"{column.name}"', "Group them.")
        if not codes:
            raise DataError(
                f'No code of "{column.name}" is shared by {FEWEST_PEOPLE} people. Group them, or leave it out.'
            )
        return Dictionary(codes=";".join(codes))
    rows, sums, squares = federation.total(VectorMoments(column=column.name, width=column.width))["moments"].numpy().T
    if not rows.any():
        raise DataError(f'Too few people have a value of "{column.name}". Leave it out.')
    means = sums / rows.clip(min=1)
    spreads = np.sqrt((squares / rows.clip(min=1) - means**2).clip(min=0))
    spreads = np.where(spreads > 1e-6 * np.abs(means), spreads, np.inf)
    lines = Dictionary(column.width, as_text(np.stack([means, spreads])))
    loadings, variances = _axes(federation, column.name, lines, rows.max() * (1 - HELD_OUT_FOLDS / FOLDS))
    axes = as_text(loadings / variances.clip(min=1e-2)) if loadings.any() else ""
    strengths = np.sqrt(np.square(loadings).sum(0) / variances.clip(min=1e-2)).tolist()
    return replace(lines, axes=axes, strengths=strengths, loadings=as_text(loadings) if column.kind == "vector" else "")


def turned(dictionary: Dictionary, scores: list[Score]) -> Dictionary | None:
    """With axes that are longest where these scores' curves are steepest, so that the waves are spent there.

    This is a step of Radhakrishnan and others' (2022) recursive feature machine. It reads weights, and no rows.
    """
    weights = np.stack([as_array(each.weights, dictionary.size, FOLDS).mean(1) for each in scores], 1)
    if not (weights := weights[dictionary.lines :]).any():
        return None
    places = np.random.default_rng(0).normal(size=(PLACES, AXES)) * dictionary.strengths
    level = dictionary.curves(places) @ weights
    slopes = np.stack([dictionary.curves(places + step) @ weights - level for step in NUDGE * np.eye(AXES)], -1)
    _, sizes, directions = np.linalg.svd(slopes.reshape(-1, AXES), full_matrices=False)
    stretch = directions.T * sizes
    _, lengths, rotation = np.linalg.svd(np.diag(dictionary.strengths) @ stretch)  # which leaves them uncorrelated
    scale = np.sqrt(AXES) / np.linalg.norm(lengths)
    axes = as_array(dictionary.axes, dictionary.width, AXES) @ stretch @ rotation.T * scale
    return replace(dictionary, axes=as_text(axes), strengths=(lengths * scale).tolist())


def _common(federation: Federation, counts: CodeCounts) -> list[str]:
    found = federation.tally(counts)[counts.column].counts
    return sorted(str(code) for code, people in found.items() if people >= FEWEST_PEOPLE)


def _axes(federation: Federation, name: str, lines: Dictionary, rows: float) -> tuple[np.ndarray, np.ndarray]:
    """The main axes by subspace iteration, each as long as it stands out from the rest; and their variances.

    An axis may be a few people's own vectors. So it is dropped if those could make up its variance, or if held-out
    rows vary much less along it.
    """

    def covariances(axes: np.ndarray, held_out: bool = False) -> np.ndarray:
        sums = federation.total(VectorAxes(column=name, dictionary=lines, axes=as_text(axes), held_out=held_out))
        return sums["products"].numpy() / max(1.0, float(sums["rows"]))

    count = AXES + SPARE_AXES
    products = np.random.default_rng(0).normal(size=(lines.width, count))
    for _ in range(3):
        axes = np.linalg.qr(products)[0]
        products = covariances(axes := np.pad(axes, ((0, 0), (0, count - axes.shape[1]))))
    variances, turns = (each[..., ::-1] for each in np.linalg.eigh(axes.T @ products))
    recurs = ((axes := axes @ turns) * covariances(axes, held_out=True)).sum(0) > RECURRING * variances
    recurs &= variances * rows > federation.settings.privacy.smallest_count * lines.width
    signal = ((variances - variances[AXES]).clip(min=0) * recurs)[:AXES]
    return axes[:, :AXES] * np.sqrt(signal), variances[:AXES]

"""Drawing vectors that have the scores which the causal model drew.

A vector comes from a normal factor model of its main axes. Matheron's rule then moves it toward those scores.
"""

import numpy as np
import pandas as pd

from fedcm_lightning.config.randomness import derive
from fedcm_lightning.errors import QueryError
from fedcm_lightning.tables import Schema
from fedcm_lightning.tables.limits import MAX_NUMBERS
from fedcm_lightning.tables.types.scores import AXES, Dictionary, Score, as_array

CHUNK = 4096


def drawn(schema: Schema) -> dict[str, list[Score]]:
    """The vectors that can be drawn, with their scores."""
    found: dict[str, list[Score]] = {}
    for each in (each for each in schema.scores.values() if each.dictionary.get("loadings")):
        found.setdefault(each.of, []).append(each)
    return found


def sample(schema: Schema, encoded: np.ndarray, seed: int) -> dict[str, list[np.ndarray]]:
    """Each vector's cells, beside the `(rows, columns)` of a sample."""
    columns = dict(zip(schema, encoded.T, strict=True))
    return {
        name: _with_scores(scores, np.column_stack([columns[each.name] for each in scores]), derive(seed, name))
        for name, scores in drawn(schema).items()
    }


def _with_scores(scores: list[Score], wanted: np.ndarray, seed: int) -> list[np.ndarray]:
    dictionary, random = Dictionary(**scores[0].dictionary), np.random.default_rng(seed)
    if len(wanted) > (most := MAX_NUMBERS // dictionary.width):
        raise QueryError(f"At most {most:,} rows with vectors of this length fit in one call. Draw them in parts.")
    loadings = as_array(dictionary.loadings, dictionary.width, AXES)
    means, spreads = as_array(dictionary.moments, 2, dictionary.width)
    own, spreads = np.sqrt((1 - np.square(loadings).sum(1)).clip(min=0)), np.where(np.isinf(spreads), 0, spreads)

    def draw(rows: int) -> tuple[np.ndarray, np.ndarray]:
        lines = random.normal(size=(rows, AXES)) @ loadings.T + own * random.normal(size=(rows, len(own)))
        vectors = (means + spreads * lines).astype(np.float32)
        cells = pd.Series([each.tobytes() for each in vectors], dtype=object)
        return vectors, np.column_stack([each.by_fold(cells).mean(1) for each in scores])

    vectors, found = draw(CHUNK)
    slopes = np.linalg.lstsq(found - found.mean(0), vectors - vectors.mean(0), rcond=1e-2)[0]
    cells = list[np.ndarray]()
    for start in range(0, len(wanted), CHUNK):
        vectors, found = draw(len(chunk := wanted[start : start + CHUNK]))
        cells.extend((vectors + (chunk - found) @ slopes).astype(np.float32))
    return cells

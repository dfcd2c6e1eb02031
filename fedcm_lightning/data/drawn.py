"""The embedded example with an image (FeDCM, figure 1c), drawn in code."""

import numpy as np
import pandas as pd

from fedcm_lightning.data.synthetic import DiscreteSCM
from fedcm_lightning.graph import ADMG

SIDE = 32
SHAPES = ("disc", "square", "cross", "triangle")


def scan_example() -> DiscreteSCM:
    """Symptoms X make a cross or a triangle in the scan I likelier, and those a diagnosis Y. A hidden cause masks it.

    >>> model = scan_example()
    >>> round(model.effect("X", "Y"), 2), round(model.association("X", "Y"), 2)
    (0.29, 0.05)
    """
    diagnosed = np.add.outer([0.03, 0.2, 0.45, 0.62], [0.35, 0.0])
    tables = {
        "X": np.array([[0.85, 0.15], [0.15, 0.85]]),
        "I": np.array([[0.5, 0.3, 0.12, 0.08], [0.08, 0.12, 0.3, 0.5]]),
        "Y": np.stack([1 - diagnosed, diagnosed], axis=-1),
    }
    return DiscreteSCM(ADMG.parse("X -> I -> Y; X <-> Y"), tables, {("X", "Y"): np.array([0.5, 0.5])})


def draw_shape(shape: int, random: np.random.Generator) -> np.ndarray:
    """One of `SHAPES`, at a random place, size and brightness, with grain. Its values lie from 0 to 1."""
    radius = random.uniform(5, 8)
    down, across = np.mgrid[:SIDE, :SIDE] - (SIDE / 2 + random.uniform(-6, 6, (2, 1, 1)))
    nearer, further = np.sort(np.abs([down, across]), 0)
    inside = {
        "disc": np.hypot(down, across) < radius,
        "square": further < 0.88 * radius,
        "cross": (nearer < 1.6) & (further < radius),
        "triangle": (2 * np.abs(across) < down + radius) & (down < radius),
    }[SHAPES[shape]]
    return (inside * random.uniform(0.6, 1) + random.normal(0.1, 0.1, inside.shape)).clip(0, 1)


def with_scans(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Rows of `scan_example`, with a picture in place of each level of I."""
    random = np.random.default_rng([seed, 1])
    return table.assign(I=[np.rint(255 * draw_shape(shape, random)).astype(np.uint8) for shape in table["I"]])

"""Small studies on which a careless search gives a wrong graph, or a narrow interval around a wrong effect."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

Draw = Callable[[], np.ndarray]

ROWS = 2000  # at each of two sites


def _sites(one: Callable[[Draw, int], dict[str, object]], seed: int, rows: int = ROWS) -> list[pd.DataFrame]:
    normal = partial(np.random.default_rng(seed).normal, size=rows)
    return [pd.DataFrame(one(normal, site)) for site in range(2)]


def confounded(seed: int) -> list[pd.DataFrame]:
    """A -> X <-> Y <- B, so X has no effect on Y."""

    def one(normal: Draw, _: int) -> dict[str, object]:
        a, b, hidden = normal(), normal(), 1.5 * normal()
        return {"A": a, "B": b, "X": a + hidden + normal(), "Y": b + hidden + normal()}

    return _sites(one, seed)


def bent(seed: int) -> list[pd.DataFrame]:
    """M <- X -> Y <- W, where X acts through one curve on both, so M has no effect on Y."""

    def one(normal: Draw, _: int) -> dict[str, object]:
        x, w = 1.5 * normal(), normal()
        curve = 2 * np.tanh(2 * x)
        return {"X": x, "W": w, "M": curve + 0.5 * normal(), "Y": curve + w + 0.7 * normal()}

    return _sites(one, seed)


def triangle(seed: int) -> list[pd.DataFrame]:
    """T has a slope of 0.5 on Y, and C causes both. A chain with measurement error fits as well."""

    def one(normal: Draw, _: int) -> dict[str, object]:
        c = normal()
        t = c + normal()
        return {"C": c, "T": t, "Y": c + 0.5 * t + normal()}

    return _sites(one, seed)


def labelled(seed: int) -> list[pd.DataFrame]:
    """X <- G -> Y, where only the middle one of the three labels of G matters."""

    def one(normal: Draw, _: int) -> dict[str, object]:
        label = np.digitize(normal(), [-0.43, 0.43])
        return {"G": pd.Categorical(label), "X": 2 * (label == 1) + normal(), "Y": 2 * (label == 1) + normal()}

    return _sites(one, seed)


def long_tailed(seed: int) -> list[pd.DataFrame]:
    """20 independent lognormal columns of 500 rows."""
    return _sites(lambda normal, _: {f"x{at}": np.exp(1.5 * normal()) for at in range(20)}, seed, 250)


def wild(seed: int) -> list[pd.DataFrame]:
    """20 independent normal columns of 500 rows, of which one row lies far out in all."""
    tables = _sites(lambda normal, _: {f"x{at}": normal() for at in range(20)}, seed, 250)
    tables[0].iloc[0] = 30.0
    return tables


def opposed(seed: int) -> list[pd.DataFrame]:
    """X has a slope of 0.8 on Y at one site, and of -0.8 at the other."""

    def one(normal: Draw, site: int) -> dict[str, object]:
        x = normal()
        return {"X": x, "Y": (0.8, -0.8)[site] * x + normal()}

    return _sites(one, seed)

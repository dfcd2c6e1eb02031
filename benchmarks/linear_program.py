"""Exact bounds on the effect of a binary treatment on a binary outcome (Balke and Pearl, 1997)."""

from itertools import product

import numpy as np
from scipy.optimize import linprog


def exact_bounds(observed: np.ndarray) -> tuple[float, float]:
    """`observed[z, x, y]` is P(x, y | z) for an instrument z. With a single z, this is the bow graph."""
    types = list(product(product((0, 1), repeat=len(observed)), product((0, 1), repeat=2)))
    shows = [
        [takes[z] == x and responds[x] == y for takes, responds in types] for z, x, y in np.ndindex(observed.shape)
    ]
    effects = np.array([responds[1] - responds[0] for _, responds in types])
    low, high = (sign * linprog(sign * effects, A_eq=shows, b_eq=observed.ravel()).fun for sign in (1, -1))
    return low, high

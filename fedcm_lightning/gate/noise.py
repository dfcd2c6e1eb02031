"""Randomness from the operating system. Whoever knows a run's seed must not be able to subtract its noise."""

import math
import secrets

import numpy as np
from scipy.special import ndtri

_BITS = 52
_SUMMED = 4  # a single floating-point draw leaves gaps that can betray the true value (Holohan and Braghin, 2021)


def uniform(*shape: int) -> np.ndarray:
    """Draws from the open interval between 0 and 1."""
    words = np.frombuffer(secrets.token_bytes(8 * math.prod(shape)), dtype=np.uint64).reshape(shape)
    return ((words >> np.uint64(64 - _BITS)) + 0.5) / 2**_BITS


def gaussian(sd: float, *shape: int) -> np.ndarray:
    return sd * ndtri(uniform(_SUMMED, *shape)).sum(0) / math.sqrt(_SUMMED)

"""Sums of random signs, by which sites find what they have in common (Alon, Matias and Szegedy, 1999)."""

import hashlib

import numpy as np
import pandas as pd

from fedcm_lightning.tables.labels import factorized, level_key

MOST_SUMS = 256
_SIGNS = 2 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.int64) - 1  # of each byte


def hashed(cells: pd.Series, key: str) -> np.ndarray:
    """A number for each cell, alike at every site that has the `key`, however it is saved. A missing cell has 0."""
    salt = np.frombuffer(hashlib.blake2b(key.encode(), digest_size=8).digest(), np.uint64)
    if cells.dtype.kind in "fiub":
        values = cells.to_numpy(np.float64, na_value=np.nan)
        fractions, exponents = np.frexp(values + 0.0)
        plain = pd.util.hash_array(np.ldexp(fractions.astype(np.float32).astype(np.float64), exponents))
    else:
        codes, distinct = factorized(cells)
        spelt = [str(level_key(each)) if isinstance(each, str | int | float) else str(each) for each in distinct]
        plain = pd.util.hash_array(np.array([*spelt, ""], object), categorize=False)[codes]
    return pd.util.hash_array(plain ^ salt) * cells.notna().to_numpy()


def sketch(items: np.ndarray, sums: int) -> list[int]:
    """Each hashed item adds 1 or -1 to each sum. The mean product of two sketches counts their pairs of equal items."""
    found: list[int] = []
    while len(found) < min(sums, MOST_SUMS):
        items = pd.util.hash_array(items + np.uint64(1))
        for byte in items.astype("<u8").view(np.uint8).reshape(-1, 8).T:
            found += (np.bincount(byte, minlength=256) @ _SIGNS).tolist()
    return found[:sums]
